"""Batches on devices: resident there, or streamed through tf.data. Both give the same batches."""

import abc
import collections
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from engine import parallel
from engine.data.feeds.lanes import Batch, Lanes
from engine.data.inputs import Inputs, read
from engine.data.sources import shards
from engine.errors import PatchjetError

SHARD_RUN = 8  # also the steps that the stream moves to the devices at once


@functools.cache
def taker(sharding: NamedSharding) -> Any:
    """take(block, order, step): each lane's example for this step, found on its own device."""

    def take(block: Batch, order: jax.Array, step: jax.Array) -> Batch:
        lanes, cells = np.arange(len(order)), order[:, step]
        return jax.tree.map(lambda x: x.at[lanes, cells].get(mode="promise_in_bounds"), block)

    specs = (sharding.spec, sharding.spec, jax.P())
    return jax.jit(jax.shard_map(take, mesh=sharding.mesh, in_specs=specs, out_specs=sharding.spec))


def place(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """An array that every process has, of which each sends only its own devices' part."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


class Feed(abc.ABC):
    def __init__(
        self, inputs: Inputs, examples: Batch, lanes: Lanes, sharding: NamedSharding
    ) -> None:
        """`examples` holds, for each one, its row of `inputs`, its label and its weight."""
        self.lanes, self._inputs, self._sharding = lanes, inputs, sharding
        self._table = laid_out(examples, lanes)

    def _by_local_device(self, rows: np.ndarray) -> dict[Any, np.ndarray]:
        owned = self._sharding.addressable_devices_indices_map(rows.shape)
        return {device: rows[index] for device, index in owned.items()}

    @property
    def blank(self) -> Batch:
        """A batch's shapes and types, which are enough to compile with."""
        lanes, inputs = self.lanes.lanes, self._inputs
        return Batch(
            jax.ShapeDtypeStruct((lanes, *inputs.shape), inputs.dtype, sharding=self._sharding),
            jax.ShapeDtypeStruct((lanes,), np.int32, sharding=self._sharding),
            jax.ShapeDtypeStruct((lanes,), np.float32, sharding=self._sharding),
        )

    @abc.abstractmethod
    def wait(self) -> None:
        """Returns when batches can be taken at full speed."""

    @abc.abstractmethod
    def batches(self, seed: int | None = None, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        """An epoch from step `start` on, shuffled if there is a seed."""


def laid_out(examples: Batch, lanes: Lanes) -> Batch:
    positions, real = lanes.layout()
    rows, labels, weights = (column[positions] for column in examples)
    return Batch(rows, labels.astype(np.int32), (weights * real).astype(np.float32))


class ResidentFeed(Feed):
    def __init__(
        self, inputs: Inputs, examples: Batch, lanes: Lanes, sharding: NamedSharding
    ) -> None:
        super().__init__(inputs, examples, lanes, sharding)
        self._loading = parallel.in_background(self._load_block)  # while the step is compiled

    def wait(self) -> None:
        self._loading.result()

    def _load_block(self) -> Batch:
        (rows, labels, weights), sharding = self._table, self._sharding
        shape = (*rows.shape, *self._inputs.shape)
        parts = [
            jax.device_put(self._load(own), device, may_alias=True)
            for device, own in self._by_local_device(rows).items()
        ]
        pixels = jax.make_array_from_single_device_arrays(shape, sharding, parts)
        return Batch(pixels, place(labels, sharding), place(weights, sharding))

    def _load(self, rows: np.ndarray) -> np.ndarray:
        # On a CPU, JAX adopts a buffer without a copy if it is aligned to 64 bytes.
        size = rows.size * math.prod(self._inputs.shape) * np.dtype(self._inputs.dtype).itemsize
        memory = np.empty(size + 64, np.uint8)
        aligned = memory[-memory.ctypes.data % 64 :][:size]
        part: np.ndarray = aligned.view(self._inputs.dtype).reshape(
            *rows.shape, *self._inputs.shape
        )
        list(parallel.in_threads(lambda i: self._inputs.read(rows[i], part[i]), range(len(rows))))
        return part

    def batches(self, seed: int | None = None, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        order, take = place(self.lanes.order(seed, epoch), self._sharding), taker(self._sharding)
        for step in range(start, self.lanes.steps):
            yield take(self._loading.result(), order, np.int32(step))


class StreamFeed(Feed):
    def wait(self) -> None:
        shards.tensorflow()

    def batches(self, seed: int | None = None, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        order, take = self.lanes.order(seed, epoch), taker(self._sharding)
        left = np.arange(start - start % SHARD_RUN, self.lanes.steps)
        steps = np.pad(left, (0, -len(left) % SHARD_RUN), "edge").reshape(-1, SHARD_RUN)
        shuffled = Batch(*(np.take_along_axis(column, order, axis=1) for column in self._table))
        in_turn = place(Lanes(len(order) * SHARD_RUN, len(order)).order(None, 0), self._sharding)
        blocks = self._ahead(
            Batch(
                jax.make_array_from_process_local_data(self._sharding, pixels),
                place(shuffled.labels[:, block], self._sharding),
                place(shuffled.weights[:, block], self._sharding),
            )
            for block, pixels in zip(steps, self._decode(shuffled.inputs, steps), strict=True)
        )
        for first, block in zip(steps[:, 0], blocks, strict=True):
            for step in range(max(first, start), min(first + SHARD_RUN, self.lanes.steps)):
                yield take(block, in_turn, np.int32(step - first))

    @staticmethod
    def _ahead(blocks: Iterator[Batch]) -> Iterator[Batch]:
        """Starts the transfer of the next block before this one is used."""
        waiting: collections.deque[Batch] = collections.deque()
        for block in blocks:
            waiting.append(block)
            if len(waiting) > 1:
                yield waiting.popleft()
        yield from waiting

    def _decode(self, rows: np.ndarray, steps: np.ndarray) -> Iterator[np.ndarray]:
        """[this process's lanes, SHARD_RUN, ...] for each block of steps, from tf.data."""
        tf, shape = shards.tensorflow(), self._inputs.shape
        local = np.concatenate(list(self._by_local_device(rows).values()))
        together = math.gcd(len(local), 16)  # lanes in one call, to spread its overhead
        pieces = local[:, steps].swapaxes(0, 1).reshape(-1, together * SHARD_RUN)
        faults: list[PatchjetError] = []

        def load(piece: np.ndarray) -> np.ndarray:
            try:
                return read(self._inputs, piece)
            except PatchjetError as fault:  # TensorFlow would bury the message in its own
                faults.append(fault)
                return np.zeros((len(piece), *shape), self._inputs.dtype)

        @tf.autograph.experimental.do_not_convert  # which takes time, and leaves files in /tmp
        def loaded(piece: Any) -> Any:
            return tf.numpy_function(load, [piece], tf.as_dtype(self._inputs.dtype))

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
