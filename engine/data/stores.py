"""Where a model's inputs are kept: memory, the cache, or files that are decoded on demand."""

import itertools
import math
import os
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd

from engine import host
from engine.data import files
from engine.data.pixels import decode
from engine.errors import PatchjetError, UserError

_MOST_BUFFERS = 1024  # IOV_MAX
_UNWANTED = memoryview(bytearray(2**18))  # takes the bytes between two rows, and is never read


class Store(Protocol):
    shape: tuple[int, ...]  # of one input
    dtype: type
    decodes: bool  # whether reading is heavy work, which a tf.data pipeline then does

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Fill out[i] with input rows[i]. Threads may call this at once."""


def read(store: Store, rows: np.ndarray) -> np.ndarray:
    out: np.ndarray = np.empty((len(rows), *store.shape), store.dtype)
    store.read(rows, out)
    return out


class InMemory:
    decodes = False

    def __init__(self, values: np.ndarray) -> None:
        self.values, self.shape, self.dtype = values, values.shape[1:], values.dtype.type

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        out[:] = self.values[rows]


class Cached:
    """Read rather than mapped: mapped pages would count against the process a second time."""

    dtype: type = np.uint8
    decodes = False

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._file = path.open("rb", buffering=0)  # stays valid if the cache is cleared

    def __del__(self) -> None:
        self._file.close()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Nearby rows come in one call, since each call waits its turn for Python's lock."""
        size = math.prod(self.shape)
        gaps = (np.diff(rows, prepend=-1).astype(np.int64) - 1) * size
        at_once = max(1, min(_MOST_BUFFERS // 2, 2**28 // size))
        begins = (gaps < 0) | (gaps > len(_UNWANTED)) | (np.arange(len(rows)) % at_once == 0)
        gaps[begins], starts = 0, np.flatnonzero(begins).tolist()
        file, places = self._file.fileno(), (rows.astype(np.int64) * size).tolist()
        runs = list(itertools.pairwise([*starts, len(rows)]))
        for start, stop in runs[1:]:  # asked for together, scattered rows keep the disk busy
            host.advise(file, "WILLNEED", places[start], places[stop - 1] - places[start] + size)
        for start, stop in runs:
            first, last, buffers = places[start], places[stop - 1], [out[start].data]
            for gap, row in zip(
                gaps[start + 1 : stop].tolist(), out[start + 1 : stop], strict=True
            ):
                buffers += _UNWANTED[:gap], row.data
            if first + os.preadv(file, buffers, first) < last + size:
                raise PatchjetError(f"{self._file.name} was cut short. Run the command again.")


class Encoded:
    dtype: type = np.uint8
    decodes = True

    def __init__(self, index: pd.DataFrame, form: decode.PixelFormat) -> None:
        self.shape: tuple[int, ...] = form.shape
        self._locations, self._form = files.locations(index), form

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        found = [self._locations[row] for row in rows.tolist()]
        files.read_ahead(found)
        for position, location in enumerate(found):
            try:
                out[position] = decode.picture(location, self._form, provisional=True)
            except decode.Unreadable as problem:
                raise UserError(f"{location.id} changed during the run: {problem}.") from None
