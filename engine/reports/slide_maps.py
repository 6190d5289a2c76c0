"""Where on a large image the model saw what: a table, a heat map and objects for QuPath."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from engine import storage
from engine.data.pixels.slides import Slide
from engine.evaluation.predictions import Decision
from engine.reports.pages import Card
from engine.reports.pictures import COLD, HOT, embedded, tinted

SHOWN = 12  # tiles, on a page
_MOST_OBJECTS = 100_000  # with more tiles than this, like neighbours become one object


@dataclass(frozen=True)
class ScoredSlide:
    name: str
    slide: Slide
    decision: Decision  # for tiles
    probabilities: np.ndarray  # [tiles, classes]
    shown: int  # the class that the heat map is of
    unfamiliar: float = 0.0  # the share of its tiles that lie far from the training data

    def table(self) -> pd.DataFrame:
        """A row per tile, in pixels of the file's full resolution."""
        left, top, right, bottom = self.slide.boxes.T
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
            largest = self.slide.boxes[called][
                regions == np.bincount(regions, minlength=1).argmax()
            ]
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
        """QuPath's origin is the corner of the scanned area, not of the file."""
        boxes, called = self.slide.boxes, self.decision.choose(self.probabilities)
        scores = self.probabilities
        if len(boxes) > _MOST_OBJECTS:
            boxes, called, scores = _joined(boxes, called, scores, self.shown)
        kinds = [
            json.dumps({"name": name, "color": HOT if name == self.decision.positive else COLD})
            for name in self.decision.classes
        ]
        measured = dict(zip(self.decision.columns, scores.T, strict=True))
        objects = detections(boxes - self.slide.origin * 2, [kinds[n] for n in called], measured)
        write(folder, self.name, self.table(), objects, self.heat_map())

    def page(self, rule: str) -> tuple[dict[str, Any], tuple[np.ndarray, int]]:
        """What `explain` shows, and the tile and class whose feature maps go with it."""
        slide, name = self.slide, self.decision.classes[self.shown]
        top = self.table().nlargest(SHOWN, f"p_{name}")
        tiles = list(map(slide.tile, top.index))
        cards = [
            Card(f"x {x:,}, y {y:,}", f"p({name}) = {p:.3f}", embedded(tile))
            for x, y, p, tile in zip(top["x"], top["y"], top[f"p_{name}"], tiles, strict=True)
        ]
        called = int((self.decision.choose(self.probabilities) == self.shown).sum())
        return {
            "summary": f"{called:,} of {len(slide.cells):,} tiles are of class {name}. {rule}",
            "picture": embedded(slide.thumbnail, 1200),
            "heat": embedded(self.heat_map(), 1200),
            "heat_title": f"Probability of class {name}, by tile",
            "heat_note": "From 0 (blue) to 1 (red). Background is not scored.",
            "tiles": {"The highest-scoring tiles; the feature maps are of the first": cards},
        }, (tiles[0], self.shown)


def write(
    folder: Path, name: str, table: pd.DataFrame, objects: str | None, heat: np.ndarray | None
) -> None:
    """NAME.csv, NAME.geojson and NAME.png. No name can lead outside the folder."""
    stem = folder / re.sub(r"(^|/)\.{0,2}(?=/)", r"\1_", name)
    storage.write_csv(Path(f"{stem}.csv"), table)
    if objects:
        storage.write_text(Path(f"{stem}.geojson"), objects)
    if heat is not None:
        with storage.replacing(Path(f"{stem}.png")) as partial:
            partial.write_bytes(cv2.imencode(".png", heat[..., ::-1])[1].tobytes())


def detections(boxes: np.ndarray, kinds: list[str], measured: dict[str, np.ndarray]) -> str:
    """GeoJSON for QuPath. `kinds` are each box's classification, as JSON."""
    keys, rows, features = list(map(json.dumps, measured)), np.stack(list(measured.values()), 1), []
    for (x, y, u, v), kind, row in zip(boxes.tolist(), kinds, rows.tolist(), strict=True):
        ring = f"[{x},{y}],[{u},{y}],[{u},{v}],[{x},{v}],[{x},{y}]"
        measurements = ",".join([f"{key}:{p:.5f}" for key, p in zip(keys, row, strict=True)])
        classified = kind and f'"classification":{kind},'
        features.append(
            f'{{"type":"Feature","geometry":{{"type":"Polygon","coordinates":[[{ring}]]}},'
            f'"properties":{{"objectType":"detection",{classified}'
            f'"measurements":{{{measurements}}}}}}}'
        )
    return '{"type":"FeatureCollection","features":[\n' + ",\n".join(features) + "\n]}\n"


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
