"""Choices that are made on validation scores [N], where `actual` [N] marks the positive class."""

from typing import Any

import numpy as np

_ROUNDING = 1e-5  # by which machines and batch sizes move a logit


def reached(scores: np.ndarray, limits: Any) -> np.ndarray:
    """A threshold for a recall is one example's own score, which must reach it on any machine."""
    limits = np.asarray(limits, float)
    return scores >= limits - _ROUNDING * limits * (1 - limits)


def for_recall(scores: np.ndarray, actual: np.ndarray, recall: float) -> float:
    """The highest threshold that this share of the positive examples reach."""
    return float(np.sort(scores[actual])[::-1][int(np.ceil(recall * actual.sum() - 1e-9)) - 1])


def balanced(scores: np.ndarray, actual: np.ndarray) -> float | None:
    """The middle of the gap with the best balanced accuracy, or None if none beats chance.

    With few images many gaps tie, and the widest leaves the most room for new ones.
    """
    levels = np.unique(scores)
    cuts = (levels[:-1] + levels[1:]) / 2
    missed, cleared = (np.sort(scores[side]).searchsorted(cuts) for side in (actual, ~actual))
    above_chance = cleared * actual.sum() - missed * (~actual).sum()
    if not (above_chance > 0).any():
        return None
    return float(cuts[np.lexsort((np.diff(levels), above_chance))[-1]])


def best_ranking(by_name: dict[str, np.ndarray], actual: np.ndarray) -> str:
    """The scores of highest AUC, counted in whole numbers so that the first wins an exact tie."""

    def pairs_in_order(name: str) -> int:
        negatives, positives = np.sort(by_name[name][~actual]), by_name[name][actual]
        return sum(int(negatives.searchsorted(positives, end).sum()) for end in ("left", "right"))

    return max(by_name, key=pairs_in_order)
