"""Each image's class, from the one reading that its tables and folders allow."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from engine.data.labels import classes, columns, linking, names
from engine.data.labels.columns import Labels, Reading
from engine.data.labels.folders import NONE, Layout, Level, Question
from engine.data.labels.linking import Link
from engine.errors import UserError, some

_NEARLY_ALL = 0.9


class Offer(NamedTuple):
    link: Link
    labels: Labels

    @property
    def source(self) -> str:
        return self.labels.source(self.link.table)


class Labelled(NamedTuple):
    values: np.ndarray  # for each image; "" without a label
    sources: np.ndarray  # "" where nothing speaks of the image
    offers: Sequence[Offer] = ()  # the tables that were taken
    level: Level | None = None  # or else the folders


def labelled(
    layout: Layout, levels: list[Level], links: list[Link], reading: Reading, named: bool
) -> Labelled:
    """`levels` could be the classes. If a table was `named`, it is the first link's."""
    if reading.label_folder not in ("", NONE):
        if reading.label_column not in ("", NONE):
            raise UserError("Give --label_column or --label_folder, not both.")
        return _by_folders(layout, layout.chosen(reading.label_folder, "label_folder"))
    levels = [] if reading.label_folder else levels
    if reading.label_column == NONE:
        links = []
    elif offers := _offers(links, reading, may_be_last=not levels):
        by_tables = _by_tables(offers, len(layout.splits))
        settled = reading.labels or (named and offers[0].labels.usual)
        return by_tables if settled or not levels else _weighed(by_tables, layout, levels)
    if len(levels) > 1 or (not levels and not reading.label_folder and _several(layout)):
        raise Question(
            f"Which folders are the classes? {layout.listed()} Pass --label_folder with a level, "
            "and --group_folder with the patients' level, or add a label table."
        )
    if not levels and not reading.label_folder and (only := layout.only_class()):
        return _by_folders(layout, only)
    if not levels:
        return Labelled(*np.full((2, len(layout.splits)), "", object))
    by_folders = _by_folders(layout, levels[0])
    for link in () if classes.speak_of_disease(levels[0].distinct) else links:
        _require_no_rival(link, reading, by_folders)
    return by_folders


def _several(layout: Layout) -> bool:
    return any(level.kind == "ids" for level in layout.levels)


def _by_folders(layout: Layout, level: Level) -> Labelled:
    values = layout.labels(level)
    return Labelled(values, np.where(values == "", "", level.source).astype(object), level=level)


def _offers(links: list[Link], reading: Reading, may_be_last: bool) -> list[Offer]:
    """The tables that have labels, the fullest first. The last column left may be taken."""
    links = sorted(links, key=lambda link: -link.covered)
    found = ((link, columns.labels_in(link.table, link.column, reading)) for link in links)
    offers = [Offer(link, labels) for link, labels in found if labels]
    # What only looks like labels in valid.csv, and not in a train.csv of the same columns, is none.
    doubted = {tuple(k.table.cells) for k in links if not any(k is o.link for o in offers)}
    offers = [o for o in offers if o.labels.usual or tuple(o.link.table.cells) not in doubted]
    if reading.labels and not offers:
        for link, column in itertools.product(links[:1], reading.labels):
            link.table.required(column)
        flag = "--label_columns" if reading.label_columns else "--label_column"
        raise UserError(f"{flag} was given, but no table matches the images.")
    for link in links if may_be_last and not offers else ():
        left = columns.left_over(link.table, link.column, reading)
        if len(left) > 1 or any(map(columns.is_circumstance, left)):
            raise columns.which_label(link.table, left)
        offers += [Offer(link, columns.of_column(link.table, name, False)) for name in left]
    return offers


