"""The index of many files, kept beside their pixels for as long as nothing that made it changes."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pandas as pd
import xxhash

from engine import host, storage
from engine.data import files
from engine.errors import UserError

_WORTH_KEEPING = 10_000  # images; fewer are labelled in a tenth of a second


def remembered(
    data: Path, cache_dir: str, images: pd.DataFrame, rest: object, make: Callable[[], pd.DataFrame]
) -> pd.DataFrame:
    """`make()`, which may depend on the files of `images`, and on what the repr of `rest` shows."""
    folder = None
    if len(images) >= _WORTH_KEEPING:
        with contextlib.suppress(UserError):  # having no folder only costs time
            folder = host.cache_folder(cache_dir, "pixels")
    if not folder:
        return make()
    path = folder / f"{xxhash.xxh3_64_hexdigest(os.fsencode(data.absolute()))}.index"
    rules = host.code_digest(), pd.__version__
    key = xxhash.xxh3_128_hexdigest(ascii((rules, files.digest(images), rest)).encode())
    with contextlib.suppress(ValueError, KeyError, *files.READ_ERRORS), np.load(path) as stored:
        if stored["key"] == key:
            return _table(stored)
    index = make()
    with (
        contextlib.suppress(OSError),  # nor does a full disk
        filelock.FileLock(f"{path}.lock"),
        storage.replacing(path) as partial,
        partial.open("wb") as file,
    ):
        np.savez(file, key=key, **_arrays(index))
    return index


def _arrays(index: pd.DataFrame) -> dict[str, Any]:
    """Each column as codes. Their values go into JSON, since NumPy would pickle or pad texts."""
    codes, described = np.empty(index.shape[::-1], np.int32), []
    for own, (name, column) in zip(codes, index.items(), strict=True):
        own[:], values = column.factorize(use_na_sentinel=False)
        described.append((name, str(column.dtype), values.tolist()))
    return {"codes": codes, "described": np.frombuffer(json.dumps(described).encode(), np.uint8)}


def _table(stored: Any) -> pd.DataFrame:
    columns = zip(stored["codes"], json.loads(stored["described"].tobytes()), strict=True)
    return pd.DataFrame(
        {
            name: pd.Series(values, dtype=dtype).take(codes).reset_index(drop=True)
            for codes, (name, dtype, values) in columns
        }
    )
