"""Where a model's inputs come from: memory, the cache, or files that are decoded on demand."""

import math
import os
from pathlib import Path
from typing import Protocol

import numpy as np
import pandas as pd

from engine.data import decode, files
from engine.errors import PatchjetError, UserError


class Inputs(Protocol):
    shape: tuple[int, ...]  # of one input
    dtype: type

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        """Fill out[i] with input rows[i]. Threads may call this at once."""


def read(inputs: Inputs, rows: np.ndarray) -> np.ndarray:
    out: np.ndarray = np.empty((len(rows), *inputs.shape), inputs.dtype)
    inputs.read(rows, out)
    return out


class InMemory:
    def __init__(self, values: np.ndarray) -> None:
        self.values, self.shape, self.dtype = values, values.shape[1:], values.dtype.type

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        out[:] = self.values[rows]


class Cached:
    """Read rather than mapped: mapped pages would count against the process a second time."""

    dtype: type = np.uint8

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self._file = path.open("rb", buffering=0)  # stays valid if the cache is cleared

    def __del__(self) -> None:
        self._file.close()

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        row_bytes = math.prod(self.shape)
        breaks = (np.diff(rows) != 1) | (np.arange(1, len(rows)) % max(1, 2**28 // row_bytes) == 0)
        starts = [0, *(np.flatnonzero(breaks) + 1).tolist()]
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
            run = out[start:stop]
            if (
                os.preadv(self._file.fileno(), [run.data], int(rows[start]) * row_bytes)
                < run.nbytes
            ):
                raise PatchjetError(f"{self._file.name} was cut short. Run the command again.")


class Encoded:
    dtype: type = np.uint8

    def __init__(self, index: pd.DataFrame, form: decode.PixelFormat) -> None:
        self.shape: tuple[int, ...] = form.shape
        self._locations, self._form = files.locations(index), form

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        for position, row in enumerate(rows.tolist()):
            location = self._locations[row]
            try:
                image = decode.read_image(location, self._form.bit_depth)
                out[position] = decode.fit(image, self._form)
            except decode.Unreadable as problem:
                raise UserError(f"{location.id} changed during the run: {problem}.") from None
