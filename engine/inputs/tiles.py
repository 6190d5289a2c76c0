"""Large images that are cut into tiles, each of which learns its image's label."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from engine.data import files
from engine.data.dataset import Dataset
from engine.data.files import Location
from engine.data.pixels import cache, slides, surveys
from engine.data.pixels.problems import NeedsTiles, Unreadable
from engine.evaluation.verdicts import RULES
from engine.inputs.kind import Fitting, Settings
from engine.inputs.pictures import Pictures


@dataclass(frozen=True)
class Tiles(Pictures):
    by_verdict = always_cached = True

    @property
    def rules(self) -> tuple[str, ...]:
        return RULES if self.verdict == "auto" else (self.verdict,)

    def fit(self, found: pd.DataFrame, fitting: Fitting) -> tuple[Dataset, Settings]:
        microns = self.tiling.microns_per_pixel or fitting.parent["microns_per_pixel"]
        labelled = files.locations(found[found["label"] != ""])
        microns = microns or slides.common_resolution(labelled, self.tiling)
        scaled = replace(self, tiling=replace(self.tiling, microns_per_pixel=microns))
        data, fitted = Pictures.fit(scaled, found, fitting)
        return data, {**fitted, "microns_per_pixel": microns}

    def slot(self) -> cache.Slot:
        return super().slot()._replace(manner=replace(self.tiling, cache_dir=""))

    def _surveys(self, found: list[Location], pixels: Path | None) -> Iterator[surveys.Survey]:
        assert pixels
        return surveys.of_slides(found, self.tiling, pixels)

    def whole(self, location: Location) -> np.ndarray:
        raise NeedsTiles

    def _score_whole(self, found: list[Location], *unused: Any) -> dict[int, Unreadable]:
        return dict.fromkeys(range(len(found)), NeedsTiles())
