"""Splits, classes and patients from folder names, as in train/tumour/patient_7/1.png."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from engine.data.labels import names, splitnames
from engine.errors import UserError, some

NONE = "none"  # switches a flag's column or folder level off

_PATIENT = re.compile(
    r"(?<![a-z])(patient|subject|participant|person|donor|case)[\W_]*(id)?([\W_]*\d|[\W_].\b)|"
    r"^(p|pt|pat|pid|sub|subj)[\W_]*\d"
)
_SAMPLE = re.compile(r"(?<![a-z])(slide|wsi|lesion|study|series|scan|visit|exam|sample)[\W_]*\d")
_CLASS = re.compile(
    r"class|grad|stage|type|label|level|score|gleason|rads|isup|categ|^\d+[\W_]?\D+$"
)

Parts = list[tuple[int, str]]  # the folders of a path that may matter, each with its depth from 1


class Question(UserError):
    """The labels or groups have more than one reading, or none."""


@dataclass(frozen=True)
class Level:
    depth: int
    values: np.ndarray  # for each file; "" where it has no such folder
    distinct: list[str]
    # words: can only be classes. numbers: classes or patients. ids: patients, or their samples.
    kind: str = "words"  # or numbers, ids, samples, patients

    @property
    def source(self) -> str:
        return f"folder level {self.depth}"

    def __str__(self) -> str:
        return f"level {self.depth} ({some(self.distinct)})"


class Layout:
    """The folders of some files. Splits, storage and wrappers are set aside; the rest are levels.

    `classes` are folders that are only named like a split.
    """

    def __init__(self, paths: Sequence[str], classes: Collection[str] = ()) -> None:
        folders = np.array([path.rpartition("/")[0] for path in paths], object)
        self._codes, distinct = pd.factorize(folders)
        self._folders: list[list[str]] = [
            folder.split("/") if folder else [] for folder in distinct
        ]
        self._kinds, self._parts = _split_off(self._folders, classes)
        self.kinds = np.array(self._kinds, object)[self._codes]
        self.splits = np.where(self.kinds == splitnames.UNLABELLED, "", self.kinds)
        # Beside train/CLASS/, folders outside any split hold something else.
        filed = any(k == "train" and p for k, p in zip(self._kinds, self._parts, strict=True))
        self._aside = {splitnames.UNLABELLED, *([""] if filed else [])}

    @functools.cached_property
    def levels(self) -> list[Level]:
        parts, levels = _unwrapped(self._kinds, self._parts), []
        for at in range(max(map(len, parts), default=0)):
            by_split, depths = defaultdict(list), Counter[int]()
            for kind, path in zip(self._kinds, parts, strict=True):
                if len(path) > at and kind not in self._aside:
                    by_split[kind].append(names.folded(path[at][1]))
                    depths[path[at][0]] += 1
            level = self._level(0, [path[at][1] if len(path) > at else "" for path in parts])
            if len(set().union(*by_split.values())) > 1:
                kind = _kind(by_split)
                levels.append(replace(level, depth=depths.most_common(1)[0][0], kind=kind))
        return levels

    def _level(self, depth: int, by_folder: list[str]) -> Level:
        values = np.array(by_folder, object)[self._codes]
        return Level(depth, values, sorted(set(by_folder) - {""}))

    def chosen(self, text: str, flag: str) -> Level:
        """The level that a flag gives: by number, from the file if negative, or by a folder."""
        depth = int(text) if re.fullmatch(r"-?[1-9]\d?", text) else 0
        for level in self.levels:
            if level.depth == depth if depth else names.folded(text) in _folded(level.distinct):
                return level
        at = depth - 1 if depth > 0 else depth
        found = [
            "".join(path[at:][:1]) if len(path) >= abs(depth) else "" for path in self._folders
        ]
        if not depth or not any(found):
            raise UserError(f"--{flag}={text} is no folder level. {self.listed()}")
        return self._level(depth, found)

    def listed(self) -> str:
        return f"The folders have {some(self.levels, 9) or 'no levels that differ'}."

    def candidates(self) -> list[Level]:
        """The levels that could be the classes."""
        return [level for level in self.levels if level.kind in ("words", "numbers")]

    def only_class(self) -> Level | None:
        """The folder that all files are in, for a set of one class."""
        ends = {
            p[-1] if p and p[-1][0] == len(f) else None
            for p, f in zip(self._parts, self._folders, strict=True)
        }
        end = ends.pop() if len(ends) == 1 else None
        return self._level(end[0], [end[1]] * len(self._folders)) if end else None

    def labels(self, level: Level) -> np.ndarray:
        inside = ~pd.Series(self.kinds).isin(self._aside).to_numpy()
        return names.merged(np.where(inside, level.values, ""))

    def groups(self, labels: np.ndarray, taken: Level | None, ask: bool) -> Level | None:
        """The level of patients, or failing that, the outermost one of slides or ids."""
        others = [level for level in self.levels if not taken or level.depth != taken.depth]
        if patients := [level for level in others if level.kind == "patients"]:
            return max(patients, key=lambda level: len(level.distinct))
        others = [level for level in others if not names.equivalent(level.values, labels)]
        ids = [level for level in others if level.kind in ("ids", "samples")]
        rivals = [
            level
            for level in ids[1:]
            if len(level.distinct) > len(ids[0].distinct)
            and not names.determines(level.values, ids[0].values)
        ]
        unclear = [
            level
            for level in others
            if taken
            or level.kind == "numbers"
            or len(level.distinct) >= 10
            or names.determines(level.values, labels)
        ]
        if ask and (rivals or (unclear and not ids)):
            raise Question(
                f"Which folders are the patients? {self.listed()} "
                "Pass --group_folder with a level, or with none."
            )
        return ids[0] if ids else None

    def classes_named_as_splits(self) -> list[str]:
        """As test/ beside only control/, or among the classes of another split."""
        leaves, kinds = defaultdict[tuple[str, ...], list[str]](list), defaultdict(set)
        for path in self._folders:
            leaves[tuple(path[:-1])] += path[-1:]
            for at, name in enumerate(path):
                if splitnames.exact(name) in splitnames.SPLITS:
                    kinds[tuple(path[:at])].add(name)
        lone = []
        for parent, (name, *more) in kinds.items():
            beside = [n for n in leaves[parent] if n != name and splitnames.without_storage(n)]
            alone = beside and not more and name in leaves[parent]
            plausible = len(beside) == 1 or any(map(splitnames.exact, parent))
            if alone and plausible and splitnames.exact(name) != "train":
                lone.append("/".join((*parent, name)))
        return lone


def _folded(texts: Collection[str]) -> set[str]:
    return set(map(names.folded, texts))


def _split_off(folders: list[list[str]], classes: Collection[str]) -> tuple[list[str], list[Parts]]:
    """Each folder's split and other parts. seg_train counts only beside the likes of seg_test."""
    parsed = {name: splitnames.parse(name) for path in folders for name in path}
    plain = {name: splitnames.without_storage(name) for name in parsed}
    several = len({kind for kind, _ in parsed.values() if kind}) > 1
    kinds, parts = [], []
    for path in folders:
        named = path[:-1] if classes and "/".join(path) in classes else path
        marks = [at for at, name in enumerate(named) if parsed[name][0]]
        exact = [at for at in marks if not parsed[path[at]][1]]
        marks = exact or [at for at in marks if several or at < len(path) - 1]
        kinds.append(parsed[path[marks[-1]]][0] if marks else "")
        rests = [parsed[name][1] if at in marks else plain[name] for at, name in enumerate(path)]
        # The rest of a split's name may be a class, as in cats_train, unless folders follow it.
        rests = ["" if at in marks and any(rests[at + 1 :]) else r for at, r in enumerate(rests)]
        parts.append([(depth, rest) for depth, rest in enumerate(rests, 1) if rest])
    return kinds, parts


