"""Where in a bag the model looked: a table, a heat map and objects for QuPath."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from engine.data.pixels.slides import Slide
from engine.data.sources.feature_files import Places
from engine.reports import slide_maps
from engine.reports.pages import Card
from engine.reports.pictures import embedded, tinted

_SIDE = 1200  # of a map without a slide, and the least width of any


@dataclass(frozen=True)
class AttentionMap:
    name: str
    attention: np.ndarray  # [tiles], with a sum of 1
    stated: Places | None
    microns_per_pixel: float  # of the slide, as the user gives it
    slide: Callable[[], Slide] | None

    @functools.cached_property
    def _places(self) -> Places | None:
        places, microns = self.stated, self.microns_per_pixel
        if places and microns and not places.in_pixels:
            return Places(places.boxes / microns, microns, True)
        return places and places._replace(microns=places.microns or microns)

    def table(self) -> pd.DataFrame:
        """A row per tile, in the file's order."""
        table = pd.DataFrame({"id": self.name, "tile": np.arange(len(self.attention))})
        if places := self._places:
            left, top, right, bottom = np.rint(places.boxes).astype(int).T
            table = table.assign(x=left, y=top, width=right - left, height=bottom - top)
            table["unit"] = "pixel" if places.in_pixels else "micron"
        return table.assign(attention=self.attention)

    def heat_map(self) -> np.ndarray | None:
        """uint8 [H, W, 3], from blue (the least attention) to red (the most), with a scale bar."""
        if not (places := self._places):
            return None
        if self.slide:
            picture, width = self.slide().thumbnail, self.slide().width
            zoom = max(1, _SIDE / max(picture.shape))
            picture = cv2.resize(picture, None, fx=zoom, fy=zoom)
            scale = picture.shape[1] / width
        else:
            scale = _SIDE / places.boxes.max()
            width, height = np.ceil(places.boxes[:, 2:].max(0) * scale).astype(int)
            picture = np.full((height, width, 3), 255, np.uint8)
        heat = np.full(picture.shape[:2], np.nan, np.float32)
        levels = (self.attention - self.attention.min()) / max(np.ptp(self.attention), 1e-30)
        boxes = np.rint(places.boxes * scale).astype(int).clip(0)
        for tile in np.argsort(levels).tolist():  # the hottest last, so that none is lost
            left, top, right, bottom = boxes[tile]
            heat[top : max(bottom, top + 1), left : max(right, left + 1)] = levels[tile]
        return _with_scales(tinted(picture, heat), (places.microns or 1) / scale, places.microns)

    def write(self, folder: Path) -> None:
        places, objects = self._places, None
        if places and places.in_pixels:  # QuPath cannot place microns
            boxes = np.rint(places.boxes).astype(int) - places.origin * 2
            relative = self.attention / self.attention.max()
            objects = slide_maps.detections(boxes, [""] * len(boxes), {"attention": relative})
        slide_maps.write(folder, self.name, self.table(), objects, self.heat_map())

    def page(self, rule: str) -> tuple[dict[str, Any], None]:
        top, heat, cards = self.table().nlargest(slide_maps.SHOWN, "attention"), self.heat_map(), []
        for row in top.to_dict("records"):
            place = f"x {row['x']:,}, y {row['y']:,}" if "x" in row else f"tile {row['tile']:,}"
            picture = embedded(self.slide().tile(row["tile"])) if self.slide else ""
            cards.append(Card(place, f"{row['attention']:.1%} of the attention", picture))
        return {
            "summary": f"The {len(top)} tiles below have {top['attention'].sum():.0%} of the "
            f"attention that the model gives to all {len(self.attention):,}.",
            "picture": embedded(self.slide().thumbnail, 1200) if self.slide else "",
            "heat": "" if heat is None else embedded(heat, 1200),
            "heat_title": "Attention, by tile",
            "heat_note": "From the slide's least (blue) to its most (red). Attention shows which "
            "tiles decided, for either class. It is not a probability of disease.",
            "tiles": {"The tiles with the most attention": cards},
        }, None


def _with_scales(picture: np.ndarray, units_per_pixel: float, in_microns: float) -> np.ndarray:
    """Below the picture, a bar of a round length and the colours' range."""
    picture = np.pad(picture, ((0, 0), (0, max(0, 700 - picture.shape[1])), (0, 0)), "edge")
    strip, ink = np.full((56, picture.shape[1], 3), 255, np.uint8), (0, 0, 0)
    longest = units_per_pixel * 250
    power = 10.0 ** math.floor(math.log10(longest))
    length = max(step * power for step in (1, 2, 5) if step * power <= longest)
    text = f"{length / 1000:g} mm" if in_microns else f"{length:,g} pixels"
    strip[12:20, 16 : 16 + round(length / units_per_pixel)] = ink
    ramp = np.tile(np.linspace(0, 1, 250), (12, 1))
    strip[10:22, -266:-16] = tinted(np.full((12, 250, 3), 200, np.uint8), ramp)
    for words, x in ((text, 16), ("attention: least to most", strip.shape[1] - 266)):
        cv2.putText(strip, words, (x, 44), cv2.FONT_HERSHEY_SIMPLEX, 0.6, ink, 1, cv2.LINE_AA)
    return np.vstack([picture, strip])