def _by_tables(offers: list[Offer], count: int) -> Labelled:
    """Tables for different images add up, and those for the same images must agree."""
    values, sources = np.full((2, count), "", object)
    taken: list[Offer] = []
    for offer in offers:
        link, first = offer.link, (taken or offers)[0]
        alike = offer.labels.columns == first.labels.columns
        minor = 2 * link.covered < first.link.covered
        if minor and not alike and (values[link.files[link.files >= 0]] != "").all():
            continue  # as a table of boxes, which may have several for an image
        files, own = link.by_file(offer.labels.values, "label")
        earlier = values[files]
        both = (earlier != "") & (own != "")
        if both.any() and not names.same(earlier[both], own[both]).all():
            if not alike and (minor or names.equivalent(earlier, own)):
                continue
            raise _which_table(first, offer)
        if taken and not both.any() and not alike and not set(own) <= set(values):
            raise _which_table(first, offer)
        if taken and not both.any() and any(linking.may_be_results(o.link) for o in (first, offer)):
            raise _which_table(first, offer)
        new = earlier == ""
        values[files[new]], sources[files[new]] = own[new], offer.source
        taken.append(offer)
    return Labelled(values, sources, taken)


def _which_table(first: Offer, second: Offer) -> Question:
    same = first.labels.columns == second.labels.columns
    return Question(
        f"Labels could come from {first.source} or from {second.source}. "
        + ("Give one table as --data." if same else "Pass --label_column, or one table as --data.")
    )


def _weighed(by_tables: Labelled, layout: Layout, levels: list[Level]) -> Labelled:
    """A table beside folders that could be the classes."""
    values, listed, first = by_tables.values, by_tables.sources != "", by_tables.offers[0]
    readings = [_by_folders(layout, level) for level in levels]
    for by_folders in readings:
        both = (values != "") & (by_folders.values != "")
        if both.any() and names.same(values[both], by_folders.values[both]).all():
            sources = np.where(listed, by_tables.sources, by_folders.sources)
            return Labelled(np.where(listed, values, by_folders.values), sources, by_tables.offers)
    for level, by_folders in zip(levels, readings, strict=True):
        filed = by_folders.values != ""
        both = filed & (values != "")
        ours, theirs = (set(map(names.folded, pd.unique(v[both]))) for v in (values, level.values))
        covers = listed[filed].mean() >= _NEARLY_ALL
        if len(ours & theirs) >= min(2, len(theirs)) and both.any():
            clash = np.flatnonzero(both)[~names.same(values[both], level.values[both])]
            example = f"{first.link.linker.paths[clash[0]]} is {values[clash[0]]} in the table"
            raise _table_or_folders(first, level, f" They differ for {len(clash):,}: {example}.")
        equivalent = names.equivalent(values, by_folders.values)
        of_disease = classes.speak_of_disease(level.distinct)
        if first.labels.usual and covers and (equivalent or not of_disease):
            continue
        if len(levels) == 1 and (equivalent or (of_disease and not first.labels.usual)):
            return by_folders
        if not (covers and equivalent):
            raise _table_or_folders(first, level)
    return by_tables


def _require_no_rival(link: Link, reading: Reading, by_folders: Labelled) -> None:
    present = link.files >= 0
    for name in columns.left_over(link.table, link.column, reading):
        offer = Offer(link, columns.of_column(link.table, name, False))
        values = offer.labels.values[link.rows[present]]
        if (
            columns.could_be_classes(name, values)
            and 2 * link.covered > (by_folders.values != "").sum()
            and not names.equivalent(values, by_folders.values[link.files[present]])
            and by_folders.level
        ):
            raise _table_or_folders(offer, by_folders.level)


def _table_or_folders(offer: Offer, level: Level, remark: str = "") -> Question:
    values = some(filter(None, pd.unique(offer.labels.values)))
    column = offer.link.table.spelt(offer.labels.columns[0])
    flag = f"--label_column={column!r}" if len(offer.labels.columns) == 1 else "--label_folder=none"
    return Question(
        f"Are the classes in {offer.source} ({values}), or are they the folders of {level}?"
        f"{remark} Pass {flag} or --label_folder={level.depth}."
    )
