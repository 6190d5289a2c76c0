"""A trained model: a run, or a sweep's runs as an ensemble."""

import copy
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import xxhash

from engine import parallel
from engine.config import Config
from engine.data import files, sources
from engine.data.labels import classes, tables
from engine.data.pixels import decode
from engine.data.pixels.slides import Slide, Tiling
from engine.data.sources import tabular
from engine.errors import UserError, some
from engine.evaluation.predictions import Decision, in_float64
from engine.evaluation.verdicts import verdicts
from engine.models.adapter import Adapted
from engine.models.classifier import Classifier
from engine.models.network import Architecture
from engine.models.preprocessing import Pictures, Rows
from engine.progress import Advance, Note, Progress, quiet
from engine.reports.slide_maps import ScoredSlide
from engine.runs import ensemble
from engine.runs.ensemble import Ensemble
from engine.targets import OneClass
from engine.training import devices, scoring, weights
from engine.workflows import recipes

NO_VERDICT = (
    "This model was trained on patches, and any large slide has a few that look positive, so it "
    "gives a slide no class unless --verdict names a rule: mean, top or max."
)


def load(workdir: str | os.PathLike, config: str = "", **changes: Any) -> "Model":
    """A run folder never supplies code, so a run with its own model needs its `config` file again.

    `changes` are settings that do not touch the weights, such as views or cache_dir.
    """
    return Model(ensemble.read(Path(workdir)), config, changes)


def assemble(
    config: Config, classes: tuple[str, ...], features: tuple[str, ...] = (), builder: Any = None
) -> Classifier:
    targets = OneClass(classes)
    inputs = Rows(len(features), config.drop_features) if features else config.part(Pictures)
    ours, outputs = config.part(Architecture), targets.outputs
    network = Adapted(builder(config, outputs)) if builder else ours.network(outputs)
    return Classifier(inputs, network, targets, devices.compute_type(config.precision))


