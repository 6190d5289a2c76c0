"""Which of the tables that lie among the images describe them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from engine.data import files
from engine.data.labels import columns, names, tables
from engine.data.labels.columns import Reading
from engine.data.labels.linking import Link, Linker
from engine.data.labels.tables import Table
from engine.errors import UserError, some

_NAMED_AS_RESULTS = re.compile(r"submi|(?<![a-z])pred(s|ict\w*)?(?![a-z])", re.IGNORECASE)
_GLANCE = 2**16  # bytes
_MOST_COLUMNS = 200  # beyond this a table that names no file holds pixels or features


def describing(
    found: Sequence[files.Location], named: Table | None, linker: Linker, reading: Reading
) -> tuple[list[Link], list[Table]]:
    """The tables that match the images, and those that do not. The `named` one comes first."""
    links, unlinked = [], []
    read = [table for at in found if (table := _read(at, linker, only_groups=bool(named)))]
    for table in [named, *read] if named else read:
        chosen = reading.id_column if table is named or table.has(reading.id_column) else ""
        try:
            link = linker.link(table, chosen)
        except UserError:
            if table is named or columns.groups_in(table, reading):
                raise
            if not named and columns.may_hold_labels(table, reading):
                raise
            continue
        if table is named and not link:
            raise no_match(table, reading, linker)
        links += [link] if link else []
        unlinked += [] if link else [table]
    return [*links, *_through_groups(links, unlinked, reading)], unlinked


def no_match(table: Table, reading: Reading, linker: Linker) -> UserError:
    ids = table.cells[table.column(reading.id_column, columns.IDS) or table.cells.columns[0]]
    paths = linker.paths[:2]
    return UserError(
        f"No id in {table.name} matches a file. Its ids look like {some(ids[:2])}; "
        + (f"the files look like {some(paths)}." if paths else "there are no images.")
    )


def _read(location: files.Location, linker: Linker, only_groups: bool) -> Table | None:
    """None for a model's results, and for what is no table and names no image."""
    if _NAMED_AS_RESULTS.search(location.id.rpartition("/")[2]):
        return None
    start = files.read_bytes(location._replace(size=min(location.size, _GLANCE)))
    text = start.replace(b"\0", b"").decode("latin-1")
    words = [word.strip() for word in re.split(r'[,;\t"\r\n]+', text)]
    if text.partition("\n")[0].count(",") > _MOST_COLUMNS and not linker.names_files(words, False):
        return None
    try:
        table = tables.read(location)
    except UserError:
        grouped = any(columns.rank(tables.key(word)) is not None for word in words[:100])
        if linker.names_files(words) and (grouped or not only_groups):
            raise
        return None
    return None if columns.holds_results(table) else table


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
