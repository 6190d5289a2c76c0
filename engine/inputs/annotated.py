"""Tiles of slides that take their labels from drawn regions. Each is a picture of its own."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from engine import parallel
from engine.data import files
from engine.data.dataset import Dataset
from engine.data.files import Location
from engine.data.labels import classes, names
from engine.data.labels.matching import Matcher
from engine.data.pixels import cache, copies, decode, slides, surveys
from engine.data.pixels.problems import Unreadable
from engine.data.pixels.slides import Slide, Tiling
from engine.errors import UserError, some
from engine.inputs.kind import Fitting, Settings
from engine.inputs.pictures import Pictures

_TILE = re.compile(r"(.*)@(\d+),(\d+)")  # the slide, and the x and y of the tile's cell
_TOGETHER = 8  # cells along the side of a block that is read at once


@dataclass(frozen=True)
class AnnotatedTiles(Pictures):
    annotations: str
    unannotated: str
    tiles_per_image: int
    split_seed: int

    always_cached = True

    def completed(self, found: pd.DataFrame) -> pd.DataFrame:
        """From a row per slide to a row per tile."""
        from engine.data.labels import outlines

        found = found[found["left_out"].isin(["", "no label", "blank labels"])]
        located = files.locations(found)
        microns = self.tiling.microns_per_pixel or slides.common_resolution(located, self.tiling)
        tiling, parts = replace(self.tiling, microns_per_pixel=microns), []
        for location, drawn, row in zip(located, self._files(found), found.index, strict=True):
            try:
                slide = Slide(location, tiling)
                regions = outlines.read(drawn, slide.origin) if drawn else []
                boxes, labels = slide.boxes, outlines.classes_at(slide.boxes, regions)
            except Unreadable as problem:
                if str(problem) == slides.NO_TISSUE:
                    continue
                raise UserError(f"{location.id} {problem}.") from None
            _require_fit(slide, regions, location, found["label"][row], found["label"])
            ids = [f"{location.id}@{x},{y}" for x, y in boxes[:, :2].tolist()]
            own = {"id": ids, "label": labels, "slide": location.id, "drawn": bool(drawn)}
            parts.append(found.loc[[row] * len(ids)].assign(**own))
        if not parts:
            raise UserError(f"No slide in {self.source.data} has tissue.")
        return self._labelled(pd.concat(parts, ignore_index=True)).assign(microns=microns)

    def _files(self, found: pd.DataFrame) -> list[Location | None]:
        """A slide may lack its file only if its own label says that it is healthy."""
        from engine.data.labels import outlines

        path = Path(self.annotations).expanduser()
        if not path.exists():
            raise UserError(f"{path} does not exist. Check --annotations.")
        drawn = files.locations(files.named(files.list_files(path), outlines.NAMES))
        matcher = Matcher([re.sub(f"(?i){outlines.NAMES}", "", own.id) for own in drawn])
        stems = [name.rpartition("/")[2] for name in found["id"]]
        unique = len(set(stems)) == len(stems)
        places = matcher.positions(stems if unique else found["id"].tolist())
        for name in found["id"][places < -1][:1]:
            raise UserError(f"{path} has several annotation files for {name}. Keep one.")
        healthy = found["label"].isin(classes.healthy(found["label"].unique()))
        if len(lacking := found["id"][(places < 0) & ~healthy]):
            raise UserError(
                f"{path} has no annotation file for {some(lacking)}. If they are healthy, say so: "
                "put them in a folder called normal, or label them so in a table."
            )
        return [drawn[place] if place >= 0 else None for place in places.tolist()]

    def _labelled(self, tiles: pd.DataFrame) -> pd.DataFrame:
        from engine.data.labels.outlines import BORDER, REST

        labels = pd.Series(names.merged(tiles["label"].to_numpy(object)))
        drawn = set(labels) - {BORDER, REST}
        healthy = next(iter(classes.healthy(sorted(drawn))), "normal")
        rest = self.unannotated or (healthy if len(drawn) < 2 else "none")
        outside = np.where(tiles["drawn"], "" if rest == "none" else rest, healthy)
        why = labels.map({BORDER: "tiles on a region's border", REST: "unannotated tiles"})
        labels = labels.mask(labels == REST, outside).replace(BORDER, "")
        if self.tiles_per_image:  # in turns, so that a slide's rare class is not lost
            shuffled = labels[labels != ""].sample(frac=1, random_state=self.split_seed)
            turns = (
                shuffled.groupby([tiles["slide"], shuffled]).cumcount().sort_values(kind="stable")
            )
            beyond = turns.index[turns.groupby(tiles["slide"]).cumcount() >= self.tiles_per_image]
            labels[beyond], why[beyond] = "", "tiles beyond --tiles_per_image"
        alone = tiles["group"] == ""
        return tiles.assign(
            label=labels.astype(str),
            label_source=f"the regions in {self.annotations}",
            left_out=why.where(labels == "", ""),
            group=tiles["group"].mask(alone, tiles["slide"]),
            group_source=tiles["group_source"].mask(alone, "the slides"),
        )

    def fit(self, found: pd.DataFrame, fitting: Fitting) -> tuple[Dataset, Settings]:
        microns = float(found["microns"].iloc[0])
        scaled = replace(self, tiling=replace(self.tiling, microns_per_pixel=microns))
        data, fitted = Pictures.fit(scaled, found, fitting)
        return data, {**fitted, "microns_per_pixel": microns}

    def slot(self) -> cache.Slot:
        return super().slot()._replace(manner=(replace(self.tiling, cache_dir=""), "annotated"))

    def _surveys(self, found: list[Location], pixels: Path | None) -> Iterator[surveys.Survey]:
        starts = 0
        for batch in self._decoded(found):
            yield surveys.of_decoded(batch, pixels, starts)
            starts += len(batch.pixels)

    def whole(self, location: Location) -> np.ndarray:
        return _read(self.tiling, [location]).pixels[0]

    def _decoded(self, found: Sequence[Location]) -> Iterator[decode.Decoded]:
        def block(location: Location) -> Any:
            slide, cell = _place(self.tiling, location)
            return id(slide), *(cell // _TOGETHER)

        blocks = (list(tiles) for _, tiles in itertools.groupby(found, block))
        return parallel.in_threads(functools.partial(_read, self.tiling), blocks)


def _require_fit(
    slide: Slide, regions: Sequence[Any], location: Location, label: str, labels: pd.Series
) -> None:
    for region in regions:
        left, top, right, bottom = region.area.bounds
        if left >= slide.width or top >= slide.height or right <= 0 or bottom <= 0:
            raise UserError(
                f"A region lies outside {location.id}, which is {slide.width}x{slide.height} "
                "pixels. Its annotations may be of another slide, or of another scale."
            )
    healthy = classes.healthy(labels.unique())
    if healthy and label not in ("", *healthy) and not regions:
        raise UserError(f"{location.id} is labelled {label}, but no region is drawn on it.")


_opened = functools.lru_cache(maxsize=4)(Slide)


def _place(tiling: Tiling, tile: Location) -> tuple[Slide, np.ndarray]:
    """Its slide, and its cell's row and column."""
    parts = _TILE.fullmatch(tile.id)
    assert parts
    slide = _opened(tile._replace(id=parts[1]), tiling)
    return slide, np.rint(np.array([int(parts[3]), int(parts[2])]) / slide.tile_side).astype(int)


def _read(tiling: Tiling, tiles: Sequence[Location]) -> decode.Decoded:
    places = [_place(tiling, tile) for tile in tiles]
    slide, count = places[0][0], len(tiles)
    pixels = slide.read_block(np.array([cell for _, cell in places]))
    fingerprints = np.array(copies.fingerprints(pixels), np.uint64)
    sizes, levels = np.tile(pixels.shape[1:3], (count, 1)), np.full(count, slide.brightest)
    lossy, patients = np.zeros(count, bool), np.full(count, slide.patient, np.uint64)
    digests = decode.digests_of(pixels)
    return decode.Decoded(pixels, digests, fingerprints, levels, lossy, sizes, patients, {})
