"""Features of pictures and slides, from a pretrained network or a run."""

import contextlib
import functools
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd
import xxhash

from engine import assembly, parallel, storage
from engine.config import Config
from engine.data import files
from engine.data.files import Location
from engine.data.pixels import decode, pyramids
from engine.data.pixels.problems import Unreadable
from engine.data.sources import Source, feature_files
from engine.errors import UserError, some
from engine.inputs.embedding import Embedder
from engine.progress import Advance, Note, Progress, quiet
from engine.runs import outputs

_PICTURES, _SKIPPED = "features.h5", "skipped.csv"
_AT_ONCE = 2048  # pictures, between the points from which a stopped job resumes
Problems = dict[str, str]


def embed(
    config: Config, output: Path, progress: Progress = quiet, tiles: bool = False
) -> pd.DataFrame:
    """The files that failed, each with its problem. What `output` already has is kept.

    With `tiles`, every image is taken as a slide.
    """
    found = files.locations(Source(config.data, config.cache_dir, config.download).unlabelled())
    outputs.require_replaceable(output / _SKIPPED, "id,problem")
    embedder = assembly.embedder(config)
    is_slide = functools.partial(pyramids.is_slide, size=config.image_size, cache=config.cache_dir)
    large = [tiles or is_slide(location) for location in found]
    slides, pictures = (
        [at for at, own in zip(found, large, strict=True) if own == s] for s in (1, 0)
    )
    with outputs.locked(output):
        problems = _slides(embedder, slides, output, progress)
        problems |= _pictures(embedder, pictures, output / _PICTURES, progress) if pictures else {}
        failed = pd.DataFrame({"id": list(problems), "problem": list(problems.values())}, dtype=str)
        (output / _SKIPPED).unlink(missing_ok=True)
        if problems:
            storage.write_csv(output / _SKIPPED, failed)
            causes = some(failed["id"] + ": " + failed["problem"], 2)
            message = (
                f"No features for {len(failed):,} of {len(found):,}; see {_SKIPPED}. {causes}."
            )
            if len(failed) == len(found):
                raise UserError(message)
            progress(Note(message))
    return failed


def _slides(
    embedder: Embedder, found: list[Location], output: Path, progress: Progress
) -> Problems:
    """A slide's file is named by its stem, and if two share one, by their folders too."""
    paths = [PurePosixPath(location.id.replace("../", "").lstrip("/")) for location in found]
    names = [f"{path.name.removesuffix(path.suffix).removesuffix('.ome')}.h5" for path in paths]
    if len({*names, _PICTURES}) <= len(names):
        names = [str(path.with_name(name)) for path, name in zip(paths, names, strict=True)]
    for name in (name for name, count in Counter([*names, _PICTURES]).items() if count > 1):
        raise UserError(f"Two slides would both be written to {name}. Rename one.")
    problems: Problems = {}
    embedder = embedder.scaled([at for at in found if _resolution(at, embedder)] or found)
    if found:
        progress(Note(f"Embedding {len(found):,} slides with {embedder.for_slides}."))
    done = [_is_done(output / n, at, embedder) for n, at in zip(names, found, strict=True)]
    for location, name, finished in zip(found, names, done, strict=True):
        try:
            if not finished:
                embedder.write_slide(location, output / name, progress)
        except Unreadable as problem:
            problems[location.id] = str(problem)
    return problems


def _resolution(location: Location, embedder: Embedder) -> float:
    """Slides that state none fail one by one, and do not stop the others."""
    with contextlib.suppress(Unreadable):
        return pyramids.stated_resolution(location, embedder.tiling.cache_dir)
    return 0


def _is_done(path: Path, slide: Location, embedder: Embedder) -> bool:
    if path.exists() and _ours(path, embedder.for_slides).stated("file_bytes") != slide.size:
        raise UserError(f"{path} is of another file than {slide.id}. Choose another --output.")
    return path.exists()


def _ours(path: Path, encoder: str) -> feature_files.FeatureFile:
    stored, theirs = feature_files.at(path), ""
    with contextlib.suppress(Unreadable):
        theirs = stored.encoder
    if theirs != encoder:
        raise UserError(
            f"{path} is from {theirs or 'another program'}, and this job uses {encoder}. "
            "Use the same settings, or choose another --output."
        )
    return stored


def _pictures(
    embedder: Embedder, found: list[Location], path: Path, progress: Progress
) -> Problems:
    """Blocks wait in a hidden folder, named by their files' state, until all are there."""
    encoder, waiting = embedder.for_pictures, path.with_name(f".{path.stem}")
    state = _hash(encoder, found)
    if path.exists():
        stored = _ours(path, encoder)
        if stored.stated("state") == state and stored.shape[0] == len(found):
            return {}
        if not set(stored.ids()) <= {location.id for location in found}:
            raise UserError(f"{path} holds other pictures' features. Choose another --output.")
    progress(Note(f"Embedding {len(found):,} pictures with {encoder}."))
    blocks, problems = [], Problems()
    for number, chunk in enumerate(parallel.chunks(found, _AT_ONCE)):
        blocks.append(waiting / f"{_hash(encoder, chunk)}.npy")
        if not blocks[-1].exists() or len(np.load(blocks[-1], mmap_mode="r")) < len(chunk):
            count = functools.partial(_advance, progress, number * _AT_ONCE, len(found))
            features = list(
                embedder.features(_pixels(embedder, chunk, problems, count), len(found))
            )
            with storage.replacing(blocks[-1]) as partial, partial.open("wb") as file:
                np.save(file, np.concatenate(features) if features else [])
    if ids := [location.id for location in found if location.id not in problems]:
        about, rows = {"encoder": encoder, "state": state}, np.array(ids, object)
        feature_files.write(
            path, (b for b in map(np.load, blocks) if len(b)), about, ("ids", rows, {})
        )
    shutil.rmtree(waiting)
    return problems


def _advance(progress: Progress, before: int, total: int, done: int) -> None:
    progress(Advance("embedding", before + done, total))


def _pixels(
    embedder: Embedder, found: Sequence[Location], problems: Problems, count: functools.partial
) -> Iterator[np.ndarray]:
    form, done = embedder.tiling.pixels, 0
    for batch in decode.in_parallel(found, form):
        problems |= {found[done + row].id: str(why) for row, why in batch.problems.items()}
        count(done := done + len(batch.pixels))
        yield batch.usable


def _hash(encoder: str, found: Sequence[Location]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii((encoder, list(found))).encode())
