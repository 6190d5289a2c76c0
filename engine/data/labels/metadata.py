"""Which of the tables that lie among the images describe them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

import pandas as pd

from engine.data import files
from engine.data.labels import columns, names, tables
from engine.data.labels.columns import Reading
from engine.data.labels.linking import Link, Linker
from engine.data.labels.tables import Table
from engine.errors import UserError, some

_NAMED_AS_RESULTS = re.compile(r"submi|(?<![a-z])pred(s|ict\w*)?(?![a-z])", re.IGNORECASE)
_NAMED_AS_LABELS = re.compile(r"label|truth|annot|diagnos|metadata|clinical", re.IGNORECASE)
CANDIDATES = (
    rf"\.(csv|tsv|xlsx?|ods)$|({_NAMED_AS_LABELS.pattern})[^/]*\.(txt|jsonl?|parquet)$|"
    r"(train|val|test)[^/]*\.txt$"
)
_GLANCE = 2**16  # bytes
_MOST_COLUMNS = 200  # beyond this a table that names no file holds pixels or features


class Doubt(NamedTuple):
    """A table that could not be used."""

    problem: str
    about_images: bool = False  # surely, so that even class folders do not settle it
    has_groups: bool = False


def describing(
    found: Sequence[files.Location], named: Table | None, linker: Linker, reading: Reading
) -> tuple[list[Link], list[Doubt]]:
    """The tables that match the images, the `named` one first, and why others may be meant to."""
    links, unlinked, doubts = [], [], []
    if named:
        links.append(linker.link(named, reading.id_column) or _refused(named, reading, linker))
    for location in found:
        name = location.id.rpartition("/")[2]
        if _NAMED_AS_RESULTS.search(name):
            continue
        if not name.lower().endswith(tables.SUFFIXES):
            doubts.append(Doubt(f"{location.id} may hold labels. Save it as CSV."))
            continue
        start = files.read_bytes(location._replace(size=min(location.size, _GLANCE)))
        text = start.replace(b"\0", b"").decode("latin-1")
        words = [word.strip() for word in re.split(r'[,;\t"\r\n]+', text)]
        if text.partition("\n")[0].count(",") > _MOST_COLUMNS and not linker.names(words, False):
            continue
        try:
            table = _read(location, text, linker)
            if columns.holds_results(table):
                continue
            link = linker.link(table, reading.id_column if table.has(reading.id_column) else "")
        except UserError as error:
            if linker.names([*words, *text.split()]) or _NAMED_AS_LABELS.search(name):
                grouped = any(columns.rank(tables.key(word)) is not None for word in words[:100])
                doubts.append(Doubt(str(error), linker.names(words, False), grouped))
            continue
        links += [link] if link else []
        unlinked += [] if link else [table]
    links += list(_through_groups(links, unlinked, reading))
    for table in (t for t in unlinked if not any(t is link.table for link in links)):
        sure = bool(table.column("", columns.IDS) and table.column("", columns.LABELS))
        if columns.may_hold_labels(table, reading) or columns.groups_in(table, reading):
            doubts.append(Doubt(str(no_match(table, reading, linker)), sure))
    return links, doubts


def _refused(table: Table, reading: Reading, linker: Linker) -> NoReturn:
    raise no_match(table, reading, linker)


def no_match(table: Table, reading: Reading, linker: Linker) -> UserError:
    ids = table.cells[table.column(reading.id_column, columns.IDS) or table.cells.columns[0]]
    paths = linker.paths[:2]
    return UserError(
        f"No id in {table.name} matches a file. Its ids look like {some(ids[:2])}; "
        + (f"the files look like {some(paths)}." if paths else "there are no images.")
    )


def _read(location: files.Location, start: str, linker: Linker) -> Table:
    """A bare list of files, such as test_list.txt, is a table of one column."""
    if re.search(r"[,;\t]", start):
        return tables.read(location)
    if re.search(r"\.\w+ +\S", start):
        raise UserError(f"{location.id} has no commas between its columns. Save it as CSV.")
    if not linker.names(start.split()[:1], False):
        return tables.read(location)
    lines = files.read_bytes(location).decode("utf-8-sig", "replace").split("\n")
    return Table(location.id, pd.DataFrame({"file": list(filter(None, map(str.strip, lines)))}))


def _through_groups(links: list[Link], others: list[Table], reading: Reading) -> Iterator[Link]:
    """A table of slides or patients describes the images that another table gives to them."""
    for table in others:
        for link in links:
            shared = (name for _, name in columns.groups_in(link.table, reading) if table.has(name))
            for key in shared:
                theirs, ours = (
                    pd.DataFrame({"key": names.each(names.identity, cells)}).reset_index()
                    for cells in (table.cells[key], link.table.cells[key].iloc[link.rows])
                )
                pairs = ours.merge(theirs[theirs["key"] != ""], on="key")
                if len(pairs) and not theirs["key"].duplicated().any():
                    rows, own = (pairs[f"index_{side}"].to_numpy() for side in "yx")
                    yield replace(link, table=table, column=key, rows=rows, files=link.files[own])
                    break
