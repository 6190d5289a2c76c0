"""The order in which examples are seen.

Examples are laid out in as many lanes as a batch has places, and a batch takes one from each lane.
A device owns whole lanes, so no image ever moves between devices, and the batches are the same
on any number of them. Lanes are runs of neighbours, so data sorted by class gives mixed batches.
Where BatchNorm sees only a group of lanes, examples are shuffled first, so that each is mixed too.
"""

from dataclasses import dataclass, replace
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
class Seating:
    """Lanes on devices. Each device has as many places, of which some may stay empty.

    A device holds whole groups. Only if there are too few to go round is one spread over several.
    """

    lanes: int
    groups: int = 1
    devices: int = 1

    @property
    def span(self) -> int:
        """The devices that share a group."""
        return max(1, self.devices // self.groups)

    @property
    def groups_per_device(self) -> int:
        return -(-self.groups // self.devices)

    @property
    def places(self) -> int:
        """On each device."""
        return self.groups_per_device * -(-self.lanes // (self.groups * self.span))

    @property
    def padded(self) -> bool:
        return self.devices * self.places > self.lanes

    def lane_at(self) -> np.ndarray:
        """int32 [devices * places], with -1 for an empty place."""
        by_group = np.arange(self.lanes, dtype=np.int32).reshape(self.groups, -1)
        spare = -by_group.shape[1] % self.span
        seated = np.pad(by_group, ((0, 0), (0, spare)), constant_values=-1).ravel()
        return np.pad(seated, (0, self.devices * self.places - len(seated)), constant_values=-1)

    def seated(self, by_lane: np.ndarray) -> np.ndarray:
        """[lanes, ...] as [devices * places, ...]. An empty place repeats some lane."""
        lanes = self.lane_at()
        return by_lane[np.where(lanes < 0, np.arange(len(lanes)) % self.lanes, lanes)]


@dataclass(frozen=True)
class Lanes:
    count: int  # of examples
    lanes: int
    run: int = 1  # neighbours that stay together in the shuffle, to be read in one go
    groups: int = 1  # of lanes that share BatchNorm's statistics
    seed: int = 0  # of the deal, when there are several groups

    def in_groups(self, least: int, seed: int) -> "Lanes":
        """In as many equal groups as have `least` lanes or more. 0 leaves one group."""
        most = self.lanes // least if least else 1
        groups = max((n for n in range(1, most + 1) if self.lanes % n == 0), default=1)
        return replace(self, groups=groups, seed=seed)

    @property
    def steps(self) -> int:
        return -(-self.count // self.lanes)

    def layout(self) -> tuple[np.ndarray, np.ndarray]:
        """Positions [lanes, steps], and which are real. Padding repeats a real example."""
        bounds = np.arange(self.lanes + 1) * self.count // self.lanes
        positions = bounds[:-1, None] + np.arange(self.steps)
        return self._dealt()[np.minimum(positions, self.count - 1)], positions < bounds[1:, None]

    def _dealt(self) -> np.ndarray:
        examples = np.arange(self.count)
        if self.groups == 1:
            return examples
        turns = np.random.default_rng(self.seed).spawn(1)[0].permutation(self.count)
        return np.argsort(turns[examples // self.run], kind="stable")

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
        return results.swapaxes(0, 1)[: self.lanes][self.layout()[1]]
