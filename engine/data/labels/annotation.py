"""Label, group and split of each image, from its folders and the tables that describe it."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from engine.data import files
from engine.data.labels import classes, columns, labelling, linking, metadata, names
from engine.data.labels.columns import Reading
from engine.data.labels.folders import NONE, Layout, Question
from engine.data.labels.labelling import Labelled
from engine.data.labels.linking import Link, Linker
from engine.data.labels.tables import Table
from engine.errors import UserError

_PATIENT_IN_NAME = (
    r"(?i)(?:^|[/_ -])((?:patient|subject|participant|person|case)[_ -]?[a-z]{0,3}\d+)[^/]*$|"
    r"([^/]*\d)[_ -](?:left|right|o[ds])\.\w+$"
)
Groups = dict[int, tuple[np.ndarray, np.ndarray]]  # by rank, each image's group and its source


def annotated(
    images: pd.DataFrame, found: Sequence[files.Location], named: Table | None, reading: Reading
) -> pd.DataFrame:
    """`found` are the tables among the images. A `named` table says which images count.

    A labelled row without a file is added, with the kind "missing".
    """
    paths = images["id"].tolist()
    layout = Layout(paths)
    linker = Linker(paths, layout.splits)
    links, doubts = metadata.describing(found, named, linker, reading)
    eligible = linking.with_other_splits(links) if named else links
    if not links and (as_classes := layout.classes_named_as_splits()):
        layout = Layout(paths, as_classes)
    groups = _column_groups(links, reading, len(paths))
    levels = [
        level
        for level in layout.candidates()
        if not any(_says(values, level.values) for values, _ in groups.values())
    ]
    try:
        labels = labelling.labelled(layout, levels, eligible, reading, bool(named))
    except UserError as error:
        if links or not doubts:
            raise
        raise type(error)(f"{doubts[0].problem} {error}") from None  # likely the true cause
    _require_no_doubt(doubts, labels, reading, bool(groups))
    index = images.assign(label=labels.values, label_source=labels.sources)
    if named:
        listed = np.concatenate([link.files for link in eligible])
        index.loc[~index.index.isin(listed), ["label", "label_source"]] = ""
    ranked = _ranked(groups, layout, labels, reading)
    if not ranked and NONE not in (reading.group_column, reading.group_folder):
        ranked = _in_file_names(images["id"])
    index = index.assign(
        **columns.ranked_groups(ranked, len(paths)),
        split=_splits(layout, links, labels, reading),
    )
    lost = (_missing(offer, reading) for offer in labels.offers)
    index = pd.concat([index, *lost], ignore_index=True)
    source = labels.offers[0].source if labels.offers else ""
    index["label"], index["left_out"] = columns.settled(index, reading, source)
    return index[(index.index < len(images)) | (index["label"] != "")].drop_duplicates("id")


def _require_no_doubt(
    doubts: list[metadata.Doubt], labels: Labelled, reading: Reading, grouped: bool
) -> None:
    """A table that is not understood yields only to labels that are beyond question."""
    answered = labels.offers or reading.label_folder or reading.labels
    plain = labels.level and classes.speak_of_disease(labels.level.distinct)
    for doubt in doubts:
        if doubt.has_groups and not grouped and not reading.group_column:
            raise Question(f"{doubt.problem} To do without its groups, pass --group_column=none.")
        if not answered and (doubt.about_images or not plain):
            flag = labels.level and f" Or use the folders: --label_folder={labels.level.depth}."
            raise Question(doubt.problem + (flag or ""))


def _blank(count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.full(count, "", object), np.full(count, "", object)


def _says(groups: np.ndarray, folders: np.ndarray) -> bool:
    """Whether the folders are these groups. Two are more likely classes, as case and control."""
    both = (groups != "") & (folders != "")
    return len(set(folders[both])) > 2 and names.equivalent(groups, folders)


def _column_groups(links: list[Link], reading: Reading, count: int) -> Groups:
    groups: Groups = {}
    for link in links:
        for rank, name in columns.groups_in(link.table, reading):
            own = names.merged(names.each(names.group, link.table.cells[name]), names.identity)
            if len(set(own) - {""}) < 2 and len(links) == 1 and not reading.group_column:
                continue  # a constant, as in anonymised data
            given = own[own != ""]
            if own[0] and 0 < len(given) <= 0.7 * len(own) and len(set(given)) == len(given) > 1:
                raise Question(
                    f"{link.table.name} gives each {link.table.spelt(name)} only once, with blanks "
                    "below, as merged cells do. Fill the column in, or pass --group_column=none."
                )
            at, own = link.by_file(own, link.table.spelt(name))
            values, sources = groups.setdefault(rank, _blank(count))
            new = (values[at] == "") & (own != "")
            values[at[new]] = own[new]
            sources[at[new]] = f"column {link.table.spelt(name)} of {link.table.name}"
    if reading.group_column not in ("", NONE) and not groups:
        for link in links[:1]:
            link.table.required(reading.group_column)
        raise UserError("--group_column was given, but no table matches the images.")
    return groups


def _ranked(
    groups: Groups, layout: Layout, labels: Labelled, reading: Reading
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Columns and folders of groups, best first."""
    ranked = [groups[rank] for rank in sorted(groups)]
    labelled = labels.values != ""
    patients = groups.get(columns.PATIENT, _blank(len(labelled)))[0]
    if reading.group_folder == NONE or (reading.group_column and not reading.group_folder):
        return ranked
    if reading.group_folder:
        level = layout.chosen(reading.group_folder, "group_folder")
    elif (patients[labelled] != "").all() or not (
        found := layout.groups(labels.values, labels.level, ask=not groups)
    ):
        return ranked
    else:
        level = found
    coarser = all(names.determines(values, level.values) for values, _ in ranked)
    place = int(columns.PATIENT in groups) if level.kind == "patients" or coarser else len(ranked)
    own = (level.values, np.full(len(labelled), level.source, object))
    ranked.insert(0 if reading.group_folder else place, own)
    return ranked


