"""Mending a split so that each side has every class that it can have.

Groups can hold several classes, which makes this set splitting: no greedy rule always finds the
answer, but a small integer program does.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd


class Layout(NamedTuple):
    """Part 0 is always trained on. Then come the validation parts, and last the test part."""

    valid: int  # none, one, or the folds
    test: bool

    @property
    def parts(self) -> int:
        return 1 + self.valid + self.test

    @property
    def filled(self) -> int:
        """The last this many parts want every class. Folds train on each other, not on part 0."""
        return self.parts - (self.valid > 1)


def covering(
    parts: np.ndarray, units: np.ndarray, labels: np.ndarray, layout: Layout, positive: int
) -> np.ndarray | None:
    """Each row's part, after moving a few units so that each class is in as many as it can be.

    Failing that, it is enough that training has every class, and each held-out part two, among
    them `positive` (-1 for none). Failing that too, the result is None.
    """
    has = np.zeros((labels.max() + 1, layout.parts), bool)
    has[labels, parts] = True
    if has[:, -layout.filled :].all():
        return parts
    units = pd.factorize(units)[0]
    rows = pd.DataFrame({"unit": units, "label": labels, "part": parts})
    members = _candidates(rows.assign(size=np.bincount(units)[units]), layout)
    counts = np.bincount(members["label"])  # a class's only unit is in part 0, and so in no fold
    unavoidable = np.maximum(layout.filled - counts * (counts > 1), 0)
    for gaps in (unavoidable, np.full(len(has), layout.filled)):
        if (moved := _solve(members, layout, positive, gaps)) is not None:
            return rows["unit"].map(moved).fillna(rows["part"]).to_numpy(int)
    return None


def _candidates(rows: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """A row per unit and class. Of units with the same classes, only the smallest few matter."""
    members = rows.drop_duplicates(["unit", "label"]).sort_values("size", kind="stable")
    codes = np.random.default_rng(0).integers(2**50, size=members["label"].max() + 1)
    kinds = members.assign(kind=codes[members["label"]]).groupby("unit", sort=False)
    units = kinds.agg({"kind": "sum", "part": "first"})
    spare = layout.filled - units.groupby("kind")["part"].transform("nunique")
    kept = units.index[units.groupby(["kind", "part"]).cumcount() <= spare]
    return members[members["unit"].isin(kept)]


def _solve(
    members: pd.DataFrame, layout: Layout, positive: int, gaps: np.ndarray
) -> pd.Series | None:
    """The part of each unit, so that each class is missing from at most its `gaps` parts.

    The unknowns are 0 or 1: placed [units, parts], and lacks [classes, parts].
    """
    from scipy import optimize, sparse

    units = members.drop_duplicates("unit").set_index("unit")
    places = (members["label"], units.index.get_indexer(members["unit"]))
    holds = sparse.coo_array((np.ones(len(members)), places))  # [classes, units]
    classes, part, eye, kron = len(gaps), np.arange(layout.parts), sparse.eye_array, sparse.kron
    filled = 1.0 * (part >= layout.parts - layout.filled)
    training = np.where(part == 0, 2.0, part <= layout.valid)  # part 0 is as good as two folds
    needed = np.where(np.arange(classes) == positive, classes, 1.0)  # it alone exceeds the limit
    rules = [  # factors of placed, factors of lacks, least, most
        (kron(eye(len(units)), np.ones((1, len(part)))), None, 1, 1),
        (kron(holds, eye(len(part))), eye(classes * len(part)), 1, np.inf),
        (None, kron(eye(classes), filled[None]), 0, gaps),
        (None, kron(eye(classes), training[None]), 0, training.sum() - 2),
        (None, kron(needed[None], np.eye(len(part))[1:]), 0, classes - 2),
    ]
    heights = [len(units), classes * len(part), classes, classes, len(part) - 1]
    least, most = (
        np.concatenate([np.full(n, rule[side]) for rule, n in zip(rules, heights, strict=True)])
        for side in (2, 3)
    )
    moving = units[["size"]].to_numpy() * (units[["part"]].to_numpy() != part)
    found = optimize.milp(
        np.append(moving, np.zeros(classes * len(part))),
        constraints=(sparse.block_array([rule[:2] for rule in rules]), least, most),
        integrality=1,
        bounds=(0, 1),
        options={"mip_rel_gap": 0.5, "node_limit": 200},  # a time limit would not be repeatable
    )
    if found.x is None:
        return None
    return pd.Series(found.x[: moving.size].reshape(moving.shape).argmax(1), units.index)
