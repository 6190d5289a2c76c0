"""Scoring a large image tile by tile, and writing where the model saw what."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import xxhash

from engine import storage
from engine.config import Config
from engine.data.files import Location
from engine.data.pixels.slides import Slide, Tiling
from engine.evaluation.predictions import Decision, verdicts
from engine.progress import Advance, Progress
from engine.reports.pictures import COLD, HOT, tinted


@dataclass(frozen=True)
class ScoredSlide:
    name: str
    slide: Slide
    decision: Decision
    probabilities: np.ndarray  # [tiles, classes]
    verdict: np.ndarray  # [classes]
    digest: int

    @property
    def shown(self) -> int:
        """The class that the heat map is of."""
        positive = self.decision.positive
        return self.decision.classes.index(positive) if positive else int(self.verdict.argmax())

    def table(self) -> pd.DataFrame:
        """A row per tile, in pixels of the file's full resolution."""
        corners = np.rint(self.slide.cells * self.slide.tile_side).astype(int)
        sides = np.rint((self.slide.cells + 1) * self.slide.tile_side).astype(int) - corners
        boxes = {
            "x": corners[:, 1],
            "y": corners[:, 0],
            "width": sides[:, 1],
            "height": sides[:, 0],
        }
        return self.decision.table(pd.DataFrame({"id": self.name, **boxes}), self.probabilities)

    def heat_map(self) -> np.ndarray:
        """uint8 [H, W, 3]: the thumbnail, with tiles tinted from blue (0) to red (1)."""
        slide, thumbnail = self.slide, self.slide.thumbnail
        grid = np.full((slide.rows + 1, slide.columns + 1), np.nan, np.float32)
        grid[tuple(slide.cells.T)] = self.probabilities[:, self.shown]
        tiles_per_pixel = slide.width / thumbnail.shape[1] / slide.tile_side
        rows, columns = (
            np.minimum((np.arange(pixels) + 0.5) * tiles_per_pixel, last - 1).astype(int)
            for pixels, last in zip(thumbnail.shape[:2], grid.shape, strict=True)
        )
        return tinted(thumbnail, grid[rows][:, columns])

    def write(self, folder: Path) -> None:
        """NAME.csv, NAME.geojson and NAME.png. No name can lead outside the folder."""
        stem = folder / re.sub(r"(^|/)\.{0,2}(?=/)", r"\1_", self.name)
        table = self.table()
        storage.write_csv(Path(f"{stem}.csv"), table)
        storage.write_text(Path(f"{stem}.geojson"), _geojson(table, self.decision))
        with storage.replacing(Path(f"{stem}.png")) as partial:
            partial.write_bytes(cv2.imencode(".png", self.heat_map()[..., ::-1])[1].tobytes())


def score(
    location: Location,
    config: Config,
    decision: Decision,
    probabilities_of: Callable[[Iterable[np.ndarray], int], np.ndarray],
    progress: Progress,
) -> ScoredSlide:
    slide, digest = Slide(location, config.part(Tiling)), xxhash.xxh3_64()
    total = len(slide.cells)

    def tiles() -> Iterator[np.ndarray]:
        done = 0
        for block in slide.tiles():
            digest.update(block.data)
            done += len(block)
            progress(Advance(location.id, done, total, "tiles"))
            yield block

    probabilities = probabilities_of(tiles(), total)
    verdict = verdicts(probabilities, np.zeros(total, int), config.verdict, decision)[0]
    return ScoredSlide(location.id, slide, decision, probabilities, verdict, digest.intdigest())


def _geojson(table: pd.DataFrame, decision: Decision) -> str:
    """QuPath's dialect: detections, with a classification and measurements."""
    features = []
    for x, y, width, height, name, *scores in table.drop(columns="id").itertuples(index=False):
        ring = [[x, y], [x + width, y], [x + width, y + height], [x, y + height], [x, y]]
        colour = HOT if name == decision.positive else COLD
        properties = {
            "objectType": "detection",
            "classification": {"name": name, "color": colour},
            "measurements": {c: round(s, 5) for c, s in zip(decision.columns, scores, strict=True)},
        }
        geometry = {"type": "Polygon", "coordinates": [ring]}
        features.append(
            json.dumps({"type": "Feature", "geometry": geometry, "properties": properties})
        )
    return '{"type": "FeatureCollection", "features": [\n' + ",\n".join(features) + "\n]}\n"
