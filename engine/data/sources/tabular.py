"""A table of numbers as an index: a row is an example, and its features are columns."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from engine.data.labels import columns, findings, names
from engine.data.labels.columns import Reading
from engine.data.labels.tables import Table, key
from engine.errors import UserError, some

FEATURE = "feature:"  # starts the name of each column that holds a table's numbers
_AN_ID = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[dD]$")


def labelled(table: Table, reading: Reading) -> pd.DataFrame:
    """Every column that has no other role is a feature."""
    labels = columns.usual_labels(table, reading)
    if not labels:
        raise UserError(
            f"{table.name} has no column called label. Pass --label_column with one of "
            f"{some(map(table.spelt, table.cells), 8)}."
        )
    source, groups = labels.source(table), columns.groups_in(table, reading)
    split = columns.split_column(table, reading.split_column)
    for chosen in {reading.group_column, reading.split_column} - {"", "none"}:
        table.required(chosen)
    origins = {name: f"column {table.spelt(name)} of {table.name}" for _, name in groups}
    own = {origin: names.each(names.group, table.cells[name]) for name, origin in origins.items()}
    found = [(cells, np.full(len(cells), origin, object)) for origin, cells in own.items()]
    rows = with_features(table, (), reading.id_column).set_axis(table.cells.index)
    rows = rows.assign(label=labels.values, label_source=source, split=columns.splits(table, split))
    rows = rows.assign(**columns.ranked_groups(found, len(rows)))
    rows["label"], rows["left_out"] = columns.settled(rows, reading, source)
    roles = {*labels.columns, split, table.column(reading.id_column, ()), *columns.IDS}
    roles.add(key(findings.NONE))  # as a feature it would give the findings away
    roles |= {name for _, name in [*groups, *columns.groups_in(table, Reading())]}
    roles |= {  # the label again, in other words
        name
        for name in columns.LABELS
        if table.has(name) and names.equivalent(labels.values, table.cells[name].to_numpy(object))
    }
    features = [n for n in table.cells if n not in roles and not _AN_ID.search(table.spelt(n))]
    if not features:
        raise UserError(f"{table.name} has no columns of features.")
    known = replace(table, cells=table.cells[rows["label"] != ""])
    numbers = with_features(known, features, "").drop(columns="id").set_axis(known.cells.index)
    return _without_repeats(rows.join(numbers), table.name).reset_index(drop=True)


def with_features(table: Table, features: Sequence[str], id_column: str) -> pd.DataFrame:
    """id and these features. Rows without an id column are numbered from 0."""
    column = table.column(id_column, columns.IDS)
    ids = table.filled(column).tolist() if column else np.arange(len(table.cells)).astype(str)
    rows = pd.DataFrame(table.numbers(features), columns=[FEATURE + name for name in features])
    return pd.concat([pd.Series(ids, name="id", dtype=str), rows], axis=1)


def _without_repeats(rows: pd.DataFrame, table: str) -> pd.DataFrame:
    """A row given twice counts once. One id that is described in two ways is an error."""
    if rows["id"].is_unique:
        return rows
    rows = rows.drop_duplicates()
    for name in rows["id"][rows["id"].duplicated()][:1]:
        clash = rows[rows["id"] == name]
        what = next(column for column in clash if clash[column].nunique() > 1)
        raise UserError(
            f"{table} gives {name} more than one {what} ({some(clash[what])}) "
            f"on lines {some(clash.index)}. Keep one."
        )
    return rows


def values(index: pd.DataFrame, features: Sequence[str]) -> np.ndarray:
    """float32 [N, features]"""
    if lacking := [name for name in features if FEATURE + name not in index]:
        raise UserError(f"The data lacks the feature {some(lacking)}.")
    return np.ascontiguousarray(index[[FEATURE + name for name in features]], np.float32)


def features_of(index: pd.DataFrame) -> tuple[str, ...]:
    return tuple(name.removeprefix(FEATURE) for name in index if name.startswith(FEATURE))
