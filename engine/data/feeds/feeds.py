"""Batches on devices: resident there, or streamed through tf.data. Both give the same batches."""

import abc
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import NamedSharding

from engine import parallel
from engine.data.feeds.lanes import Batch, Lanes
from engine.data.sources import shards
from engine.data.stores import Store, read
from engine.errors import PatchjetError

SHARD_RUN = 8  # also the steps that the stream moves to the devices at once


@functools.cache
def taker(sharding: NamedSharding) -> Any:
    """take(block, order, step): this step's batch, found on its own devices, and the next step."""

    def take(block: Batch, order: jax.Array, step: jax.Array) -> tuple[Batch, jax.Array]:
        return block.at(order[:, step]), step + 1

    given, taken = (sharding.spec, sharding.spec, jax.P()), (sharding.spec, jax.P())
    return jax.jit(jax.shard_map(take, mesh=sharding.mesh, in_specs=given, out_specs=taken))


def place(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """An array that every process has, of which each sends only its own devices' part."""
    with jax.transfer_guard("allow"):  # JAX counts only `device_put` as asked for
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


@dataclass(eq=False)
class Feed(abc.ABC):
    store: Store
    examples: Batch  # for each one, its row of the store, its label and its weight
    lanes: Lanes
    sharding: NamedSharding

    def __post_init__(self) -> None:
        positions, real = self.lanes.layout()
        rows, labels, weights = (column[positions] for column in self.examples)
        self._table = Batch(rows, labels.astype(np.int32), (weights * real).astype(np.float32))

    @property
    def blank(self) -> Batch:
        """A batch's shapes and types, which are enough to compile with."""
        like = functools.partial(jax.ShapeDtypeStruct, sharding=self.sharding)
        rest = (like(column[:, 0].shape, column.dtype) for column in self._table[1:])
        return Batch(like((self.lanes.lanes, *self.store.shape), self.store.dtype), *rest)

    def on_host(self) -> Batch:
        """All examples as one block."""
        rows = self._table.inputs
        values = read(self.store, rows.ravel())
        return self._table._replace(inputs=values.reshape(*rows.shape, *self.store.shape))

    @abc.abstractmethod
    def wait(self) -> object:
        """Returns when batches can be taken at full speed."""

    @abc.abstractmethod
    def batches(self, seed: int | None = None, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        """An epoch from step `start` on, shuffled if there is a seed."""

    def _by_local_device(self, rows: np.ndarray) -> dict[Any, np.ndarray]:
        owned = self.sharding.addressable_devices_indices_map(rows.shape)
        return {device: rows[index] for device, index in owned.items()}

    def _taken(self, block: Batch, order: jax.Array, start: int, stop: int) -> Iterator[Batch]:
        """The devices count the steps, so that nothing is sent to them in between."""
        step = place(np.array(start, np.int32), NamedSharding(self.sharding.mesh, jax.P()))
        for _ in range(start, stop):
            batch, step = taker(self.sharding)(block, order, step)
            yield batch


class ResidentFeed(Feed):
    def wait(self) -> Batch:
        return self._block

    def batches(self, seed: int | None = None, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        order = place(self.lanes.order(seed, epoch), self.sharding)
        return self._taken(self._block, order, start, self.lanes.steps)

    @functools.cached_property
    def _block(self) -> Batch:
        rows, *rest = self._table
        parts = [
            jax.device_put(self._load(own), device, may_alias=True)
            for device, own in self._by_local_device(rows).items()
        ]
        shape = (*rows.shape, *self.store.shape)
        pixels = jax.make_array_from_single_device_arrays(shape, self.sharding, parts)
        return Batch(pixels, *(place(column, self.sharding) for column in rest))

    def _load(self, rows: np.ndarray) -> np.ndarray:
        # On a CPU, JAX adopts a buffer without a copy if it is aligned to 64 bytes.
        shape, dtype = (*rows.shape, *self.store.shape), np.dtype(self.store.dtype)
        memory = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
        part: np.ndarray = np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % 64)
        list(parallel.in_threads(lambda i: self.store.read(rows[i], part[i]), range(len(rows))))
        return part


class StreamFeed(Feed):
    def wait(self) -> None:
        shards.tensorflow()

    def batches(self, seed: int | None = None, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        order = self.lanes.order(seed, epoch)
        left = np.arange(start - start % SHARD_RUN, self.lanes.steps)
        steps = np.pad(left, (0, -len(left) % SHARD_RUN), "edge").reshape(-1, SHARD_RUN)
        shuffled = Batch(*(column[np.arange(len(order))[:, None], order] for column in self._table))
        in_turn = place(Lanes(len(order) * SHARD_RUN, len(order)).order(None, 0), self.sharding)
        blocks = (
            Batch(
                jax.make_array_from_process_local_data(self.sharding, pixels),
                *(place(column[:, block], self.sharding) for column in shuffled[1:]),
            )
            for block, pixels in zip(steps, self._decode(shuffled.inputs, steps), strict=True)
        )
        # In pairs, so that the transfer of the next block starts before this one is used.
        ahead = itertools.pairwise(itertools.chain(blocks, [None]))
        for first, (block, _) in zip(steps[:, 0], ahead, strict=True):
            stop = min(SHARD_RUN, self.lanes.steps - first)
            yield from self._taken(cast(Batch, block), in_turn, max(0, start - first), stop)

    def _decode(self, rows: np.ndarray, steps: np.ndarray) -> Iterator[np.ndarray]:
        """[this process's lanes, SHARD_RUN, ...] for each block of steps, from tf.data."""
        tf, shape = shards.tensorflow(), self.store.shape
        local = np.concatenate(list(self._by_local_device(rows).values()))
        together = math.gcd(len(local), 16)  # lanes in one call, to spread its overhead
        pieces = local[:, steps].swapaxes(0, 1).reshape(-1, together * SHARD_RUN)
        faults: list[PatchjetError] = []

        def load(piece: np.ndarray) -> np.ndarray:
            try:
                return read(self.store, piece)
            except PatchjetError as fault:  # TensorFlow would bury the message in its own
                faults.append(fault)
                return np.zeros((len(piece), *shape), self.store.dtype)

        @tf.autograph.experimental.do_not_convert  # which takes time, and leaves files in /tmp
        def loaded(piece: Any) -> Any:
            return tf.numpy_function(load, [piece], tf.as_dtype(self.store.dtype))

        pipeline = (
            tf.data.Dataset.from_tensor_slices(pieces)
            .map(loaded, parallel.threads())
            .batch(len(local) // together)
            .prefetch(2)
        )
        for block in pipeline.as_numpy_iterator():
            if faults:
                raise faults[0]
            yield block.reshape(len(local), SHARD_RUN, *shape)
