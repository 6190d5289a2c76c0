"""Pictures that a model takes whole. One that is too large for that is scored in tiles."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import xxhash

from engine.data import dataset, files, stores
from engine.data.dataset import Dataset
from engine.data.files import Location
from engine.data.labels import patients
from engine.data.pixels import cache, decode, depth, surveys
from engine.data.pixels.decode import NeedsTiles, Unreadable
from engine.data.pixels.slides import Slide, Tiling
from engine.errors import UserError
from engine.evaluation import familiarity
from engine.evaluation.verdicts import verdicts
from engine.inputs.kind import Fitting, Inputs, Judge, Port, Settings
from engine.progress import Advance, Progress, quiet
from engine.reports.pictures import Gallery, embedded
from engine.reports.slide_maps import ScoredSlide


@dataclass(frozen=True)
class Pictures(Inputs):
    tiling: Tiling
    crop: int
    normalise_stain: bool

    always_cached = False

    @property
    def form(self) -> decode.PixelFormat:
        return self.tiling.pixels

    def preprocessing(self, shape: tuple[int, ...] = ()) -> Any:
        from engine.models import preprocessing

        form = self.form
        return preprocessing.Pictures(
            form.image_size, form.channels, self.crop, self.normalise_stain, form.image_width
        )

    def port(self) -> Port:
        form = self.form
        facts = {
            "input_size": list(form.shape),
            "resize": form.resize,
            "bit_depth": form.bit_depth or None,
            "window": form.window or None,
            "microns_per_pixel": self.tiling.microns_per_pixel or None,
            "verdict": self.verdict if self.by_verdict else None,
        }
        return Port("images", np.uint8, form.shape, facts)

    def as_pictures(self, command: str) -> Self:
        return self

    def least_bytes(self, found: pd.DataFrame) -> int:
        return int((found["label"] != "").sum()) * math.prod(self.form.shape)

    def load(self, found: pd.DataFrame, keep: bool, progress: Progress) -> Dataset:
        index = dataset.labelled(found, self.source.data)
        seen, store = self.slot().decoded(
            index, self._surveys, keep or self.always_cached, progress
        )
        data = dataset.of(found, pd.DataFrame(seen), store)
        return replace(data, index=patients.grouped(data.index, self.source.reading, progress))

    def slot(self) -> cache.Slot:
        return cache.Slot(self.source.cache_dir, self.source.data, self.form)

    def _surveys(self, found: list[Location], pixels: Path | None) -> Iterator[surveys.Survey]:
        return surveys.of_images(found, self.form, pixels)

    def fit(self, found: pd.DataFrame, fitting: Fitting) -> tuple[Dataset, Settings]:
        data, bits = fitting.load(self), self.form.bit_depth
        if (
            self.form.window not in ("", fitting.parent["window"])
            and not data.index["patient_hash"].any()
        ):
            dataset.tolerate(data.skipped, len(data.index), quiet)
            raise UserError("--window applies to DICOM, and this data has none. See --bit_depth.")
        if not bits and data.index["brightest"].any():
            dataset.tolerate(data.skipped, len(data.index), quiet)
            bits = depth.fitted_depth(data.index["brightest"][fitting.trained_on(data.index)])
            tiling = replace(self.tiling, pixels=replace(self.form, bit_depth=bits))
            data = fitting.load(replace(self, tiling=tiling))
        scale = self._scale(data.index, fitting.parent)
        return data, {"bit_depth": bits or fitting.parent["bit_depth"], **scale}

    def _scale(self, index: pd.DataFrame, parent: Settings) -> Settings:
        """Patches are at the parent's resolution, unless it took them as they are and we resize."""
        fixed, microns = parent["tiles"] or parent["resize"] == "none", parent["microns_per_pixel"]
        resized = (index[["height", "width"]] != list(self.form.shape[:2])).any(axis=None)
        if self.tiling.microns_per_pixel or not microns or (fixed and resized):
            return {}
        return {"microns_per_pixel": microns, "resize": "none" if fixed else self.form.resize}

    def find(self) -> pd.DataFrame:
        return self.source.unlabelled()

    def given(self, value: Any) -> pd.DataFrame | np.ndarray:
        if isinstance(value, pd.DataFrame | pd.Series | dict):
            raise UserError("This model takes images, not a table of features.")
        listed = isinstance(value, Sequence | np.ndarray) and len(value) > 0
        if listed and isinstance(value[0], str | os.PathLike):
            return files.as_index([files.of_file(path, str(path)) for path in value])
        return decode.from_python(value, self.form)

    def whole(self, location: Location) -> np.ndarray:
        return decode.picture(location, self.form)

    def _decoded(self, found: Sequence[Location]) -> Iterator[decode.Decoded]:
        return decode.in_parallel(found, self.form)

    def score(self, found: pd.DataFrame, judge: Judge) -> tuple[np.ndarray, pd.DataFrame]:
        locations, extents = files.locations(found), {}
        probabilities = np.full((len(found), len(judge.decision.classes)), np.nan)
        hashes = np.zeros((len(found), 3), np.uint64)
        marks = np.zeros(len(found), bool)
        problems = self._score_whole(locations, judge, probabilities, hashes, marks)
        for row in [row for row, problem in problems.items() if isinstance(problem, NeedsTiles)]:
            try:
                scored, probabilities[row], digest = self.score_tiles(locations[row], judge)
                hashes[row] = digest, scored.slide.fingerprint, scored.slide.patient
                extents[row], marks[row] = scored.extent(), scored.unfamiliar > 0.5
                del problems[row]
            except Unreadable as problem:
                problems[row] = problem
        facts = pd.DataFrame(hashes, columns=["digest", "fingerprint", "patient_hash"])
        if judge.probabilities.familiar:
            facts[familiarity.COLUMN] = marks
        facts = facts.join(pd.DataFrame.from_dict(extents, "index"))
        return probabilities, facts.assign(problem=[str(problems.get(n, "")) for n in facts.index])

    def _score_whole(
        self,
        found: list[Location],
        judge: Judge,
        probabilities: np.ndarray,
        hashes: np.ndarray,
        marks: np.ndarray,
    ) -> dict[int, Unreadable]:
        """Fills in the rows of those that can be taken whole, and gives the others' problems."""
        problems: dict[int, Unreadable] = {}

        def pixels() -> Iterator[np.ndarray]:
            done = 0
            for batch in self._decoded(found):
                problems.update({done + row: problem for row, problem in batch.problems.items()})
                own = batch.digests, batch.fingerprints, batch.patients
                hashes[done : done + len(batch.digests)].T[:] = own
                done += len(batch.digests)
                judge.progress(Advance("predicting", done, len(found)))
                yield batch.usable

        scores = judge.probabilities.marked(pixels(), len(found))
        usable = np.delete(np.arange(len(found)), list(problems))
        probabilities[usable], marks[usable] = scores
        return problems

    def score_tiles(self, location: Location, judge: Judge) -> tuple[ScoredSlide, np.ndarray, int]:
        """Its tiles, its own probabilities (NaN without a rule) and its digest."""
        decision = judge.decision.as_one_class(f"Scoring {location.id} in tiles")
        slide, digest = Slide(location, self.tiling), xxhash.xxh3_64()
        total, classes = len(slide.cells), decision.classes

        def tiles() -> Iterator[np.ndarray]:
            done = 0
            for block in slide.tiles():
                digest.update(block.data)
                judge.progress(Advance(location.id, done := done + len(block), total, "tiles"))
                yield block

        verdicts(np.eye(len(classes))[:2], np.zeros(2, int), self.verdict, decision)  # fails early
        by_tile, marks = judge.probabilities.marked(tiles(), total)
        verdict = verdicts(by_tile, np.zeros(total, int), self.verdict, decision)[0]
        if self.by_verdict:  # such a model is calibrated on verdicts, not on tiles
            by_tile, verdict = map(decision.calibration, (by_tile, verdict))
        shown = classes.index(decision.positive) if decision.positive else int(verdict.argmax())
        for_tiles = replace(decision, threshold=None) if self.by_verdict else decision
        scored = ScoredSlide(location.id, slide, for_tiles, by_tile, shown, marks.mean())
        if judge.maps:
            scored.write(judge.maps)
        undecided = self.verdict == "auto" and not self.by_verdict
        return scored, verdict * (np.nan if undecided else 1), digest.intdigest()

    def measure(self, data: Dataset, asked: Sequence[str], progress: Progress) -> dict[str, Any]:
        from engine.classical import features

        rows = np.arange(dataset.input_rows(data.index)[0].max() + 1)
        read = functools.partial(stores.read, data.store)
        return features.measured(read, rows, asked, self.normalise_stain, progress)

    def gallery(self, examples: pd.DataFrame | None) -> Gallery:
        def pictures(ids: list[str]) -> list[str]:
            found = [] if examples is None else files.locations(examples[examples["id"].isin(ids)])
            shown = {location.id: self._thumbnail(location) for location in found}
            return [shown.get(name, "") for name in ids]

        centre = self.tiling.labelled_centre or self.form.image_size
        return Gallery(pictures, 50 * (1 - centre / self.form.image_size))

    def _thumbnail(self, location: Location) -> str:
        with contextlib.suppress(Unreadable):
            with contextlib.suppress(NeedsTiles):
                return embedded(self.whole(location))
            return embedded(Slide(location, self.tiling).thumbnail, 240)
        return ""
