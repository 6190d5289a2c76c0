"""Seeded, stratified splits that keep groups and identical examples on one side."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from engine.errors import UserError, some


@dataclass(frozen=True)
class Splitting:
    valid_fraction: float
    test_fraction: float
    folds: int
    fold: int
    split_seed: int


def assign(index: pd.DataFrame, wanted: Splitting) -> tuple[np.ndarray, str]:
    """train, valid or test for each row, and a sentence that says how they were chosen.

    The data's own splits are kept. Under cross-validation, only its test split is.
    """
    split = index["split"].to_numpy(object, copy=True)
    if len(set(split) - {""}) == 1 and "" not in split and split[0] != "train":
        split[:] = ""  # a lone folder called test or valid is simply the data
    split[split == ""] = "train"
    if wanted.folds:
        split[split == "valid"] = "train"
    units, labels = units_of(index), pd.factorize(index["label"], sort=True)[0]
    rng = np.random.default_rng(wanted.split_seed)
    grouped = (index["group"] != "").any()
    manner = f"stratified, {'by group' if grouped else 'by example (no groups are known)'}"
    manner += f", split seed {wanted.split_seed}"

    def cut(name: str, shares: list[float], part: int) -> None:
        pool = np.flatnonzero(split == "train")
        if (available := len(np.unique(units[pool]))) < len(shares):
            need = f"--folds={wanted.folds}" if len(shares) > 2 else f"A {name} split"
            raise UserError(
                f"{need} needs {len(shares)} groups or more, but there are {available}."
            )
        split[pool[partition(units[pool], labels[pool], np.array(shares), rng) == part]] = name

    if wanted.test_fraction and "test" not in split:
        cut("test", [1 - wanted.test_fraction, wanted.test_fraction], 1)
        manner += f", after {wanted.test_fraction:.0%} was set aside for testing"
    if wanted.folds:
        cut("valid", [1 / wanted.folds] * wanted.folds, wanted.fold)
        how = f"fold {wanted.fold} of {wanted.folds}, {manner}"
    elif "valid" in split:
        how = "the data's own validation split"
    else:
        cut("valid", [1 - wanted.valid_fraction, wanted.valid_fraction], 1)
        how = f"{wanted.valid_fraction:.0%} held out, {manner}"
    if absent := set(index["label"].unique()) - set(index["label"][split == "train"].unique()):
        raise UserError(
            f"No training example is of class {some(sorted(absent))}. Add some, or remove it."
        )
    if "valid" not in split:
        raise UserError("There are too few groups to hold any out. Raise --valid_fraction.")
    if leaked := int(np.isin(units[split != "train"], units[split == "train"]).sum()):
        how += f"; {leaked:,} held-out examples share a group or their pixels with training data"
    return split, how


def units_of(index: pd.DataFrame) -> np.ndarray:
    """A number per row, the same for rows that a group or identical content ties together."""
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
