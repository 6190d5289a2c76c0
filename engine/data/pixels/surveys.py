"""What one pass over a data set's files learns about each, while it writes their inputs."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from engine import host, parallel
from engine.data import stores
from engine.data.files import Location
from engine.data.pixels import copies, decode, slides

_PROCESSES_FROM = 30_000  # images; below this, threads finish before processes have started
_HASHES = ("digest", "fingerprint")
# By file: digest, fingerprint, patient_hash, brightest, height, width, the `count` of inputs that
# it gave, its problem or "", and to find copies by, whether it is `lossy` and an [8, 8] thumbnail.
Survey = dict[str, np.ndarray]


def of_images(
    found: list[Location], form: decode.PixelFormat, pixels: Path | None
) -> Iterator[Survey]:
    size = form.chunk_among(len(found))
    jobs = [(at, found[at : at + size]) for at in range(0, len(found), size)]
    many = len(found) >= _PROCESSES_FROM or decode.needs_processes(found)
    spread = parallel.in_processes if many else parallel.in_threads
    return spread(functools.partial(_of_chunk, form, pixels), jobs)


def _of_chunk(form: decode.PixelFormat, pixels: Path | None, job: tuple[int, Any]) -> Survey:
    start, found = job
    return of_decoded(decode.decode(found, form, provisional=True), pixels, start)


def of_decoded(batch: decode.Decoded, pixels: Path | None, start: int) -> Survey:
    """Its pixels go to the rows from `start` of that file."""
    count = len(batch.pixels)
    if pixels:
        with pixels.open("r+b") as cached:
            offset = cached.seek(start * batch.pixels[0].size)
            cached.write(batch.pixels.data)
            # Starts writing to the disk now, so that the closing fsync finds little to do.
            host.advise(cached.fileno(), "DONTNEED", offset, batch.pixels.nbytes)
    survey = dict(zip(_HASHES, (batch.digests, batch.fingerprints), strict=True))
    survey |= {"height": batch.sizes[:, 0], "width": batch.sizes[:, 1], "lossy": batch.lossy}
    small = copies.thumbnails(batch.pixels) if batch.lossy.any() else _no_thumbnails(count)
    survey |= {"brightest": batch.brightest, "thumbnail": small, "patient_hash": batch.patients}
    problems = np.array([str(batch.problems.get(row, "")) for row in range(count)], object)
    return survey | {"count": np.ones(count, int), "problem": problems}


def of_slides(found: list[Location], tiling: slides.Tiling, pixels: Path) -> Iterator[Survey]:
    with pixels.open("wb") as cached:
        for location in found:
            yield _cut_tiles(location, tiling, cached)


def _cut_tiles(location: Location, tiling: slides.Tiling, cached: IO[bytes]) -> Survey:
    digest, start = xxhash.xxh3_64(), cached.tell()
    # Not lossy, so slides are copies only if their pixels are equal.
    seen: dict[str, Any] = {"problem": "", "lossy": False, "brightest": 0.0}
    seen |= dict.fromkeys((*_HASHES, "patient_hash", "height", "width", "count"), 0)
    try:
        slide = slides.Slide(location, tiling)
        for tiles in slide.tiles():
            cached.write(tiles.data)
            digest.update(tiles.data)
        seen |= {n: getattr(slide, n) for n in ("fingerprint", "brightest", "height", "width")}
        seen |= {
            "digest": digest.intdigest(),
            "count": len(slide.cells),
            "patient_hash": slide.patient,
        }
    except decode.Unreadable as problem:
        cached.truncate(cached.seek(start))
        seen["problem"] = str(problem)
    types = {"problem": object, **dict.fromkeys((*_HASHES, "patient_hash"), np.uint64)}
    survey = {name: np.array([value], types.get(name)) for name, value in seen.items()}
    return survey | {"thumbnail": _no_thumbnails(1)}


def _no_thumbnails(count: int) -> np.ndarray:
    """Only data with a JPEG among it needs any, and then those that are missing are made."""
    return np.zeros((count, 8, 8), np.uint8)


def with_copy_sets(survey: Survey, source: stores.Store) -> Survey:
    rows = np.flatnonzero(survey["problem"] == "")
    thumbnails, lossy = survey.pop("thumbnail"), survey.pop("lossy")
    pairs = [rows[copies.equal(survey[name][rows])] for name in _HASHES]
    rows = rows[~np.isin(rows, np.concatenate(pairs)[:, 0])]  # one of each
    missing: Any = rows[lossy.any() & ~thumbnails[rows].any(axis=(1, 2))]
    chunks = parallel.chunks(missing, max(1, 2**22 // math.prod(source.shape)))
    made = parallel.in_threads(lambda some: copies.thumbnails(stores.read(source, some)), chunks)
    for some, small in zip(chunks, made, strict=True):
        thumbnails[some] = small
    again = copies.saved_again(
        thumbnails[rows], lossy[rows], lambda n: stores.read(source, rows[[n]])[0]
    )
    return survey | {"copy_set": copies.sets(len(lossy), [*pairs, rows[again]])}
