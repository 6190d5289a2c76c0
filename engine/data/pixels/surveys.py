"""What one pass over a data set's files learns about each, while it writes their inputs."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import xxhash

from engine import host
from engine.data import inputs
from engine.data.files import Location
from engine.data.pixels import copies, decode, slides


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


def of_images(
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


def of_slides(found: list[Location], tiling: slides.Tiling, pixels: Path) -> Iterator[Survey]:
    with pixels.open("wb") as cached:
        for location in found:
            yield _cut_tiles(location, tiling, cached)


def _cut_tiles(location: Location, tiling: slides.Tiling, cached: IO[bytes]) -> Survey:
    digest, count, start = xxhash.xxh3_64(), 0, cached.tell()
    size, fingerprint, brightest, problems = (0, 0), 0, 0.0, []
    try:
        slide = slides.Slide(location, tiling)
        size = (slide.height, slide.width)
        for tiles in slide.tiles():
            cached.write(tiles.data)
            digest.update(tiles.data)
            count += len(tiles)
        fingerprint, brightest = slide.fingerprint, slide.brightest
    except decode.Unreadable as problem:
        cached.truncate(cached.seek(start))
        count, problems = 0, [str(problem)]
    return Survey(
        digests=np.array([digest.intdigest()], np.uint64),
        fingerprints=np.array([fingerprint], np.uint64),
        brightest=np.array([brightest], np.float32),
        lossy=np.zeros(1, bool),  # so slides are copies only if their pixels are equal
        sizes=np.array([size], np.int32),
        thumbnails=np.zeros((1, 8, 8), np.uint8),
        counts=np.array([count], np.int32),
        copy_sets=np.zeros(1, int),
        problems=np.array(problems, str),
        problem_rows=np.zeros(len(problems), int),
    )


def with_copy_sets(survey: Survey, source: inputs.Inputs) -> Survey:
    rows = np.delete(np.arange(len(survey.digests)), survey.problem_rows)
    pairs = [rows[copies.equal(keys[rows])] for keys in (survey.digests, survey.fingerprints)]
    rows = rows[~np.isin(rows, np.concatenate(pairs)[:, 0])]  # one of each
    again = copies.saved_again(
        survey.thumbnails[rows], survey.lossy[rows], lambda n: inputs.read(source, rows[[n]])[0]
    )
    return survey._replace(copy_sets=copies.sets(len(survey.digests), [*pairs, rows[again]]))
