"""Linking a table to the images: which column names them, and which files each row means."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from engine.data.labels import columns, matching, names, splitnames
from engine.data.labels.folders import Question
from engine.data.labels.matching import ABSENT, AMBIGUOUS, Matcher
from engine.data.labels.tables import Table
from engine.errors import UserError, some


@dataclass(frozen=True)
class Link:
    """Row `rows[i]` of the table describes file `files[i]`, or a file that is ABSENT."""

    linker: "Linker"
    table: Table
    column: str
    rows: np.ndarray
    files: np.ndarray

    @functools.cached_property
    def covered(self) -> int:
        return int(np.count_nonzero(np.bincount(self.files[self.files >= 0])))

    def by_file(self, values: np.ndarray, what: str) -> tuple[np.ndarray, np.ndarray]:
        """Each file once, with its value from `values` [rows]. Several rows must agree."""
        files, rows = self.files[self.files >= 0], self.rows[self.files >= 0]
        if len(files) == self.covered:
            return files, values[rows]
        said = pd.DataFrame({"file": files, "value": values[rows]}, self.table.cells.index[rows])
        said = said.drop_duplicates().sort_values("value", ascending=False)
        given = said[said["value"] != ""]
        for file in given["file"][given["file"].duplicated()][:1]:
            clash = given[given["file"] == file].sort_index()
            raise UserError(
                f"{self.table.name} gives {self.linker.paths[file]} more than one {what} "
                f"({some(clash['value'])}) on lines {some(clash.index)}. Keep one."
            )
        said = said.drop_duplicates("file")
        return said["file"].to_numpy(), said["value"].to_numpy(object)


def split_of(table: str) -> str:
    """The split that a table's name mentions, as valid_labels.csv does."""
    return splitnames.SPLITS.get(splitnames.parse(table.rpartition("/")[2][:-4])[0], "")


def with_other_splits(links: list[Link]) -> list[Link]:
    """The first link and, if it is a train.csv, those of a valid.csv and a test.csv beside it."""

    def family(link: Link) -> tuple[str, str]:
        folder, _, name = link.table.name.rpartition("/")
        return folder, splitnames.parse(name[:-4])[1].casefold()

    first, *others = links
    held_out = (link for link in others if split_of(link.table.name) in ("valid", "test"))
    siblings = [link for link in held_out if family(link) == family(first)]
    return [first, *siblings] if split_of(first.table.name) == "train" else [first]


def may_be_results(link: Link) -> bool:
    """A table for test images alone, which nothing calls their truth, may be a submission."""
    tested = (link.linker.splits[link.files[link.files >= 0]] == "test").all()
    return bool(tested) and not any(splitnames.parse(n)[0] for n in link.table.name.split("/"))


