"""Decoding a data set once, in parallel, into a cache that notices changed files."""

import contextlib
import math
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import filelock
import numpy as np
import pandas as pd
import xxhash

from engine import host
from engine.data import files, stores
from engine.data.files import Location
from engine.data.pixels import decode, surveys
from engine.data.pixels.surveys import Survey
from engine.errors import PatchjetError
from engine.progress import Advance, Progress

_VERSION = 5  # of how files are read and what is kept of them
Surveyor = Callable[[list[Location], Path | None], Iterator[Survey]]  # may write pixels to a file


class Slot(NamedTuple):
    """The place of one data set, decoded in one way. Its entry says what the files were like."""

    cache_dir: str
    data: str
    form: decode.PixelFormat
    manner: object = False  # whatever else decides the pixels

    @property
    def _name(self) -> str:
        return _hash((os.path.abspath(self.data), self.form, self.manner))

    def read_ahead(self) -> None:
        """Brings the cached pixels from disk into memory while the files are still listed."""

        def read(path: Path, room: int) -> None:
            block = bytearray(2**25)
            with contextlib.suppress(OSError), path.open("rb", buffering=0) as cached:
                while path.stat().st_size < room and cached.readinto(block):
                    pass

        for path in host.cache_folder(self.cache_dir, "pixels").glob(f"{self._name}-*/pixels"):
            threading.Thread(target=read, args=(path, host.free_memory() // 2), daemon=True).start()

    def has_room(self, needed: int) -> bool:
        """Whether so many bytes of pixels are there already, or would leave the disk some space."""
        folder = host.cache_folder(self.cache_dir, "pixels")
        own = sum(path.stat().st_size for path in folder.glob(f"{self._name}-*/pixels"))
        return needed <= own + 0.9 * shutil.disk_usage(folder).free

    def decoded(
        self, index: pd.DataFrame, surveyor: Surveyor, keep_pixels: bool, progress: Progress
    ) -> tuple[Survey, stores.Store]:
        folder, size = host.cache_folder(self.cache_dir, "pixels"), math.prod(self.form.shape)
        slot = self._name
        entry = folder / f"{slot}-{_hash((_VERSION, cv2.__version__, files.digest(index)))}"

        def store(within: Path) -> stores.Store:
            if keep_pixels:
                return stores.Cached(within / "pixels", self.form.shape)
            return stores.Encoded(index, self.form)

        with filelock.FileLock(folder / f"{slot}.lock"):
            survey = _load(entry, size * keep_pixels)
            if survey is None or _any_recovered(index[survey["problem"] != ""], surveyor, entry):
                for stale in folder.glob(f"{slot}-*"):
                    shutil.rmtree(stale, ignore_errors=True)
                with _building(entry) as partial:
                    pixels = partial / "pixels" if keep_pixels else None
                    chunks = surveyor(files.locations(index), _with_room(pixels, len(index) * size))
                    survey = _joined(chunks, len(index), progress)
                    survey = surveys.with_copy_sets(survey, store(partial))
                    codes, texts = pd.factorize(survey["problem"])
                    kept: Any = survey | {"problem": codes, "problems": texts.astype(str)}
                    np.savez(partial / "survey.npz", **kept)
            return survey, store(entry)


def _hash(content: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(content).encode())


def _load(entry: Path, input_bytes: int) -> Survey | None:
    """The entry's survey if it is whole and, unless `input_bytes` is 0, has its pixels."""
    try:
        with np.load(entry / "survey.npz") as stored:
            survey = dict(stored)
        survey["problem"] = survey.pop("problems").astype(object)[survey["problem"]]
        expected = input_bytes * int(survey["count"].sum())
        return None if expected and (entry / "pixels").stat().st_size != expected else survey
    except (ValueError, *files.READ_ERRORS):
        return None


def _any_recovered(failed: pd.DataFrame, surveyor: Surveyor, entry: Path) -> bool:
    """Whether a file that had a problem can be read now, as when its permissions have changed."""
    if failed.empty:
        return False
    with tempfile.NamedTemporaryFile(dir=entry) as scratch:
        parts = surveyor(files.locations(failed), Path(scratch.name))
        return any("" in part["problem"] for part in list(parts))


@contextlib.contextmanager
def _building(entry: Path) -> Iterator[Path]:
    # A name of its own, since the workers of a killed job may write for a moment longer.
    partial = entry.with_name(f"{entry.name}.{uuid.uuid4().hex}")
    partial.mkdir()
    try:
        yield partial
        for path in partial.iterdir():
            with path.open("rb") as written:
                os.fsync(written.fileno())
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _with_room(pixels: Path | None, needed: int) -> Path | None:
    if not pixels:
        return None
    pixels.touch()
    if needed > (free := shutil.disk_usage(pixels).free):
        raise PatchjetError(
            f"The decoded images need {needed / 1e9:.1f} GB, but the cache's disk has "
            f"{free / 1e9:.1f} GB free. Choose another --cache_dir."
        )
    return pixels


def _joined(chunks: Iterator[Survey], total: int, progress: Progress) -> Survey:
    parts, done = [], 0
    for part in chunks:
        parts.append(part)
        progress(Advance("decoding", done := done + len(part["count"]), total))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