def _unwrapped(kinds: list[str], parts: list[Parts]) -> list[Parts]:
    """Without folders that all of a split shares, unless another split has several like them."""
    seen = defaultdict(set)
    for kind, path in zip(kinds, parts, strict=True):
        for at, (_, name) in enumerate(path):
            seen[kind, at].add(name)
    varied = {_shape(name) for found in seen.values() if len(found) > 1 for name in found}
    kept = {place for place, found in seen.items() if _shape(min(found)) in varied}
    return [
        [part for at, part in enumerate(path) if (kind, at) in kept]
        for kind, path in zip(kinds, parts, strict=True)
    ]


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", names.folded(name))


def _kind(by_split: dict[str, list[str]]) -> str:
    """What a level is, going by its training folders. A name is listed once for each folder."""
    own = set(by_split.get("train") or set().union(*by_split.values()))

    def mostly(found: Collection[object]) -> bool:
        return 3 * len(found) >= 2 * len(own)

    if mostly([name for name in own if _PATIENT.search(name)]):
        return "patients"
    if mostly([name for name in own if _SAMPLE.search(name)]):
        return "samples"
    shapes = Counter(map(_shape, own))
    coded = [name for name in own if "0" in _shape(name) and not _CLASS.search(name)]
    long = [name for name in coded if sum(map(str.isdecimal, name)) > 2]
    if not mostly({*long, *(name for name in coded if shapes[_shape(name)] > 1)}):
        return "words"
    held_out = set().union(*(found for kind, found in by_split.items() if kind != "train"))
    if "train" in by_split and held_out and held_out <= own:
        return "numbers"  # classes recur in every split, and patients do not
    from_zero = {"0", "1"} <= {names.identity(re.sub(r"\D", "", name)) for name in own}
    few = len(own) <= 5 or (from_zero and len(own) <= 10)
    return "numbers" if few and not mostly(long) else "ids"
