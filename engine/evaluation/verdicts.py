"""From the scores of an image's tiles to the image's own."""

import numpy as np

from engine.errors import UserError
from engine.evaluation.predictions import Decision

RULES = ("mean", "top", "max")  # the steadiest first, which wins a tie
_TOP_PERCENT = 5


def verdicts(tiles: np.ndarray, owners: np.ndarray, rule: str, decision: Decision) -> np.ndarray:
    """[images, classes] from `tiles` [T, classes] and the image of each, [T] in rising order.

    "auto" is the mean until `choose` has settled it.
    """
    counts = np.bincount(owners)
    starts = np.cumsum(counts) - counts
    if rule in ("auto", "mean") or len(counts) == len(tiles):
        return np.add.reduceat(tiles, starts) / counts[:, None]
    if not decision.positive:
        raise UserError(
            f"--verdict={rule} takes the most suspicious tiles, but no class is the suspicious "
            "one. Name it with --positive_class, or use --verdict=mean."
        )
    suspicion = tiles[:, decision.classes.index(decision.positive)]
    taken = -(-counts * _TOP_PERCENT // 100) if rule == "top" else np.ones_like(counts)
    rank = np.arange(len(tiles)) - starts[owners]
    kept = np.lexsort((-suspicion, owners))[rank < taken[owners]]
    return verdicts(tiles[kept], owners[kept], "mean", decision)


def choose(
    tiles: np.ndarray, owners: np.ndarray, labels: np.ndarray, rule: str, decision: Decision
) -> tuple[str, float | None]:
    """The rule and threshold that suit validation images, whose classes are `labels` [images]."""
    rules = RULES if rule == "auto" else (rule,)
    if not decision.positive:
        return rules[0], None
    positive = decision.classes.index(decision.positive)
    actual = labels == positive
    if actual.all() or not actual.any():
        return rules[0], None
    scores = {name: verdicts(tiles, owners, name, decision)[:, positive] for name in rules}
    best = max(rules, key=lambda name: _pairs_in_order(scores[name], actual))
    return best, _threshold(scores[best], actual)


def _pairs_in_order(scores: np.ndarray, actual: np.ndarray) -> int:
    """The AUC's numerator, doubled to a whole number so that equal AUCs tie exactly."""
    negatives, positives = np.sort(scores[~actual]), scores[actual]
    return int(
        (negatives.searchsorted(positives) + negatives.searchsorted(positives, "right")).sum()
    )


def _threshold(scores: np.ndarray, actual: np.ndarray) -> float | None:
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
