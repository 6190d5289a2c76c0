"""From the scores of an image's tiles to the image's own."""

import numpy as np

from engine.errors import UserError
from engine.evaluation.predictions import Decision

RULES = ("mean", "top", "max")  # the steadiest first, which wins a tie
_TOP_PERCENT = 5


def verdicts(tiles: np.ndarray, owners: np.ndarray, rule: str, decision: Decision) -> np.ndarray:
    """[images, classes] from `tiles` [T, classes] and the image of each, [T] in rising order.

    "auto" is the mean until validation has settled it.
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
