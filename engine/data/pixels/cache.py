"""Decoding a data set once, in parallel, into a cache that notices changed files."""

import contextlib
import functools
import math
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import filelock
import numpy as np
import pandas as pd
import xxhash

from engine import host, parallel
from engine.data import files, inputs
from engine.data.files import Location
from engine.data.pixels import copies, decode, slides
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


class Survey(NamedTuple):
    """What decoding found out about each file."""

    digests: np.ndarray  # uint64 [N]
    fingerprints: np.ndarray  # uint64 [N]
    brightest: np.ndarray  # float32 [N]
    lossy: np.ndarray  # bool [N]
    sizes: np.ndarray  # int32 [N, 2]
    thumbnails: np.ndarray  # uint8 [N, 8, 8]
    counts: np.ndarray  # int32 [N], the inputs that a file gave: one, or its tiles
    copy_sets: np.ndarray  # int [N], equal for copies of one image
    problems: np.ndarray  # str [P]
    problem_rows: np.ndarray  # int [P]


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
                survey = _with_copy_sets(survey, _inputs(index, form, pixels))
                np.savez(partial / "survey.npz", **survey._asdict())
        return survey, _inputs(index, form, entry / "pixels" if keep_pixels else None)


def _inputs(index: pd.DataFrame, form: decode.PixelFormat, pixels: Path | None) -> inputs.Inputs:
    return inputs.Cached(pixels, form.shape) if pixels else inputs.Encoded(index, form)


def _with_copy_sets(survey: Survey, source: inputs.Inputs) -> Survey:
    rows = np.delete(np.arange(len(survey.digests)), survey.problem_rows)
    pairs = [rows[copies.equal(keys[rows])] for keys in (survey.digests, survey.fingerprints)]
    rows = rows[~np.isin(rows, np.concatenate(pairs)[:, 0])]  # one of each
    again = copies.saved_again(
        survey.thumbnails[rows], survey.lossy[rows], lambda n: inputs.read(source, rows[[n]])[0]
    )
    return survey._replace(copy_sets=copies.sets(len(survey.digests), [*pairs, rows[again]]))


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
        surveys = _cut_tiles(found, how, pixels)
    else:
        jobs = list(
            zip(range(0, len(found), form.chunk), parallel.chunks(found, form.chunk), strict=True)
        )
        spread = parallel.in_processes if len(found) >= _PROCESSES_FROM else parallel.in_threads
        surveys = spread(functools.partial(_decode_chunk, form, pixels), jobs)
    parts, done = [], 0
    for part in surveys:
        parts.append(part._replace(problem_rows=part.problem_rows + done))
        done += len(part.digests)
        progress(Advance("decoding", done, len(found)))
    return Survey(*map(np.concatenate, zip(*parts, strict=True)))


def _decode_chunk(
    form: decode.PixelFormat, pixels: Path | None, job: tuple[int, Sequence[Location]]
) -> Survey:
    start, found = job
    batch = decode.decode(found, form, provisional=True)
    if pixels:
        with pixels.open("r+b") as cached:
            offset = cached.seek(start * math.prod(form.shape))
            cached.write(batch.pixels.data)
            # Starts writing to the disk now, so that the closing fsync finds little to do.
            host.advise(cached.fileno(), "DONTNEED", offset, batch.pixels.nbytes)
    return Survey(
        *(batch.digests, batch.fingerprints, batch.brightest, batch.lossy, batch.sizes),
        thumbnails=copies.thumbnails(batch.pixels),
        counts=np.ones(len(found), np.int32),
        copy_sets=np.zeros(len(found), int),
        problems=np.array([str(problem) for problem in batch.problems.values()], str),
        problem_rows=np.array(list(batch.problems), int),
    )


def _cut_tiles(found: list[Location], how: Decoding, pixels: Path) -> Iterator[Survey]:
    with pixels.open("wb") as cached:
        for location in found:
            digest, count, size, problems = xxhash.xxh3_64(), 0, (0, 0), []
            start = cached.tell()
            try:
                slide = slides.Slide(location, how.tiling)
                size = (slide.height, slide.width)
                for tiles in slide.tiles():
                    cached.write(tiles.data)
                    digest.update(tiles.data)
                    count += len(tiles)
            except decode.Unreadable as problem:
                cached.truncate(cached.seek(start))
                count, problems = 0, [str(problem)]
            yield Survey(
                digests=np.array([digest.intdigest()], np.uint64),
                fingerprints=np.array([digest.intdigest()], np.uint64),
                brightest=np.zeros(1, np.float32),
                lossy=np.zeros(1, bool),
                sizes=np.array([size], np.int32),
                thumbnails=np.zeros((1, 8, 8), np.uint8),
                counts=np.array([count], np.int32),
                copy_sets=np.zeros(1, int),
                problems=np.array(problems, str),
                problem_rows=np.zeros(len(problems), int),
            )
