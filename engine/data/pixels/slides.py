"""A large image or whole slide as tiles of tissue, read at the model's resolution."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from engine import parallel
from engine.data import files
from engine.data.files import Location
from engine.data.pixels import decode
from engine.errors import UserError

NO_TISSUE = "no tissue"
_LEAST_TISSUE = 0.25  # of a tile's area
_THUMBNAIL_SIDE = 2048
_REGION_SIDE = 1024  # pixels read at once; memory depends on this, not on the slide


@dataclass(frozen=True)
class Tiling:
    pixels: decode.PixelFormat
    microns_per_pixel: float
    image_microns_per_pixel: float
    labelled_centre: int
    stride: int
    skip_edges: bool
    cache_dir: str


def tissue_mask(image: np.ndarray) -> np.ndarray:
    """bool [H, W] for uint8 [H, W, 3].

    The thresholds are fixed: one fitted to the image would find tissue on blank glass.
    """
    darkest, brightest = image.min(axis=2), image.max(axis=2)
    coloured = brightest - darkest
    pale_eosin = np.minimum(image[..., 0], image[..., 2]) > image[..., 1].astype(np.int16) + 10
    stained = (coloured > 12) & (darkest < 220) | pale_eosin
    mask = (stained if coloured.any() else (darkest > 10) & (darkest < 210)).astype(np.uint8)
    return cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((7, 7), np.uint8)).astype(bool)


class Slide:
    """Coordinates are pixels of the file's full resolution."""

    def __init__(self, location: Location, tiling: Tiling) -> None:
        self._form = tiling.pixels
        self._pyramid = _open_pyramid(location, tiling.cache_dir)
        stated = 0.0
        if self._pyramid:
            self.width, self.height = self._pyramid.dimensions
            stated = float(self._pyramid.properties.get("openslide.mpp-x", 0))
        else:
            self._image = decode.read_image(location, tiling.pixels.bit_depth)
            self.height, self.width = self._image.shape[:2]
        # Editors stamp 72 or 300 dpi on any TIFF, which says nothing about the microscope.
        self.microns_per_pixel = stated if 0 < stated < 20 else tiling.image_microns_per_pixel
        if tiling.microns_per_pixel and not self.microns_per_pixel:
            raise UserError(
                f"{location.id} states no resolution, and the model works at "
                f"{tiling.microns_per_pixel} microns per pixel. "
                "Give the image's with --image_microns_per_pixel."
            )
        zoom = tiling.microns_per_pixel / self.microns_per_pixel if tiling.microns_per_pixel else 1
        self.tile_side = tiling.pixels.image_size * zoom
        self.rows, self.columns = (int(side / self.tile_side) for side in (self.height, self.width))
        if not self.rows or not self.columns:
            raise decode.Unreadable(f"is {self.width}x{self.height} pixels, smaller than one tile")

    @functools.cached_property
    def thumbnail(self) -> np.ndarray:
        """uint8 [H, W, 3], put together from regions, since a slide may have no small level."""
        shrink = max(1.0, max(self.width, self.height) / _THUMBNAIL_SIDE)
        height, width = (max(1, round(side / shrink)) for side in (self.height, self.width))
        thumbnail = np.empty((height, width, 3), np.uint8)
        step = max(1, int(_REGION_SIDE * self._level(shrink)[1] / shrink))

        def fill(corner: tuple[int, int]) -> None:
            part = thumbnail[corner[0] : corner[0] + step, corner[1] : corner[1] + step]
            part[:] = self._region(corner[1] * shrink, corner[0] * shrink, shrink, part.shape[:2])

        corners = [(y, x) for y in range(0, height, step) for x in range(0, width, step)]
        list(parallel.in_threads(fill, corners))
        return thumbnail

    @functools.cached_property
    def _blocks(self) -> list[np.ndarray]:
        """The (row, column) of tiles with tissue, in square blocks that are read together."""
        mask = tissue_mask(self.thumbnail).astype(np.float32)
        scale = mask.shape[1] / self.width * self.tile_side
        tiled = mask[: math.ceil(self.rows * scale), : math.ceil(self.columns * scale)]
        share = cv2.resize(tiled, (self.columns, self.rows), interpolation=cv2.INTER_AREA)
        cells = np.argwhere(share >= _LEAST_TISSUE)
        if not len(cells):
            raise decode.Unreadable(NO_TISSUE)
        source_side = self.tile_side / self._level(self.tile_side / self._form.image_size)[1]
        blocks = cells // max(1, int(_REGION_SIDE / source_side)) @ (self.columns, 1)
        order = np.argsort(blocks, kind="stable")
        return np.split(cells[order], np.flatnonzero(np.diff(blocks[order])) + 1)

    @property
    def cells(self) -> np.ndarray:
        """int [T, 2]: the row and column of each tile, in the order of `tiles`."""
        return np.concatenate(self._blocks)

    def tiles(self) -> Iterator[np.ndarray]:
        """uint8 [n, H, W, C] at a time, read ahead of the caller."""
        return parallel.in_threads(self.read_block, self._blocks)

    def read_block(self, cells: np.ndarray) -> np.ndarray:
        """The tiles at `cells` [n, 2], from one read of the rectangle around them."""
        size, first = self._form.image_size, cells.min(axis=0)
        rows, columns = cells.max(axis=0) - first + 1
        top, left = first * self.tile_side
        region = self._region(left, top, self.tile_side / size, (rows * size, columns * size))
        if self._form.channels == 1:
            region = cv2.cvtColor(region, cv2.COLOR_RGB2GRAY)
        row, column = (cells - first).T
        return np.ascontiguousarray(region.reshape(rows, size, columns, size, -1)[row, :, column])

    def _level(self, shrink: float) -> tuple[int, float]:
        """The smallest level that is sharp enough, and how much it is shrunk itself."""
        if not self._pyramid:
            return 0, 1.0
        level = self._pyramid.get_best_level_for_downsample(shrink * 1.05)
        return level, self._pyramid.level_downsamples[level]

    def _region(self, x: float, y: float, shrink: float, shape: tuple[int, ...]) -> np.ndarray:
        level, level_shrink = self._level(shrink)
        height, width = (max(1, round(side * shrink / level_shrink)) for side in shape)
        left, top = int(x), int(y)
        if self._pyramid:
            with _naming_damage():
                rgba = np.asarray(self._pyramid.read_region((left, top), level, (width, height)))
            region = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
            if rgba[..., 3].min() == 0:
                region[rgba[..., 3] == 0] = 255  # areas that were not scanned are glass
        else:
            region = self._image[top : top + height, left : left + width]
        if region.shape[:2] == shape:
            return region
        return cv2.resize(region, shape[::-1], interpolation=cv2.INTER_AREA)


def _open_pyramid(location: Location, cache_dir: str) -> Any:
    """An OpenSlide, or None for an ordinary image."""
    name = location.id.lower()
    if location.kind not in ("file", "zip") or not name.endswith(
        (*decode.SLIDE_SUFFIXES, ".tif", ".tiff")
    ):
        return None
    import openslide

    path = files.local_path(location, cache_dir)
    if name.endswith(decode.SLIDE_SUFFIXES) or openslide.OpenSlide.detect_format(path):
        with _naming_damage():
            return openslide.OpenSlide(path)
    return None


@contextlib.contextmanager
def _naming_damage() -> Iterator[None]:
    import openslide

    try:
        yield
    except openslide.OpenSlideError as error:
        raise decode.Unreadable(f"the slide is damaged ({error})") from None
