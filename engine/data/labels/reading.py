"""Labels, groups and splits from a table, and matching its ids to files."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from engine.config import Config
from engine.data.labels import folders as layout
from engine.data.labels.tables import Table
from engine.errors import UserError, some

IDS = ("file", "filename", "file_name", "path", "filepath", "image", "image_id", "image_name", "id")
LABELS = ("label", "class", "diagnosis", "target", "category")
_PATIENTS = ("patient", "patient_id", "subject", "subject_id", "case_id")
GROUPS = ("group", *_PATIENTS, "slide", "slide_id", "wsi")
_MISSING = ("na", "nan", "n/a", "#n/a", "<na>", "null")
_EXTENSIONS = {"tif", "tiff", "jpg", "jpeg", "png", "bmp", "gif", "webp", "svs", "ndpi"}


def columns(table: Table, config: Config) -> dict[str, str]:
    """The table's own names for whichever of id, label, group and split it has."""
    found = {
        "id": table.column(config.id_column, IDS),
        "label": table.column(config.label_column, LABELS),
        "group": table.column(config.group_column, GROUPS),
        "split": table.column(config.split_column, ("split",)),
    }
    return {role: name for role, name in found.items() if name}


def annotations(table: Table, config: Config) -> pd.DataFrame:
    """id, label, group and split by line. Rows without an id column are numbered from 0."""
    table.required(config.label_column, LABELS, "label_column")
    rows = pd.DataFrame({role: table.filled(name) for role, name in columns(table, config).items()})
    for line in rows.index[rows["label"].str.lower().isin(_MISSING)][:1]:
        problem = f"{rows['label'][line]} means no label. Delete the row, or rename the class."
        raise table.fault(line, columns(table, config)["label"], problem)
    rows["label"] = _canonical(rows["label"])
    if "split" in rows:
        splits = rows["split"].str.lower().map(layout.SPLITS)
        for line in rows.index[splits.isna()][:1]:
            raise table.fault(line, "split", f"{rows['split'][line]} is not train, valid or test.")
        rows["split"] = splits
    if "id" not in rows:
        rows["id"] = np.arange(len(rows)).astype(str)
    return rows.assign(**{role: "" for role in ("group", "split") if role not in rows})


def _canonical(labels: pd.Series) -> pd.Series:
    """1, 1.0 and True are one class, as are spellings that differ only in case."""
    spellings = {"true": "1", "false": "0"}
    names = {}
    for label in labels.value_counts().index:
        plain = re.sub(r"^(-?\d+)[.,]0+([eE]\+?0+)?$", r"\1", label)
        names[label] = spellings.setdefault(plain.casefold(), plain)
    return labels.map(names)


def without_repeats(rows: pd.DataFrame, table: str) -> pd.DataFrame:
    """A row given twice counts once. One id that is described in two ways is an error."""
    if not rows["id"].duplicated().any():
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


def match(ids: Sequence[str], paths: Sequence[str], table: str) -> list[int]:
    """For each id the position of its file among `paths`, or -1."""
    stems = list(map(_stem, paths))
    by_stem = dict(zip(stems, range(len(paths)), strict=True))
    namesakes = defaultdict(list)
    for position in np.flatnonzero(pd.Index(stems, object).duplicated(keep=False)).tolist():
        namesakes[stems[position]].append(position)
    exact = functools.cache(lambda: dict(zip(paths, range(len(paths)), strict=True)))

    def position_of(name: str) -> int:
        path = name.replace("\\", "/")
        stem = _stem(path)
        if stem not in by_stem or (stem not in namesakes and "/" not in path):
            return by_stem.get(stem, -1)
        if path in exact():
            return exact()[path]
        candidates = _closest(path, {i: paths[i] for i in namesakes.get(stem, [by_stem[stem]])})
        if len(candidates) > 1:
            raise UserError(
                f"{name} in {table} could be any of {some(paths[i] for i in candidates)}. "
                "Give its folder and extension."
            )
        return candidates[0] if candidates else -1

    return list(map(position_of, ids))


def _stem(path: str) -> str:
    name = path.rpartition("/")[2]
    stem, dot, extension = name.rpartition(".")
    return unicodedata.normalize("NFC", stem if dot and extension.lower() in _EXTENSIONS else name)


def _closest(path: str, candidates: dict[int, str]) -> list[int]:
    """The candidates that share most of the path's end, and contradict none of its folders."""
    *folders, name = [part for part in path.casefold().split("/") if part not in (".", "..", "")]
    scores = {}
    for position, candidate in candidates.items():
        *their_folders, their_name = candidate.casefold().split("/")
        agree = [a == b for a, b in zip(folders[::-1], their_folders[::-1], strict=False)]
        if all(agree):
            scores[position] = (len(agree), name == their_name)
    return [position for position, score in scores.items() if score == max(scores.values())]


def attach(images: pd.DataFrame, table: Table, config: Config) -> pd.DataFrame:
    """`images`, as their folders place them, with the table's labels in place of the folders'.

    An id without a file adds a row of kind "missing".
    """
    table.required(config.id_column, IDS, "id_column")
    rows = annotations(table, config)
    paths = images["id"].tolist()
    positions = match(rows["id"].tolist(), paths, table.name)
    if max(positions) < 0:
        raise UserError(
            f"No id in {table.name} matches a file. Its ids look like {some(rows['id'][:2])}; "
            + (f"the files look like {some(paths[:2])}." if paths else "there are no images.")
        )
    rows["position"] = positions
    rows["id"] = rows["id"].where(rows["position"] < 0, images["id"].array.take(positions))
    rows = without_repeats(rows, table.name)
    present, absent = rows[rows["position"] >= 0], rows[rows["position"] < 0]
    given = present.set_index("position").reindex(images.index, fill_value="")
    split = given["split"].where(given["split"] != "", images["split"])
    index = images.assign(label=given["label"], group=given["group"], split=split)
    missing = absent.drop(columns="position").assign(
        kind="missing", file="", offset=0, size=0, stamp=0
    )
    return pd.concat([index, missing]).sort_values("id", ignore_index=True)