class Linker:
    def __init__(self, paths: list[str], splits: np.ndarray) -> None:
        self.paths, self.splits = paths, splits

    @functools.cached_property
    def _files(self) -> Matcher:
        return Matcher(self.paths)

    def names(self, words: list[str], numbers: bool = True) -> bool:
        """Whether any of these words is a file's name or a folder's path."""
        words = [word for word in words if numbers or not word.isdecimal()]
        folders = (word.rstrip("/").rpartition("/")[2] for word in words if "/" in word)
        return self._files.count(words) > 0 or any(name in self._folder_names for name in folders)

    def link(self, table: Table, chosen: str) -> Link | None:
        """By the column whose values match best, whatever its name. None if none matches."""
        options = [table.required(chosen)] if chosen else list(table.cells)
        options = [name for name in options if chosen or name not in (*columns.LABELS, "split")]
        links = [self._by_file(table, name) for name in options if self._may_name(table, name)]
        if not any(link.covered and AMBIGUOUS not in link.files for link in links):
            links += [self._by_folder(table, name) for name in options]
        most = max((link.covered for link in links), default=0)
        if not most:
            for link in links:
                self._require_clear(link)
            return None
        # Row numbers, ages and patients can match numbered files by chance.
        best = max((link for link in links if 2 * link.covered >= most), key=_merit)
        self._require_clear(best)
        for rival in links:
            if _merit(rival)[0] and 2 * rival.covered >= most and _are_apart(best, rival):
                pairs = zip((best.rows, best.files), (rival.rows, rival.files), strict=True)
                rows, files = map(np.concatenate, pairs)  # as a left and a right eye
                return replace(best, rows=rows[files >= 0], files=files[files >= 0])
            if _merit(rival) == _merit(best) and not np.array_equal(rival.files, best.files):
                raise Question(
                    f"Both {table.spelt(best.column)} and {table.spelt(rival.column)} of "
                    f"{table.name} match the files. Pass --id_column with one of them."
                )
        header = table.spelt(best.column)
        if matching.stem(header) != header and self._files.count([header]):
            raise UserError(f"{table.name} has no header. Add a first row that names the columns.")
        return best

    def _may_name(self, table: Table, column: str) -> bool:
        distinct = table.cells[column].unique().tolist()
        repeats = 2 * len(distinct) < len(table.cells) and all(map(str.isdecimal, distinct))
        if repeats and _name_merit(column) <= 0:
            return False
        return any(self._files.count(part) for part in (distinct[:100], distinct[100:]))

    def _by_file(self, table: Table, column: str) -> Link:
        ids = table.cells[column].tolist()
        found = self._files.positions(ids)
        if AMBIGUOUS in found or (found == ABSENT).all():
            clear = (
                p for p in self._narrowed(table, column) if AMBIGUOUS not in p and p.max() >= 0
            )
            found = next(clear, found)
        return Link(self, table, column, np.arange(len(ids)), found)

    def _narrowed(self, table: Table, column: str) -> Iterator[np.ndarray]:
        """Matches within the table's own folder or split, or the folder that a row mentions."""
        ids, folder = table.cells[column].tolist(), table.name.rpartition("/")[0]
        if folder:
            start, end = (bisect.bisect(self.paths, folder + mark) for mark in "/0")
            local = Matcher([path[len(folder) + 1 :] for path in self.paths[start:end]])
            yield np.where((found := local.positions(ids)) < 0, found, found + start)
        splits = self.splits.tolist()
        for name in table.cells.columns.drop(column):
            keys = names.each(lambda c: splitnames.exact(c) or names.identity(c), table.cells[name])
            if mentioned := set(keys) & {*self._folder_names.values(), *splitnames.SPLITS}:
                places = [
                    next((key for key in (split, *self._keys_of(path)) if key in mentioned), "")
                    for split, path in zip(splits, self.paths, strict=True)
                ]
                yield matching.within(ids, keys.tolist(), self.paths, places)
        named = (split_of(table.name), *map(splitnames.exact, folder.split("/")))
        own = next(filter(None, named), "")
        found = matching.within(ids, [own or "train"] * len(ids), self.paths, splits)
        if own or (found.min() >= 0 and len(set(ids)) > len(splits) - splits.count("train")):
            yield found

    def _keys_of(self, path: str) -> Iterator[str]:
        return (self._folder_names[name] for name in path.split("/")[-2::-1])

    @functools.cached_property
    def _folder_names(self) -> dict[str, str]:
        folders = {path.rpartition("/")[0] for path in self.paths}
        return {name: names.identity(name) for path in folders for name in path.split("/")}

    @functools.cached_property
    def _folders(self) -> tuple[dict[str, list[int]], Matcher]:
        """The files below each folder that could be a patient's or a study's."""
        held, below = (defaultdict[str, list[int]](list) for _ in range(2))
        for position, path in enumerate(self.paths):
            held[path.rpartition("/")[0]].append(position)
        for folder, positions in held.items():
            while folder:
                parent, _, name = folder.rpartition("/")
                if splitnames.without_storage(name) and not splitnames.exact(name):
                    below[f"{parent}/{names.identity(name)}"] += positions
                folder = parent
        return below, Matcher(list(below))

    def _by_folder(self, table: Table, column: str) -> Link:
        below, matcher = self._folders

        def members(cell: str) -> list[int]:
            parent, _, name = cell.replace("\\", "/").rstrip("/").rpartition("/")
            path = f"{parent}/{names.identity(name)}"
            (position,) = matcher.positions([path])
            found = (
                matcher.namesakes(path)
                if position == AMBIGUOUS
                else [position] * int(position >= 0)
            )
            return [file for folder in found for file in below[matcher.paths[folder]]] or [ABSENT]

        cells = table.cells[column]
        # A column that repeats folders row after row describes single files, not the folders.
        keyed = below and (cells.is_unique or 2 * cells.nunique() > len(cells))
        found = list(map(members, cells.tolist())) if keyed else [[ABSENT]]
        rows = np.repeat(np.arange(len(found)), list(map(len, found)))
        return Link(self, table, column, rows, np.array([file for some in found for file in some]))

    def _require_clear(self, link: Link) -> None:
        for name in link.table.cells[link.column].iloc[link.rows[link.files == AMBIGUOUS][:1]]:
            paths = (self.paths[position] for position in self._files.namesakes(name))
            raise Question(
                f"{name} in {link.table.name} could be any of {some(paths)}. "
                "Give its folder and extension."
            )


def _are_apart(one: Link, other: Link) -> bool:
    sides = ["left" in link.column or "right" in link.column for link in (one, other)]
    return all(sides) and not np.isin(one.files[one.files >= 0], other.files).any()


def _name_merit(column: str) -> int:
    """Above 0 for a name that speaks of files, and below it for one that speaks of groups."""
    if column in columns.IDS:
        return 1 if column == "id" else 2 + len(columns.IDS) - columns.IDS.index(column)
    if any(word in column for word in ("file", "image", "img", "path")):
        return 2
    return -(columns.rank(column) is not None)


def _merit(link: Link) -> tuple[bool, int, int]:
    first = link.table.cells[link.column].iloc[link.rows[link.files.argmax()]]
    if first.isdecimal():
        return False, _name_merit(link.column), link.covered
    return True, link.covered, _name_merit(link.column)
