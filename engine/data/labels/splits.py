"""Seeded, stratified splits that keep groups and copies of an example on one side."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from engine.data.labels import coverage
from engine.errors import UserError, some


@dataclass(frozen=True)
class Splitting:
    valid_fraction: float
    test_fraction: float
    folds: int
    fold: int
    split_seed: int


def assign(index: pd.DataFrame, wanted: Splitting, positive: str = "") -> tuple[np.ndarray, str]:
    """train, valid or test for each row, and a sentence that says how they were chosen.

    The data's own splits are kept. Under cross-validation, only its test split is.
    """
    units = units_of(index)
    split, joined = _given(index["split"], units, wanted)
    pool = split == "train"
    if absent := _absent(index["label"], pool):
        raise UserError(f"No training example is of class {some(absent)}. Add some, or remove it.")
    made = [name for name in ("valid", "test") if name not in split]
    made = [name for name in made if name == "valid" or wanted.test_fraction]
    if "valid" not in made:
        _check_own(index["label"], split == "valid", positive)
    if made:
        split[pool] = _cut(index[pool], units[pool], made, wanted, positive)
    notes = [_manner(index["group"][pool], split[pool], made, wanted)]
    for name in sorted({"valid", *made}, reverse=True):
        if absent := _absent(index["label"], split == name):
            title = "validation" if name == "valid" else "the test split"
            notes.append(f"class {some(absent)} stays in training and is not in {title}")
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


def _absent(labels: pd.Series, rows: np.ndarray) -> list[str]:
    return sorted(set(labels.unique()) - set(labels[rows].unique()))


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


def _check_own(labels: pd.Series, valid: np.ndarray, positive: str) -> None:
    absent = _absent(labels, valid)
    if positive in absent or labels[valid].nunique() < 2:
        raise UserError(
            f"The data's own validation split has no example of class {some(absent)}, so its "
            "scores would mislead. Move some there, or use --folds=5 to have the split made anew."
        )


def _cut(
    rows: pd.DataFrame, units: np.ndarray, made: list[str], wanted: Splitting, positive: str
) -> np.ndarray:
    """Part 0 is always trained on. Then come validation, or each fold, and last the test split."""
    labels, names = pd.factorize(rows["label"], sort=True)
    layout = coverage.Layout(wanted.folds or int("valid" in made), "test" in made)
    if (available := len(np.unique(units))) < layout.filled:
        need = f"--folds={wanted.folds}" if wanted.folds else f"A {' and a '.join(made)} split"
        raise UserError(f"{need} needs {layout.filled} groups or more, but there are {available}.")
    rng, parts = np.random.default_rng(wanted.split_seed), np.zeros(len(rows), int)
    if layout.test:
        shares = np.array([1 - wanted.test_fraction, wanted.test_fraction])
        parts = partition(units, labels, shares, rng) * (layout.valid + 1)
    if layout.valid and (rest := parts == 0).any():
        shares = np.array([1 - wanted.valid_fraction, wanted.valid_fraction])
        shares = np.full(wanted.folds, 1 / wanted.folds) if wanted.folds else shares
        parts[rest] = partition(units[rest], labels[rest], shares, rng) + bool(wanted.folds)
    covering = coverage.covering(parts, units, labels, layout, names.get_indexer([positive])[0])
    if covering is None:
        raise _too_few(rows, units, layout, positive)
    valid = wanted.fold + 1 if wanted.folds else 1
    return np.select([covering > layout.valid, covering == valid], ["test", "valid"], "train")


def _too_few(
    rows: pd.DataFrame, units: np.ndarray, layout: coverage.Layout, positive: str
) -> UserError:
    counts = pd.Series(units).groupby(rows["label"].to_numpy()).nunique()
    scarce = counts[counts < layout.filled]
    if positive in scarce:
        scarce = scarce[[positive]]
    named = counts.nsmallest(2) if scarce.empty else scarce
    kind = "patients (groups)" if (rows["group"] != "").any() else "distinct examples"
    remedies = ["Add more of that class", *["lower --folds"] * (layout.valid > 2)]
    remedies += ["set --test_fraction=0"] * layout.test
    return UserError(
        f"Class {some(named.index)} has too few {kind} to hold one out: it has {some(named)}, "
        f"and each of the split's {layout.filled} parts needs one. {', or '.join(remedies)}."
    )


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


def partition(
    units: np.ndarray, labels: np.ndarray, shares: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A part for each row, so that each part gets its share of every class.

    Like seats in a parliament, each unit goes to the part that is furthest below its share.
    """
    units = pd.factorize(units)[0]
    sizes, classes = np.bincount(units), labels.max() + 1
    target = np.outer(shares, np.maximum(np.bincount(labels), 1))  # [parts, classes]
    held = np.zeros_like(target)
    parts = np.zeros(len(units), int)

    members = (
        np.split(np.argsort(units, kind="stable"), np.cumsum(sizes)[:-1]) if sizes.max() > 1 else []
    )
    large = np.flatnonzero(sizes > 1)
    # Large units first, since small ones can even things out; the noise lets seeds differ.
    for unit in large[np.argsort(-sizes[large] * rng.lognormal(0, 0.5, len(large)))]:
        counts = np.bincount(labels[members[unit]], minlength=classes)
        fullness = (held + counts / 2) / target @ counts / sizes[unit]
        part = np.lexsort((held.sum(1), fullness * (held @ counts > 0)))[0]
        parts[members[unit]] = part
        held[part] += counts

    alone = np.flatnonzero(sizes[units] == 1)
    for label in range(classes):
        rows = rng.permutation(alone[labels[alone] == label])
        seats = held[:, label, None] + np.arange(len(rows))  # [parts, rows]
        fullness = (seats + 0.5) / target[:, label, None] * (seats > 0)
        owner = np.repeat(np.arange(len(shares)), len(rows))
        first_served = np.lexsort((held.sum(1)[owner], -shares[owner], fullness.ravel()))
        parts[rows] = owner[first_served[: len(rows)]]
        held[:, label] += np.bincount(parts[rows], minlength=len(shares))
    return parts


def balanced_subset(labels: np.ndarray, most: int, seed: int) -> np.ndarray:
    """Positions of equally many examples of each class, in their original order."""
    rng = np.random.default_rng(seed)
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    count = min(most, *map(len, members))
    return np.sort(np.concatenate([rng.choice(rows, count, replace=False) for rows in members]))
