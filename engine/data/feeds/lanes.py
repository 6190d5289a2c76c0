"""The order in which examples are seen.

Examples are laid out in as many lanes as a batch has places, and a batch takes one from each lane.
A device owns whole lanes, so no image ever moves between devices, and the batches are the same
on any number of them. Lanes are runs of neighbours, so data sorted by class gives mixed batches.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Batch(NamedTuple):
    """[lanes, ...] in a step, and [lanes, cells, ...] in the block that steps are taken from."""

    inputs: Any
    labels: Any  # int32
    weights: Any  # float32, 0 for padding

    def at(self, cells: Any) -> "Batch":
        """From a block on the device, the example in each lane's cell."""
        lanes = np.arange(len(cells))
        return Batch(*(x.at[lanes, cells].get(mode="promise_in_bounds") for x in self))


@dataclass(frozen=True)
class Lanes:
    count: int  # of examples
    lanes: int
    run: int = 1  # neighbours that stay together in the shuffle, to be read in one go

    @property
    def steps(self) -> int:
        return -(-self.count // self.lanes)

    def layout(self) -> tuple[np.ndarray, np.ndarray]:
        """Positions [lanes, steps], and which are real. Padding repeats a real example."""
        bounds = np.arange(self.lanes + 1) * self.count // self.lanes
        positions = bounds[:-1, None] + np.arange(self.steps)
        return np.minimum(positions, self.count - 1), positions < bounds[1:, None]

    def order(self, seed: int | None, epoch: int) -> np.ndarray:
        """int32 [lanes, steps]: the cell of each lane at each step. No seed, no shuffle."""
        cells = np.broadcast_to(np.arange(self.steps, dtype=np.int32), (self.lanes, self.steps))
        if seed is None:
            return cells
        rng = np.random.default_rng([seed, epoch])
        runs = (cells + rng.integers(self.run, size=(self.lanes, 1))) // self.run
        places = np.take_along_axis(rng.random((self.lanes, self.steps + 1)), runs, axis=1)
        return np.argsort(places, axis=1, kind="stable").astype(np.int32)

    def collect(self, results: np.ndarray) -> np.ndarray:
        """Unshuffled results [steps, lanes, ...] as [count, ...], each example once."""
        return results.swapaxes(0, 1)[self.layout()[1]]
