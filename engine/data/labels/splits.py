"""Seeded, stratified splits that keep groups and copies of an example on one side."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from engine.data.labels import coverage
from engine.data.labels.strata import Strata
from engine.errors import UserError


@dataclass(frozen=True)
class Splitting:
    valid_fraction: float
    test_fraction: float
    folds: int
    fold: int
    split_seed: int


def assign(index: pd.DataFrame, wanted: Splitting, strata: Strata) -> tuple[np.ndarray, str]:
    """train, valid or test for each row, and a sentence that says how they were chosen.

    The data's own splits are kept. Under cross-validation, only its test split is.
    """
    units = units_of(index)
    split, joined = _given(index["split"], units, wanted)
    pool = split == "train"
    strata.require_own(index["label"], split)
    made = [name for name in ("valid", "test") if name not in split]
    made = [name for name in made if name == "valid" or wanted.test_fraction]
    if made:
        split[pool] = _cut(index[pool], units[pool], made, wanted, strata)
    notes = [_manner(index["group"][pool], split[pool], made, wanted)]
    for name in sorted({"valid", *made}, reverse=True):
        title = "validation" if name == "valid" else "the test split"
        notes += filter(None, [strata.remark(index["label"], split == name, title)])
    if joined:
        notes.append(f"{joined:,} examples without a split joined their held-out group or copy")
    tested = _leaks(units, split, "test")
    if leaked := tested + _leaks(units, split, "valid"):
        note = f"{leaked:,} held-out examples share a group or their pixels with training data"
        notes.append(note + f" ({tested:,} of them in the test split)" * bool(tested))
    return split, "; ".join(notes)


def _leaks(units: np.ndarray, split: np.ndarray, name: str) -> int:
    """How many examples of the split `name` share a group or their pixels with training data."""
    return int(np.isin(units[split == name], units[split == "train"]).sum())


def _given(own: pd.Series, units: np.ndarray, wanted: Splitting) -> tuple[np.ndarray, int]:
    """The data's own splits, and how many rows without one are held out with their unit."""
    if own.nunique() == 1:  # a lone folder called test or valid is simply the data
        return np.full(len(own), "train", object), 0
    own = own.replace("valid", "train") if wanted.folds else own
    split, blank = own.to_numpy(object, copy=True), (own == "").to_numpy()
    split[blank] = "train"
    for name in ("test", "valid", "train"):  # the last wins, where the data itself splits a unit
        split[blank & np.isin(units, units[own == name])] = name
    return split, int((split[blank] != "train").sum())


def _cut(
    rows: pd.DataFrame, units: np.ndarray, made: list[str], wanted: Splitting, strata: Strata
) -> np.ndarray:
    """Part 0 is always trained on. Then come validation, or each fold, and last the test split."""
    labels = strata.numbers(rows["label"])
    layout = coverage.Layout(wanted.folds or int("valid" in made), "test" in made)
    if (available := len(np.unique(units))) < layout.filled:
        need = f"--folds={wanted.folds}" if wanted.folds else f"A {' and a '.join(made)} split"
        raise UserError(f"{need} needs {layout.filled} groups or more, but there are {available}.")
    rng, parts = np.random.default_rng(wanted.split_seed), np.zeros(len(rows), int)
    if layout.test:
        shares = np.array([1 - wanted.test_fraction, wanted.test_fraction])
        parts = strata.partition(units, labels, shares, rng) * (layout.valid + 1)
    if layout.valid and (rest := parts == 0).any():
        shares = np.array([1 - wanted.valid_fraction, wanted.valid_fraction])
        shares = np.full(wanted.folds, 1 / wanted.folds) if wanted.folds else shares
        parts[rest] = strata.partition(units[rest], labels[rest], shares, rng) + bool(wanted.folds)
    covering = strata.mended(parts, units, rows, layout)
    valid = wanted.fold + 1 if wanted.folds else 1
    return np.select([covering > layout.valid, covering == valid], ["test", "valid"], "train")


def _manner(groups: pd.Series, split: np.ndarray, made: list[str], wanted: Splitting) -> str:
    def share(name: str, among: np.ndarray) -> str:
        fraction = np.mean(among == name)
        return f"{fraction:.0%}" if fraction >= 0.01 else f"{fraction:.2%}"

    known = int((groups != "").sum())
    by = {0: "by example (no groups are known)", len(groups): "by group"}.get(
        known, f"with a group for only {known:,} of {len(groups):,} examples"
    )
    manner = f"stratified, {by}, split seed {wanted.split_seed}"
    test = f"{share('test', split)} was set aside for testing" if "test" in made else ""
    if "valid" not in made:
        return "the data's own validation split" + (test and f"; of the rest, {test}, {manner}")
    fold = f"fold {wanted.fold} of {wanted.folds}, " if wanted.folds else ""
    held = share("valid", split[split != "test"])
    return f"{fold}{held} held out, {manner}" + (test and f", after {test}")


def units_of(index: pd.DataFrame) -> np.ndarray:
    """A number per row, the same for rows that a group or being copies ties together."""
    units = pd.factorize(index["copy_set"])[0]
    grouped = np.flatnonzero(index["group"] != "")
    if not len(grouped):
        return units
    from scipy.sparse import coo_array, csgraph

    groups = len(units) + pd.factorize(index["group"].iloc[grouped])[0]
    ties = coo_array((np.ones(len(grouped)), (units[grouped], groups)), (groups.max() + 1,) * 2)
    return csgraph.connected_components(ties, directed=False)[1][units]


def balanced_subset(labels: np.ndarray, most: int, seed: int) -> np.ndarray:
    """Positions of equally many examples of each class, in their original order."""
    rng = np.random.default_rng(seed)
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    count = min(most, *map(len, members))
    return np.sort(np.concatenate([rng.choice(rows, count, replace=False) for rows in members]))
