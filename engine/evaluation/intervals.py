"""95% intervals that hold with few groups, rare classes and nearly perfect models.

A score is treated as a share of some effective number of trials, as Korn and Graubard do for
surveys. That number comes from a cluster-robust variance, widened by Student's t when few groups
carry it. A few mistakes cannot show how mistakes cluster, so the fewer there are, the nearer it
moves to the worst case, in which each group is a single trial.

The allowances for few mistakes and for unseen groups were sized by simulation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy  # which loads its parts on use

Interval = list[float] | None
_Z = 1.959964
_MOST_UNKNOWN = 0.1  # of the classes in a mean


class Share(NamedTuple):
    """A weighted mean over some examples. An AUC is two that agree: one for each side."""

    rows: np.ndarray  # [n]
    outcomes: np.ndarray  # [n], mostly from 0 to 1
    weights: np.ndarray  # [n], with a sum of 1
    value: float


class Estimate:
    """A score, as a mean over `classes`, with what each example does to it.

    A class that rests on fewer than two groups is unknown, and may score anything from 0 to 1.
    """

    def __init__(self, units: np.ndarray, classes: int, scale: int = 1) -> None:
        self.units, self.classes = units, classes  # [N], each example's group, numbered from 0
        self.scale = scale  # the score is this many times a share
        # The rest are sums over the known classes.
        self.known = 0
        self.value = self.bias = 0.0
        self.spread = 0.0  # the variance of one trial
        self.doubt = 0.0  # the variance that the mistakes seen are too few to rule out
        self.sides: list[tuple[float, float]] = []  # each share's spread, and groups in effect
        self.influence = np.zeros(len(units))  # how far each example moved the value
        self.reach = np.zeros(len(units))  # how far it would be expected to

    def add(self, shares: Sequence[Share]) -> None:
        members = [self.units[share.rows] for share in shares]
        if not shares or any(units.min() == units.max() for units in members):
            return
        by_unit = [np.bincount(u, share.weights) for u, share in zip(members, shares, strict=True)]
        counts = [1 / (weights @ weights) for weights in by_unit]
        value, groups = shares[0].value, min(counts)
        shrunk = (value * groups + 0.5) / (groups + 1)  # so that a perfect score has a spread too
        spread, mistakes = shrunk * (1 - shrunk), 0.0
        for share, units, weights in zip(shares, members, by_unit, strict=True):
            moved, rest = share.weights * (share.outcomes - value), 1 - weights[units]
            self.influence[share.rows] += moved / np.sqrt(rest)  # a large group hides its own error
            self.reach[share.rows] += share.weights * spread**0.5
            self.bias -= (moved / rest).sum()  # the jackknife's
            mistakes += _carriers(moved) / len(shares)
        self.known += 1
        self.value += value
        self.spread += spread
        self.doubt += spread / groups * _ignorance(mistakes)
        self.sides += [(spread, float(count)) for count in counts]

    @property
    def usable(self) -> bool:
        return self.classes - self.known <= _MOST_UNKNOWN * self.classes

    @property
    def freedom(self) -> float:
        """Satterthwaite's degrees of freedom, in which a class of few groups counts most."""
        spreads, groups = np.transpose(self.sides)
        variances, reach = spreads / groups, np.bincount(self.units, self.reach)
        pooled = variances.sum() ** 2 / (variances**2 / (groups - 1)).sum()
        return max(min(pooled, _carriers(reach**0.5) - 1), 1)


def units_of(groups: pd.Series) -> np.ndarray:
    """An example without a group is a group of its own."""
    units, alone = pd.factorize(groups)[0], (groups == "").to_numpy()
    return pd.factorize(np.where(alone, -1 - np.arange(len(units)), units))[0]


def mean(units: np.ndarray, parts: Sequence[tuple[np.ndarray, Estimate]]) -> Estimate:
    """Of scores that each rest on some rows of `units`."""
    whole = Estimate(units, max(len(parts), 1))
    for rows, part in parts:
        for name in ("known", "value", "bias", "spread", "doubt", "sides"):
            setattr(whole, name, getattr(whole, name) + getattr(part, name))
        whole.influence[rows] += part.influence
        whole.reach[rows] += part.reach
    return whole


