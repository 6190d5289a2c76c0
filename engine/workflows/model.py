"""A trained model: a run, or a sweep's runs as an ensemble."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from engine import parallel
from engine.config import Config
from engine.data import files, sources
from engine.data.labels import reading as labels
from engine.data.labels import tables
from engine.data.pixels import decode
from engine.errors import UserError
from engine.evaluation.predictions import in_float64
from engine.models import classifier
from engine.progress import Advance, Progress, quiet
from engine.training import devices, scoring, weights
from engine.workflows import recipes, run_folder, slide_maps
from engine.workflows.run_folder import Run


def load(workdir: str | os.PathLike, config: str = "", **changes: Any) -> "Model":
    """A run folder never supplies code, so a run with its own model needs its `config` file again.

    `changes` are settings that do not touch the weights, such as views or cache_dir.
    """
    return Model(run_folder.members(Path(workdir)), config, changes)


class Model:
    def __init__(self, runs: Sequence[Run], config_file: str, changes: dict[str, Any]) -> None:
        self.runs, first = runs, runs[0]
        if first.own_model and not config_file:
            raise UserError(
                f"{first.path} has a model of its own. Name its file again: "
                f"--config={recipes.split(first.config.config)[0]}"
            )
        stored = first.config.config if recipes.is_built_in(first.config.config) else "images"
        if first.features and stored == "images":
            stored = "table"
        fresh: dict[str, Any] = {
            "config": config_file or stored,
            "cache_dir": "",
            "precision": "auto",
        }
        fresh["image_microns_per_pixel"] = 0  # new images may come from another scanner
        self.config: Config = first.config.replace(**fresh | changes)
        self.features, self.classes = first.features, first.classes
        self.decision = run_folder.shared_decision(runs)
        devices.prepare()
        builder = recipes.builder(self.config) if first.own_model else None
        if first.own_model and not builder:
            raise UserError(f"{config_file} has no build_model, which {first.path} needs.")
        self.network = classifier.build(
            self.config, len(self.classes), devices.compute_type(self.config), builder
        )
        self.weights = [weights.read(run.path) for run in runs]
        self._placed = functools.cache(
            lambda where: jax.device_put(self.weights, devices.everywhere(where))
        )

    def predict(
        self,
        inputs: Any,
        progress: Progress = quiet,
        maps: Path | None = None,
        submission: bool = False,
    ) -> pd.DataFrame:
        """id, prediction and p_<class> for each input, and `problem` if any could not be read.

        `inputs` is what --data takes, a list of image paths, an array [N, H, W, C] or [H, W, C],
        or, for a table's model, a DataFrame, a dict or an array [N, features].
        Tile scores of large images are written below `maps`. A `submission` is of the test split
        alone, if the data has one.
        """
        if isinstance(inputs, pd.DataFrame | pd.Series | dict):
            rows = pd.DataFrame(inputs if isinstance(inputs, pd.DataFrame) else [inputs])
            cells = rows.astype(str).fillna("").set_axis([tables.key(str(c)) for c in rows], axis=1)
            return self._predict_table(tables.Table("The table", cells))
        if isinstance(inputs, str | os.PathLike):
            config = self.config.replace(data=inputs)
            if self.features:
                return self._predict_table(sources.read_table(config))
            found = sources.find_unlabelled(config)
            if submission and "split" in found and (found["split"] == "test").any():
                found = found[found["split"] == "test"]
        elif len(inputs) and isinstance(inputs[0], str | os.PathLike):
            found = files.as_index([files.of_file(path, str(path)) for path in inputs])
        else:
            values = self._as_inputs(np.asarray(inputs))
            ids = pd.DataFrame({"id": np.arange(len(values)).astype(str)})
            return self.decision.table(ids, self.probabilities([values], len(values)))
        probabilities, _, problems = self.score_files(found, progress, maps)
        table = self.decision.table(found[["id"]], probabilities)
        return (
            table.assign(problem=[problems.get(i, "") for i in range(len(table))])
            if problems
            else table
        )

    def _predict_table(self, table: tables.Table) -> pd.DataFrame:
        if not self.features:
            raise UserError("This model takes images, not a table of features.")
        named = table.column(self.config.id_column, labels.IDS)
        ids = table.cells[named] if named else pd.Series(np.arange(len(table.cells)).astype(str))
        values = table.numbers(self.features)
        return self.decision.table(ids.to_frame("id"), self.probabilities([values], len(values)))

    def _as_inputs(self, array: np.ndarray) -> np.ndarray:
        if not array.size:
            raise UserError("There is nothing to predict.")
        if self.features:
            rows = np.atleast_2d(array).astype(np.float32)
            if rows.shape[1:] != (len(self.features),) or not np.isfinite(rows).all():
                raise UserError(
                    f"Give finite rows of {len(self.features)} features, not {array.shape}."
                )
            return rows
        form = self.config.part(decode.PixelFormat)
        images = array if array.ndim > 2 and array.shape[-1] in (1, 3, 4) else array[..., None]
        images = images[None, ..., :3] if images.ndim == 3 else images[..., :3]
        if images.ndim != 4:
            raise UserError(f"Give images as [N, H, W, C] or [H, W, C], not {list(array.shape)}.")
        if images.dtype == np.uint8 and images.shape[1:] == form.shape:
            return images
        try:
            return np.stack(
                [decode.fit(decode.to_uint8(image, form.bit_depth), form) for image in images]
            )
        except decode.Unreadable as problem:
            raise UserError(f"An image {problem}.") from None

    def score_files(
        self, found: pd.DataFrame, progress: Progress, maps: Path | None = None
    ) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
        """Probabilities (NaN with a problem), digests and problems. Decoding runs ahead."""
        locations, form = files.locations(found), self.config.part(decode.PixelFormat)
        digests = np.zeros(len(found), np.uint64)
        problems: dict[int, decode.Unreadable] = {}

        def pixels() -> Iterator[np.ndarray]:
            done = 0
            for batch in parallel.in_threads(
                functools.partial(decode.decode, form=form), parallel.chunks(locations, form.chunk)
            ):
                problems.update({done + row: problem for row, problem in batch.problems.items()})
                digests[done : done + len(batch.digests)] = batch.digests
                done += len(batch.digests)
                progress(Advance("predicting", done, len(found)))
                yield (
                    np.delete(batch.pixels, list(batch.problems), 0)
                    if batch.problems
                    else batch.pixels
                )

        probabilities = np.full((len(found), len(self.classes)), np.nan)
        if self.config.tiles:
            problems = dict.fromkeys(range(len(found)), decode.NeedsTiles())
        else:
            whole = self.probabilities(pixels(), len(found))
            probabilities[np.delete(np.arange(len(found)), list(problems))] = whole
        large = [row for row, problem in problems.items() if isinstance(problem, decode.NeedsTiles)]
        for row in large:
            try:
                scored = slide_maps.score(
                    locations[row], self.config, self.decision, self.probabilities, progress
                )
                probabilities[row], digests[row] = scored.verdict, scored.digest
                del problems[row]
                if maps:
                    scored.write(maps)
            except decode.Unreadable as problem:
                problems[row] = problem
        return probabilities, digests, {row: str(problem) for row, problem in problems.items()}

    def probabilities(self, chunks: Iterable[np.ndarray], most: int) -> np.ndarray:
        """[N, classes] for inputs that arrive in chunks of any size, `most` of them at most."""
        shape = (
            (len(self.features),) if self.features else self.config.part(decode.PixelFormat).shape
        )
        # Three sizes in all, so that three compiled programs serve every request.
        size = 1 if most <= 4 else devices.scoring_batch(shape) * jax.device_count()
        size *= devices.batches_per_call(most // size)
        sharding = devices.by_lane(size)
        scorer = scoring.scorer(self.network, self.config.views, sharding)
        members = self._placed(sharding)
        results, waiting = [np.empty((0, len(self.classes)))], []
        for batch, real in _rebatched(chunks, size):
            placed = jax.device_put(batch, sharding)
            waiting.append(([scorer(variables, placed) for variables in members], real))
            if len(waiting) > 3:  # the devices stay a few batches ahead of the host
                results.append(_averaged(*waiting.pop(0)))
        return np.concatenate(results + [_averaged(*entry) for entry in waiting])


def _averaged(by_member: list[jax.Array], real: int) -> np.ndarray:
    return np.mean([in_float64(np.asarray(scores)[:real]) for scores in by_member], axis=0)


def _rebatched(chunks: Iterable[np.ndarray], size: int) -> Iterator[tuple[np.ndarray, int]]:
    """Batches of exactly `size`, each with the number of its inputs that are not padding."""
    left: list[np.ndarray] = []
    for chunk in chunks:
        while len(chunk):
            room = size - sum(map(len, left))
            left.append(chunk[:room])
            chunk = chunk[room:]
            if len(left[-1]) == room:
                yield left[0] if len(left) == 1 else np.concatenate(left), size
                left = []
    if real := sum(map(len, left)):
        yield (
            np.concatenate([*left, np.zeros((size - real, *left[0].shape[1:]), left[0].dtype)]),
            real,
        )
