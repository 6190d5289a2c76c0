"""Where on a large image the model saw what: a table, a heat map and objects for QuPath."""

import functools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from engine import storage
from engine.data.pixels.slides import Slide
from engine.evaluation.predictions import Decision
from engine.reports.pictures import COLD, HOT, tinted

_MOST_OBJECTS = 100_000  # with more tiles than this, like neighbours become one object


@dataclass(frozen=True)
class ScoredSlide:
    name: str
    slide: Slide
    decision: Decision  # for tiles
    probabilities: np.ndarray  # [tiles, classes]
    shown: int  # the class that the heat map is of

    @functools.cached_property
    def _boxes(self) -> np.ndarray:
        """int [tiles, 4]: the left, top, right and bottom of each tile's cell."""
        slide, places = self.slide, self.slide.cells[:, ::-1]
        edges = np.rint(np.hstack([places, places + 1]) * slide.tile_side).astype(int)
        return np.minimum(edges, (slide.width, slide.height) * 2)

    def table(self) -> pd.DataFrame:
        """A row per tile, in pixels of the file's full resolution."""
        left, top, right, bottom = self._boxes.T
        boxes = {"x": left, "y": top, "width": right - left, "height": bottom - top}
        return self.decision.table(pd.DataFrame({"id": self.name, **boxes}), self.probabilities)

    def extent(self) -> dict[str, float]:
        """How much is positive: a share of the tiles, and the most that touch one another."""
        share = tiles = area = math.nan
        if self.decision.positive:
            positive = self.decision.classes.index(self.decision.positive)
            called = self.decision.choose(self.probabilities) == positive
            places = tuple(self.slide.cells[called].T)
            grid = np.zeros((self.slide.rows, self.slide.columns), np.uint8)
            grid[places] = 1
            regions = cv2.connectedComponents(grid, connectivity=8)[1][places]
            largest = self._boxes[called][regions == np.bincount(regions, minlength=1).argmax()]
            pixels = int((largest[:, 2:] - largest[:, :2]).prod(axis=1).sum())
            share, tiles = float(called.mean()), len(largest)
            area = pixels * (self.slide.microns_per_pixel / 1000 or math.nan) ** 2
        return {"positive_share": share, "largest_region": tiles, "largest_region_mm2": area}

    def heat_map(self) -> np.ndarray:
        """uint8 [H, W, 3]: the thumbnail, with cells tinted from blue (0) to red (1)."""
        slide, thumbnail = self.slide, self.slide.thumbnail
        scores = self.probabilities[:, self.shown].astype(np.float32)
        grid = np.full((slide.rows + 1, slide.columns + 1), np.nan, np.float32)
        grid[tuple(slide.cells.T)] = scores
        cells_per_pixel = slide.width / thumbnail.shape[1] / slide.tile_side
        rows, columns = (
            np.minimum((np.arange(pixels) + 0.5) * cells_per_pixel, last - 1).astype(int)
            for pixels, last in zip(thumbnail.shape[:2], grid.shape, strict=True)
        )
        heat = grid[rows][:, columns]
        if cells_per_pixel > 1:  # a pixel shows its hottest cell, so that none is lost
            centres = ((slide.cells + 0.5) / cells_per_pixel).astype(int)
            np.fmax.at(heat, tuple(np.minimum(centres, np.array(heat.shape) - 1).T), scores)
        return tinted(thumbnail, heat)

    def write(self, folder: Path) -> None:
        """NAME.csv, NAME.geojson and NAME.png. No name can lead outside the folder."""
        stem = folder / re.sub(r"(^|/)\.{0,2}(?=/)", r"\1_", self.name)
        storage.write_csv(Path(f"{stem}.csv"), self.table())
        features = ",\n".join(self._features())
        collection = f'{{"type":"FeatureCollection","features":[\n{features}\n]}}\n'
        storage.write_text(Path(f"{stem}.geojson"), collection)
        with storage.replacing(Path(f"{stem}.png")) as partial:
            partial.write_bytes(cv2.imencode(".png", self.heat_map()[..., ::-1])[1].tobytes())

    def _features(self) -> Iterator[str]:
        """QuPath's detections. Its origin is the corner of the scanned area, not of the file."""
        boxes, called = self._boxes, self.decision.choose(self.probabilities)
        scores = self.probabilities
        if len(boxes) > _MOST_OBJECTS:
            boxes, called, scores = _joined(boxes, called, scores, self.shown)
        kinds = [
            json.dumps({"name": name, "color": HOT if name == self.decision.positive else COLD})
            for name in self.decision.classes
        ]
        keys = [json.dumps(column) for column in self.decision.columns]
        for (x, y, u, v), kind, row in zip(
            (boxes - self.slide.origin * 2).tolist(), called.tolist(), scores.tolist(), strict=True
        ):
            ring = f"[{x},{y}],[{u},{y}],[{u},{v}],[{x},{v}],[{x},{y}]"
            measurements = ",".join([f"{key}:{p:.5f}" for key, p in zip(keys, row, strict=True)])
            yield (
                f'{{"type":"Feature","geometry":{{"type":"Polygon","coordinates":[[{ring}]]}},'
                f'"properties":{{"objectType":"detection","classification":{kinds[kind]},'
                f'"measurements":{{{measurements}}}}}}}'
            )


def _joined(
    boxes: np.ndarray, called: np.ndarray, scores: np.ndarray, shown: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each run of cells in a row that share a class and a fifth of the scale, with its mean."""
    order = np.lexsort((boxes[:, 0], boxes[:, 1]))
    boxes, called, scores = boxes[order], called[order], scores[order]
    likeness = np.stack([boxes[:, 1], called, np.minimum(scores[:, shown] // 0.2, 4)])
    breaks = np.diff(likeness).any(axis=0) | (boxes[1:, 0] != boxes[:-1, 2])
    starts, ends = np.flatnonzero(np.r_[True, breaks]), np.flatnonzero(np.r_[breaks, True])
    means = np.add.reduceat(scores, starts) / (ends - starts + 1)[:, None]
    return np.hstack([boxes[starts, :2], boxes[ends, 2:]]), called[starts], means