def around(score: Estimate) -> Interval:
    if not score.usable:
        return None
    known, value = score.known, min(score.value / score.known, 1)
    reach = np.bincount(score.units, score.reach)
    # Variances as shares of one trial's, which makes each 1 / trials.
    seen, widened = (
        variance / known**2 / max(value * (1 - value), 1e-12)
        for variance in _variances(score.units, score.influence, score.reach, score.freedom)
    )
    doubt, worst = (v / known / score.spread for v in (score.doubt, reach @ reach))
    trials = float(1 / min(widened + doubt, max(worst, seen)))
    # Averaging many classes shrinks their noise, but not the bias of their ratios.
    centres = np.clip([value, value - score.bias / known * (known > 1)], 0, 1)
    low, high = _lowest(centres.min(), trials), 1 - _lowest(1 - centres.max(), trials)
    ends = low * known / score.classes, 1 - (1 - high) * known / score.classes
    return [score.scale * end for end in ends]


def between(first: Estimate, second: Estimate) -> Interval:
    """Of first minus second, on the same examples."""
    if not (first.usable and second.usable):
        return None
    low, high, margin, _ = _paired(first, second)
    ends = np.array([low - margin, high + margin]) / first.classes
    return (first.scale * ends.clip(-1, 1)).tolist()


def p_value(first: Estimate, second: Estimate) -> float | None:
    """Two-sided, by Student's t. It is below 0.05 just when `between` leaves out 0."""
    if not (first.usable and second.usable):
        return None
    low, high, margin, freedom = _paired(first, second)
    distance = max(low, -high, 0) / margin * scipy.special.stdtrit(freedom, 0.975)
    return float(2 * scipy.special.stdtr(freedom, -distance))


def _paired(first: Estimate, second: Estimate) -> tuple[float, float, float, float]:
    """The least and most that unknown classes let the difference be, its margin, and freedom."""
    influence, freedom = first.influence - second.influence, min(first.freedom, second.freedom)
    weights = np.mean([s.reach / (s.spread / s.known) ** 0.5 for s in (first, second)], axis=0)
    by_unit = np.bincount(first.units, weights)
    worst, changes = by_unit @ by_unit, _carriers(influence)
    # As if the models differed in whole groups, and in two more than were seen.
    doubt = worst * (influence @ influence) / (weights @ weights) * _ignorance(changes)
    doubt += 2 * (worst / first.known / (1 + changes)) ** 2
    margin = _Z * (_variances(first.units, influence, weights, freedom)[1] + doubt) ** 0.5
    low = first.value - second.value - (second.classes - second.known)
    high = first.value - second.value + (first.classes - first.known)
    return low, high, margin, freedom


def _variances(
    units: np.ndarray, influence: np.ndarray, weights: np.ndarray, freedom: float
) -> tuple[float, float]:
    """The cluster-robust variance, and the same allowing for how few groups it rests on."""
    moved, by_unit = np.bincount(units, influence), np.bincount(units, weights)
    seen, independent = moved @ moved, influence @ influence
    widened = max(independent, seen * (scipy.special.stdtrit(freedom, 0.975) / _Z) ** 2)
    # When groups differ, and a few of them show it, the worst groups have yet to be seen.
    worst = independent * (by_unit @ by_unit) / (weights @ weights)
    unseen = 6 * (max(seen - independent, 0) * worst) ** 0.5 / (1 + _carriers(moved)) ** 2
    return float(seen), widened + unseen


def _ignorance(mistakes: float) -> float:
    """The weight of the worst case: 1 without a mistake, a quarter with four, and soon nothing."""
    return (1 + mistakes / 4) ** -2


def _carriers(values: np.ndarray) -> float:
    """How many of the values, in effect, make up their sum of squares."""
    squares = values * values
    return squares.sum() ** 2 / (squares @ squares + 1e-60)


def _lowest(share: float, trials: float) -> float:
    """Wilson's limit, or where that is too sure (near 0), nearly Clopper and Pearson's."""
    hits = share * trials
    wilson = (hits + _Z**2 / 2 - _Z * (hits * (1 - share) + _Z**2 / 4) ** 0.5) / (trials + _Z**2)
    exact = scipy.special.betaincinv(hits + 0.2, trials - hits + 0.8, 0.025)
    return float(max(0, min(wilson, exact)))
