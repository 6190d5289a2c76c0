"""Matching a table's ids to files or folders, by the longest common end of their paths."""

import functools
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from engine.data.labels import names

ABSENT, AMBIGUOUS = -1, -2
_EXTENSIONS = {
    *("tif", "tiff", "jpg", "jpeg", "jp2", "png", "bmp", "gif", "webp", "pgm", "ppm"),
    *("svs", "ndpi", "mrxs", "scn", "h5", "dcm", "dicom", "dic", "ima"),
}


def stem(path: str) -> str:
    name = path.replace("\\", "/").rpartition("/")[2]
    start, dot, extension = name.rpartition(".")
    return unicodedata.normalize("NFC", start if dot and extension.lower() in _EXTENSIONS else name)


def _folders(path: str) -> tuple[str, ...]:
    return _parts(path.replace("\\", "/").rpartition("/")[0])


@functools.lru_cache(maxsize=4096)
def _parts(folder: str) -> tuple[str, ...]:
    return tuple(part for part in names.folded(folder).split("/") if part not in (".", "..", ""))


class Matcher:
    """Finds a path from its name, with or without extension and any number of its folders."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths, self._stems = paths, list(map(stem, paths))
        self._by_stem = dict(zip(self._stems, range(len(paths)), strict=True))
        for position, name in enumerate(self._stems if len(self._by_stem) < len(paths) else ()):
            if self._by_stem[name] != position:
                self._by_stem[name] = AMBIGUOUS

    def count(self, ids: Iterable[str]) -> int:
        """How many distinct ids end in the name of a file: a quick sign of a file column."""
        return sum(stem(name) in self._by_stem for name in ids)

    def positions(self, ids: Sequence[str]) -> np.ndarray:
        """For each id the position of its path, ABSENT or AMBIGUOUS."""
        return np.fromiter(map(self._position, ids), np.int64, len(ids))

    def _position(self, name: str) -> int:
        position = self._by_stem.get(stem(name), ABSENT)
        if position == AMBIGUOUS:
            found = self.namesakes(name)
            return AMBIGUOUS if len(found) > 1 else next(iter(found), ABSENT)
        if position == ABSENT or not ("/" in name or "\\" in name):
            return position
        ours, theirs = _folders(name), _folders(self.paths[position])
        shared = min(len(ours), len(theirs))
        return position if not shared or ours[-shared:] == theirs[-shared:] else ABSENT

    def namesakes(self, name: str) -> list[int]:
        """The paths that share most of this one's end, and contradict none of its folders."""
        folders, last = _folders(name), name.replace("\\", "/").rpartition("/")[2]
        if name in self._exact:
            return [self._exact[name]]
        for start in range(len(folders) + 1):  # an id may start above the data's folder
            for end in (last, stem(name)):
                if found := self._ends.get((folders[start:], end, start > 0)):
                    return found
        return []

    @functools.cached_property
    def _exact(self) -> dict[str, int]:
        return dict(zip(self.paths, range(len(self.paths)), strict=True))

    @functools.cached_property
    def _ends(self) -> dict[tuple[tuple[str, ...], str, bool], list[int]]:
        """Paths with namesakes, under each of their ends. True marks an end that is all of one."""
        ends = defaultdict(list)
        for position, (path, name) in enumerate(zip(self.paths, self._stems, strict=True)):
            if self._by_stem[name] == AMBIGUOUS:
                folders = _folders(path)
                for end in {name, path.rpartition("/")[2]}:
                    ends[folders, end, True].append(position)
                    for start in range(len(folders) + 1):
                        ends[folders[start:], end, False].append(position)
        return ends


def within(
    ids: Sequence[str], id_keys: Sequence[str], paths: Sequence[str], path_keys: Sequence[str]
) -> np.ndarray:
    """As `Matcher.positions`, but an id can only match a path with the same key."""
    rows, members = (defaultdict[str, list[int]](list) for _ in range(2))
    for found, keys in ((rows, id_keys), (members, path_keys)):
        for position, key in enumerate(keys):
            found[key].append(position)
    positions = np.full(len(ids), ABSENT)
    for key, own in rows.items():
        local = Matcher([paths[i] for i in members[key]]).positions([ids[i] for i in own])
        positions[own] = np.array([*members[key], AMBIGUOUS, ABSENT])[local]
    return positions