def _in_file_names(paths: pd.Series) -> list[tuple[np.ndarray, np.ndarray]]:
    """As in patient7_slice2.png and 7_left.png."""
    if paths[:: 1 + len(paths) // 100].str.count(_PATIENT_IN_NAME).mean() < 0.5:
        return []
    found = paths.str.extract(_PATIENT_IN_NAME).fillna("").sum(axis=1).to_numpy(object)
    return [(found, np.full(len(paths), "file names", object))]


def _splits(layout: Layout, links: list[Link], labels: Labelled, reading: Reading) -> np.ndarray:
    """A column outranks a table's name, such as valid.csv, and that outranks a train folder."""
    if reading.split_column == NONE:
        return layout.splits
    splits, labelling_links = layout.splits.copy(), [offer.link for offer in labels.offers]
    for link in links:
        if len(link.table.cells.columns) == 1 or any(link is own for own in labelling_links):
            at, name = link.files[link.files >= 0], linking.split_of(link.table.name)
            splits[at[np.isin(splits[at], ("", "train") if name else ())]] = name
    stated = [(link, columns.split_column(link.table, reading.split_column)) for link in links]
    for link, column in reversed(stated):
        if column:
            at, own = link.by_file(columns.splits(link.table, column), "split")
            splits[at[own != ""]] = own[own != ""]
    if reading.split_column and not any(column for _, column in stated):
        raise UserError(f"No table that matches the images has a column {reading.split_column}.")
    return splits


def _missing(offer: labelling.Offer, reading: Reading) -> pd.DataFrame:
    table, rows = offer.link.table, offer.link.rows[offer.link.files < 0]
    stated = columns.splits(table, columns.split_column(table, reading.split_column))[rows]
    split = np.where(stated == "", linking.split_of(table.name), stated)
    ids = table.cells[offer.link.column].iloc[rows].tolist()
    lost = files.as_index(list(map(files.missing, ids)))
    texts = {"label": offer.labels.values[rows], "label_source": offer.source}
    return lost.assign(**texts, group="", group_source="", split=split)
