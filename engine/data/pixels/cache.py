"""Decoding a data set once, in parallel, into a cache that notices changed files."""

import contextlib
import functools
import math
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import filelock
import numpy as np
import pandas as pd
import xxhash

from engine import host, parallel
from engine.data import files, inputs
from engine.data.files import Location
from engine.data.pixels import decode, slides, surveys
from engine.data.pixels.surveys import Survey
from engine.errors import PatchjetError
from engine.progress import Advance, Progress, quiet

_VERSION = 3  # of how files are read and what is kept of them
_PROCESSES_FROM = 30_000  # images; below this, threads finish before processes have started


@dataclass(frozen=True)
class Decoding:
    data: str
    cache_dir: str
    tiles: bool
    pixels: decode.PixelFormat
    tiling: slides.Tiling


def decoded(
    index: pd.DataFrame, how: Decoding, keep_pixels: bool, progress: Progress
) -> tuple[Survey, inputs.Inputs]:
    form = how.pixels
    keep_pixels |= how.tiles
    folder, slot = host.cache_folder(how.cache_dir, "pixels"), _slot(how)
    states = [index[field].tolist() for field in Location._fields[2:]]
    entry = folder / f"{slot}-{_hash((_VERSION, cv2.__version__, states))}"
    with filelock.FileLock(folder / f"{slot}.lock"):
        survey = _load(entry, math.prod(form.shape) if keep_pixels else 0)
        if survey is None or _any_recovered(index.iloc[survey.problem_rows], how, entry):
            for stale in folder.glob(f"{slot}-*"):
                shutil.rmtree(stale, ignore_errors=True)
            with _building(entry) as partial:
                pixels = partial / "pixels" if keep_pixels else None
                survey = _decode_all(files.locations(index), how, pixels, progress)
                survey = surveys.with_copy_sets(survey, _inputs(index, form, pixels))
                np.savez(partial / "survey.npz", **survey._asdict())
        return survey, _inputs(index, form, entry / "pixels" if keep_pixels else None)


def _inputs(index: pd.DataFrame, form: decode.PixelFormat, pixels: Path | None) -> inputs.Inputs:
    return inputs.Cached(pixels, form.shape) if pixels else inputs.Encoded(index, form)


def read_ahead(how: Decoding, room: int) -> None:
    """Brings this data's cached pixels from disk into memory while its files are still listed."""

    def read(path: Path) -> None:
        block = bytearray(2**25)
        with contextlib.suppress(OSError), path.open("rb", buffering=0) as cached:
            while path.stat().st_size < room and cached.readinto(block):
                pass

    for path in host.cache_folder(how.cache_dir, "pixels").glob(f"{_slot(how)}-*/pixels"):
        threading.Thread(target=read, args=(path,), daemon=True).start()


def _slot(how: Decoding) -> str:
    """Begins the name of this data's entry. The rest of the name says what its files were like."""
    tiling = how.tiles and replace(how.tiling, cache_dir="")
    return _hash((os.path.abspath(how.data), how.pixels, tiling))


def _hash(content: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(content).encode())


def _load(entry: Path, input_bytes: int) -> Survey | None:
    """The entry's survey if it is whole and, unless `input_bytes` is 0, has its pixels."""
    try:
        with np.load(entry / "survey.npz") as stored:
            survey = Survey(**stored)
        expected = input_bytes * int(survey.counts.sum())
        return None if expected and (entry / "pixels").stat().st_size != expected else survey
    except (ValueError, *files.READ_ERRORS):
        return None


def _any_recovered(failed: pd.DataFrame, how: Decoding, entry: Path) -> bool:
    """Whether a file that had a problem can be read now, as when its permissions have changed."""
    if failed.empty:
        return False
    with tempfile.NamedTemporaryFile(dir=entry) as scratch:
        pixels = Path(scratch.name) if how.tiles else None
        return len(_decode_all(files.locations(failed), how, pixels, quiet).problems) < len(failed)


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


def _decode_all(
    found: list[Location], how: Decoding, pixels: Path | None, progress: Progress
) -> Survey:
    form = how.pixels
    if pixels:
        pixels.touch()
        needed, free = len(found) * math.prod(form.shape), shutil.disk_usage(pixels).free
        if needed > free:
            raise PatchjetError(
                f"The decoded images need {needed / 1e9:.1f} GB, but the cache's disk has "
                f"{free / 1e9:.1f} GB free. Choose another --cache_dir, or use --feed=stream."
            )
    if how.tiles and pixels:
        chunks = surveys.of_slides(found, how.tiling, pixels)
    else:
        jobs = list(
            zip(range(0, len(found), form.chunk), parallel.chunks(found, form.chunk), strict=True)
        )
        spread = parallel.in_processes if len(found) >= _PROCESSES_FROM else parallel.in_threads
        chunks = spread(functools.partial(surveys.of_images, form, pixels), jobs)
    parts, done = [], 0
    for part in chunks:
        parts.append(part._replace(problem_rows=part.problem_rows + done))
        done += len(part.digests)
        progress(Advance("decoding", done, len(found)))
    return Survey(*map(np.concatenate, zip(*parts, strict=True)))
