"""Bags of any size as inputs of one shape, so that one compiled step serves them all."""

from collections.abc import Sequence

import numpy as np

from engine.data.pixels.problems import Unreadable
from engine.data.sources.feature_files import FeatureFile
from engine.errors import UserError

_WHOLE_UP_TO, _MOST_VALUES = 1024, 2**24


class BagParts:
    """A row is [tiles, features + 1], whose last column is 1 for a tile and 0 for padding.

    Most bags are one row. A larger one is dealt out to several, like cards, so that each covers
    the whole slide.
    """

    dtype: type = np.float32
    decodes = False

    def __init__(
        self, bags: Sequence[FeatureFile], sizes: np.ndarray, width: int, most: int
    ) -> None:
        usual = max(np.quantile(sizes, 0.75), min(sizes.max(), _WHOLE_UP_TO))
        tiles = int(min(usual, most or _MOST_VALUES // width))
        self.shape: tuple[int, ...] = (tiles, width + 1)
        self.counts = -(-sizes // tiles)  # of rows, by bag
        self._bags, self._ends = bags, np.cumsum(self.counts)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        for row, number, place in zip(
            rows, self._ends.searchsorted(rows, "right"), out, strict=True
        ):
            bag, parts = self._bags[number], self.counts[number]
            try:
                tiles = bag.read(slice(row - self._ends[number] + parts, None, parts))
            except Unreadable as problem:
                raise UserError(f"{bag.version.id} changed during the run: {problem}.") from None
            place[: len(tiles), :-1], place[: len(tiles), -1], place[len(tiles) :] = tiles, 1, 0


def one_by_one(tiles: np.ndarray) -> np.ndarray:
    """[N, features] as N rows of one tile."""
    return np.pad(tiles, ((0, 0), (0, 1)), constant_values=1)[:, None]


def pooled(scores: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each bag's logits, and each part's share of its bag's attention.

    `scores` is [parts, 1 + classes]: the logarithm of a part's attention, and its own logits. The
    output layer is linear, so this is exactly what the whole bag would give.
    """
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    attention = scores[:, 0].astype(np.float64)
    weights = np.exp(attention - np.maximum.reduceat(attention, starts)[owners])
    weights /= np.add.reduceat(weights, starts)[owners]
    return np.add.reduceat(weights[:, None] * scores[:, 1:], starts), weights
