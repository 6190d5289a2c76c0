"""Batches on devices: resident there, or streamed to them. Both give the same batches."""

import abc
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.sharding import NamedSharding

from engine import parallel
from engine.data.feeds.lanes import Batch, Lanes, Seating
from engine.data.sources import shards
from engine.data.stores import Store, read
from engine.errors import PatchjetError

SHARD_RUN = 8  # also the steps that the stream moves to the devices at once
_LOADED_BYTES = 2**22  # read at once, and dealt to lanes while they are still in the CPU's cache


class Stretch(NamedTuple):
    """Steps `start` to `stop` of an epoch, on the devices. `order` begins at step `origin`."""

    block: Batch
    order: jax.Array  # int32 [places, steps]: the cell of the block that each takes
    origin: int
    start: int
    stop: int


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


def _aligned(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """On a CPU, JAX adopts a buffer without a copy if it is aligned to 64 bytes."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % 64)


@dataclass(eq=False)
class Feed(abc.ABC):
    store: Store
    examples: Batch  # for each one, its row of the store, its label and its weight
    lanes: Lanes
    sharding: NamedSharding

    def __post_init__(self) -> None:
        positions, real = self.lanes.layout()
        self.seating = seating = Seating(
            self.lanes.lanes, self.lanes.groups, self.sharding.mesh.size
        )
        rows, labels, weights = (column[seating.seated(positions)] for column in self.examples)
        real = seating.seated(real) & (seating.lane_at() >= 0)[:, None]
        self._table = Batch(rows, labels.astype(np.int32), (weights * real).astype(np.float32))

    @property
    def blank(self) -> Batch:
        """A batch's shapes and types, which are enough to compile with."""
        like = functools.partial(jax.ShapeDtypeStruct, sharding=self.sharding)
        rest = (like(column[:, 0].shape, column.dtype) for column in self._table[1:])
        return Batch(like((len(self._table.inputs), *self.store.shape), self.store.dtype), *rest)

    def on_host(self) -> Batch:
        """All examples as one block."""
        rows = self._table.inputs
        values = read(self.store, rows.ravel())
        return self._table._replace(inputs=values.reshape(*rows.shape, *self.store.shape))

    @abc.abstractmethod
    def wait(self) -> object:
        """Returns when batches can be taken at full speed."""

    @property
    @abc.abstractmethod
    def depth(self) -> int:
        """The steps that a block holds."""

    @abc.abstractmethod
    def stretches(self, seed: int | None, epoch: int, start: int) -> Iterator[Stretch]:
        """An epoch from step `start` on, shuffled if there is a seed."""

    def batches(self, seed: int | None = None, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        return self.one_by_one(self.stretches(seed, epoch, start))

    def one_by_one(self, stretches: Iterator[Stretch]) -> Iterator[Batch]:
        """The devices count the steps, so that nothing is sent in between."""
        everywhere = NamedSharding(self.sharding.mesh, jax.P())
        for block, order, origin, first, stop in stretches:
            step = place(np.array(first - origin, np.int32), everywhere)
            for _ in range(first, stop):
                batch, step = taker(self.sharding)(block, order, step)
                yield batch

    def _order(self, seed: int | None, epoch: int) -> np.ndarray:
        return self.seating.seated(self.lanes.order(seed, epoch))

    def _by_local_device(self, rows: np.ndarray) -> dict[Any, np.ndarray]:
        owned = self.sharding.addressable_devices_indices_map(rows.shape)
        return {device: rows[index] for device, index in owned.items()}


class ResidentFeed(Feed):
    def wait(self) -> Batch:
        return self._block

    @property
    def depth(self) -> int:
        return self.lanes.steps

    def stretches(self, seed: int | None, epoch: int, start: int) -> Iterator[Stretch]:
        order = place(self._order(seed, epoch), self.sharding)
        yield Stretch(self._block, order, 0, start, self.lanes.steps)

    @functools.cached_property
    def _block(self) -> Batch:
        rows, *rest = self._table
        owned = self._by_local_device(rows)
        loaded = zip(self._load(np.stack(list(owned.values()))), owned, strict=True)
        parts = [jax.device_put(part, device, may_alias=True) for part, device in loaded]
        shape = (*rows.shape, *self.store.shape)
        pixels = jax.make_array_from_single_device_arrays(shape, self.sharding, parts)
        return Batch(pixels, *(place(column, self.sharding) for column in rest))

    def _load(self, rows: np.ndarray) -> np.ndarray:
        """Of [devices, places, cells], read in the store's order however they were dealt."""
        dtype = np.dtype(self.store.dtype)
        size = math.prod(self.store.shape) * dtype.itemsize
        used = rows[0].size * size
        aligned = _aligned((len(rows), used + -used % 64), np.uint8)
        parts = aligned[:, :used].view(dtype).reshape(*rows.shape, *self.store.shape)

        def load(some: np.ndarray) -> None:
            where = np.unravel_index(some, rows.shape)
            parts[where] = read(self.store, rows[where])

        in_turn = np.argsort(rows, axis=None)
        pieces = min(rows.size, -(-rows.size * size // _LOADED_BYTES))
        list(parallel.in_threads(load, np.array_split(in_turn, pieces)))
        return parts


class StreamFeed(Feed):
    def wait(self) -> None:
        if self.store.decodes:
            shards.tensorflow()

    @property
    def depth(self) -> int:
        return SHARD_RUN

    def stretches(self, seed: int | None, epoch: int, start: int) -> Iterator[Stretch]:
        order = self._order(seed, epoch)
        left = np.arange(start - start % SHARD_RUN, self.lanes.steps)
        steps = np.pad(left, (0, -len(left) % SHARD_RUN), "edge").reshape(-1, SHARD_RUN)
        shuffled = Batch(*(column[np.arange(len(order))[:, None], order] for column in self._table))
        in_turn = place(Lanes(len(order) * SHARD_RUN, len(order)).order(None, 0), self.sharding)
        local = np.concatenate(list(self._by_local_device(shuffled.inputs).values()))
        load = self._decode if self.store.decodes else self._read
        blocks = (
            Batch(
                jax.make_array_from_process_local_data(self.sharding, pixels),
                *(place(column[:, block], self.sharding) for column in shuffled[1:]),
            )
            for block, pixels in zip(steps, load(local[:, steps].swapaxes(0, 1)), strict=True)
        )
        # In pairs, so that the transfer of the next block starts before this one is used.
        ahead = itertools.pairwise(itertools.chain(blocks, [None]))
        for first, (block, _) in zip(steps[:, 0].tolist(), ahead, strict=True):
            stop = min(first + SHARD_RUN, self.lanes.steps)
            yield Stretch(cast(Batch, block), in_turn, first, max(first, start), stop)

    def _read(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """For each block of `rows` [blocks, this process's lanes, SHARD_RUN], its inputs."""

        def load(own: np.ndarray) -> np.ndarray:
            block = _aligned((own.size, *self.store.shape), self.store.dtype)
            count = min(own.size, parallel.threads(), 1 + block.nbytes // _LOADED_BYTES)
            pieces = zip(*(np.array_split(x, count) for x in (own.ravel(), block)), strict=True)
            list(parallel.in_threads(lambda piece: self.store.read(*piece), pieces))
            return block.reshape(*own.shape, *self.store.shape)

        loading = (parallel.in_background(functools.partial(load, own)) for own in rows)
        return (block.result() for block in parallel.ahead(loading, 2))

    def _decode(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """As `_read`, through tf.data."""
        tf, shape, lanes = shards.tensorflow(), self.store.shape, rows.shape[1]
        together = math.gcd(lanes, 16)  # lanes in one call, to spread its overhead
        pieces = rows.reshape(-1, together * SHARD_RUN)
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
            .batch(lanes // together)
            .prefetch(2)
        )
        for block in pipeline.as_numpy_iterator():
            if faults:
                raise faults[0]
            yield block.reshape(lanes, SHARD_RUN, *shape)