class Model:
    def __init__(self, stored: Ensemble, config_file: str, changes: dict[str, Any]) -> None:
        self.runs, first = stored.runs, stored.runs[0]
        trained = recipes.of(first)
        if first.own_model and not config_file:
            raise UserError(
                f"{first.path} has a model of its own. Name its file again: "
                f"--config={recipes.split(trained.config)[0]}"
            )
        plain = "table" if first.features else "images"
        fresh: dict[str, Any] = {
            "config": config_file
            or (trained.config if recipes.is_built_in(trained.config) else plain),
            "cache_dir": "",
            "precision": "float32" if trained.precision == "float32" else "auto",
            "image_microns_per_pixel": 0,  # new images may come from another scanner
            "verdict": stored.verdict,
        }
        self.config = trained.replace(**fresh | changes)
        if self.config.tiles and self.config.verdict == "auto":
            self.config = self.config.replace(verdict=stored.verdict)
        self.features, self.classes = tuple(first.features), tuple(first.classes)
        self.stored, self.decision = stored, self._decision(stored, changes.get("positive_class"))
        devices.prepare()
        builder = recipes.builder(self.config) if first.own_model else None
        if first.own_model and not builder:
            raise UserError(f"{config_file} has no build_model, which {first.path} needs.")
        self.network = assemble(self.config, self.classes, self.features, builder)
        self.weights = [weights.read(run.path) for run in self.runs]
        self._placed: dict[Any, Any] = {}

    def _decision(self, stored: Ensemble, asked: str | None) -> Decision:
        decision = stored.decision
        if self.config.tiles and self.config.verdict != stored.verdict:
            decision = dataclasses.replace(decision, threshold=None)  # it was for the other rule
        positive = classes.positive_of(self.classes, asked) if asked else decision.positive
        if positive != decision.positive and decision.threshold is not None:
            raise UserError(
                f"This model's threshold is for the class {decision.positive}, "
                "so --positive_class cannot change."
            )
        return dataclasses.replace(decision, positive=positive)

    def only(self, members: Sequence[int]) -> "Model":
        part = copy.copy(self)
        part.weights, part._placed = [self.weights[number] for number in members], {}
        return part

    def predict(
        self,
        inputs: Any,
        progress: Progress = quiet,
        maps: Path | None = None,
        submission: bool = False,
    ) -> pd.DataFrame:
        """id, prediction and p_<class> for each input, and `problem` if any could not be read.

        `inputs` is what --data takes, a list of image paths, an array, or Pillow images,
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
        elif isinstance(inputs, Sequence | np.ndarray) and _are_paths(inputs):
            found = files.as_index([files.of_file(path, str(path)) for path in inputs])
        else:
            form = self.config.part(decode.PixelFormat)
            values = self._as_rows(inputs) if self.features else decode.from_python(inputs, form)
            ids = pd.DataFrame({"id": np.arange(len(values)).astype(str)})
            return self.decision.table(ids, self.probabilities([values], len(values)))
        probabilities, facts = self.score_files(found, progress, maps)
        if facts["problem"].str.contains("--image_microns_per_pixel").all():
            raise UserError(f"{some(found['id'])} {facts['problem'][0]}.")
        if (np.isnan(probabilities[:, 0]) & (facts["problem"] == "")).any():
            progress(Note(NO_VERDICT))
        unsaid = ["digest", "fingerprint"] + ["problem"] * bool((facts["problem"] == "").all())
        return self.decision.table(found[["id"]], probabilities).join(facts.drop(columns=unsaid))

    def _predict_table(self, table: tables.Table) -> pd.DataFrame:
        if not self.features:
            raise UserError("This model takes images, not a table of features.")
        rows = tabular.with_features(table, self.features, self.config.id_column)
        return self.decision.table(rows[["id"]], self.score(rows, quiet)[0])

    def _as_rows(self, inputs: Any) -> np.ndarray:
        try:
            rows = np.atleast_2d(np.asarray(inputs, np.float32))
        except (TypeError, ValueError):
            raise UserError("This model takes rows of numbers.") from None
        if not rows.size or rows.shape[1:] != (len(self.features),) or not np.isfinite(rows).all():
            raise UserError(f"Give finite rows of {len(self.features)} features, not {rows.shape}.")
        return rows

    def score(self, found: pd.DataFrame, progress: Progress) -> tuple[np.ndarray, pd.DataFrame]:
        """As `score_files`, for an index of any kind."""
        if not self.features:
            return self.score_files(found, progress)
        values = tabular.values(found, self.features)
        digests = decode.digests_of(values)
        facts = pd.DataFrame({"digest": digests, "fingerprint": digests, "problem": ""})
        return self.probabilities([values], len(values)), facts

    def score_files(
        self, found: pd.DataFrame, progress: Progress, maps: Path | None = None
    ) -> tuple[np.ndarray, pd.DataFrame]:
        """Probabilities, which may be NaN, and each file's hashes, problem and any extent."""
        locations, form = files.locations(found), self.config.part(decode.PixelFormat)
        hashes = np.zeros((len(found), 2), np.uint64)
        problems: dict[int, decode.Unreadable] = {}

        def pixels() -> Iterator[np.ndarray]:
            done = 0
            for batch in parallel.in_threads(
                functools.partial(decode.decode, form=form), parallel.chunks(locations, form.chunk)
            ):
                problems.update({done + row: problem for row, problem in batch.problems.items()})
                hashes[done : done + len(batch.digests)].T[:] = batch.digests, batch.fingerprints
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
        extents = {}
        large = [row for row, problem in problems.items() if isinstance(problem, decode.NeedsTiles)]
        for row in large:
            try:
                scored, probabilities[row], digest = self.score_slide(locations[row], progress)
                hashes[row], extents[row] = (digest, scored.slide.fingerprint), scored.extent()
                del problems[row]
                if maps:
                    scored.write(maps)
            except decode.Unreadable as problem:
                problems[row] = problem
        facts = pd.DataFrame(hashes, columns=["digest", "fingerprint"])
        facts = facts.join(pd.DataFrame.from_dict(extents, "index"))
        told = pd.Series({row: str(why) for row, why in problems.items()}, dtype=str)
        return probabilities, facts.assign(problem=told.reindex(facts.index, fill_value=""))

    def score_slide(
        self, location: files.Location, progress: Progress
    ) -> tuple[ScoredSlide, np.ndarray, int]:
        """Its tiles, its own probabilities (NaN without a rule) and its digest."""
        slide, digest = Slide(location, self.config.part(Tiling)), xxhash.xxh3_64()
        total, rule, decision = len(slide.cells), self.config.verdict, self.decision

        def tiles() -> Iterator[np.ndarray]:
            done = 0
            for block in slide.tiles():
                digest.update(block.data)
                done += len(block)
                progress(Advance(location.id, done, total, "tiles"))
                yield block

        verdicts(np.ones((2, len(self.classes))), np.zeros(2, int), rule, decision)  # fails early
        by_tile = self.probabilities(tiles(), total)
        verdict = verdicts(by_tile, np.zeros(total, int), rule, decision)[0]
        shown = self.classes.index(decision.positive) if decision.positive else verdict.argmax()
        if self.config.tiles:  # the threshold is for whole images
            decision = dataclasses.replace(decision, threshold=None)
        elif rule == "auto":
            verdict[:] = np.nan
        scored = ScoredSlide(location.id, slide, decision, by_tile, int(shown))
        return scored, verdict, digest.intdigest()

    def probabilities(self, chunks: Iterable[np.ndarray], most: int) -> np.ndarray:
        """[N, classes] for inputs that arrive in chunks of any size, `most` of them at most."""
        # Three sizes in all, so that three compiled programs serve every request.
        everywhere = devices.by_lane(jax.device_count())
        size = 1 if most <= 4 else scoring.batch_size(self.network, everywhere)
        size *= devices.batches_per_call(most // size)
        sharding = devices.by_lane(size)
        scorer = scoring.scorer(self.network, self.config.views, sharding)
        if sharding not in self._placed:
            self._placed[sharding] = jax.device_put(self.weights, devices.everywhere(sharding))
        members = self._placed[sharding]
        results, waiting = [np.empty((0, len(self.classes)))], []
        for batch, real in _rebatched(chunks, size):
            placed = jax.device_put(batch, sharding)
            waiting.append(([scorer(variables, placed) for variables in members], real))
            if len(waiting) > 3:  # the devices stay a few batches ahead of the host
                results.append(_averaged(*waiting.pop(0)))
        return np.concatenate(results + [_averaged(*entry) for entry in waiting])


def _are_paths(inputs: Any) -> bool:
    return len(inputs) > 0 and isinstance(inputs[0], str | os.PathLike)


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
