"""A large image or whole slide as tiles of tissue, read at the model's resolution.

Square cells, one stride wide, cover the image. A tile is what the model sees around one cell.
"""

import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from engine import parallel
from engine.data.files import Location
from engine.data.pixels import decode, pyramids, tissue
from engine.data.pixels.problems import Unreadable
from engine.errors import UserError, some

NO_TISSUE = "no tissue"
_SAME_SCALE = 0.04  # scanners of one magnification differ by about this much


@dataclass(frozen=True)
class Tiling:
    pixels: decode.PixelFormat
    microns_per_pixel: float
    image_microns_per_pixel: float
    labelled_centre: int
    stride: int
    skip_edges: bool  # of the image and of its tissue, with every slide at the exact resolution
    cache_dir: str


def common_resolution(locations: Sequence[Location], tiling: Tiling) -> float:
    """The microns per pixel at which a run should read these files; 0 if none states any."""

    def stated(location: Location) -> float:
        try:
            return pyramids.stated_resolution(location, tiling.cache_dir)
        except Unreadable:
            return math.nan  # cutting its tiles will say why

    readable = [location for location in locations if location.size]
    found = list(parallel.in_threads(stated, readable))
    if not any(microns > 0 for microns in found):
        return 0.0
    silent = [location.id for location, microns in zip(readable, found, strict=True) if not microns]
    known = [microns or tiling.image_microns_per_pixel for microns in found if microns >= 0]
    common = statistics.median_high(filter(None, known))
    if silent and not tiling.image_microns_per_pixel:
        raise UserError(
            f"Some images state their resolution (typically {common:g} microns per pixel), but "
            f"{some(silent)} state none. Give theirs with --image_microns_per_pixel."
        )
    return common


class Slide:
    """Coordinates are pixels of the file's full resolution."""

    def __init__(self, location: Location, tiling: Tiling) -> None:
        self._form, self._skip_edges = tiling.pixels, tiling.skip_edges
        if self._form.shape[0] != self._form.shape[1]:
            raise Unreadable("needs tiles, which are square, and this model has an --image_width")
        self._pyramid = pyramids.open_pyramid(location, tiling.cache_dir, self._form.window)
        self.width, self.height = self._pyramid.width, self._pyramid.height
        self.origin, self.patient = self._pyramid.origin, self._pyramid.patient
        self.microns_per_pixel = self._pyramid.microns_per_pixel or tiling.image_microns_per_pixel
        zoom, size = _zoom(self.microns_per_pixel, tiling), self._form.image_size
        self._stride = tiling.stride or tiling.labelled_centre or size
        self._margin = (size - self._stride) // 2
        self.tile_side = self._stride * zoom  # of its cell
        self._extent = np.array([int(side / zoom + 1e-6) for side in (self.height, self.width)])
        if self._extent.min() < size:
            raise Unreadable(f"is {self.width}x{self.height} pixels, smaller than one tile")
        whole = math.floor if tiling.skip_edges else math.ceil
        self.rows, self.columns = (max(1, whole(side / self._stride)) for side in self._extent)

    @property
    def brightest(self) -> float:
        """In the file's own numbers, and not moved by a hot pixel. 0 for eight bits."""
        return self._pyramid.survey.brightest

    @property
    def fingerprint(self) -> int:
        """The same for any tiling, and for flipped and turned copies."""
        return self._pyramid.survey.fingerprint

    @functools.cached_property
    def thumbnail(self) -> np.ndarray:
        """uint8 [H, W, 3], put together from regions, since a slide may have no small level."""
        shrink = max(1.0, max(self.width, self.height) / pyramids.THUMBNAIL_SIDE)
        height, width = (max(1, round(side / shrink)) for side in (self.height, self.width))
        thumbnail = np.empty((height, width, 3), np.uint8)
        step = max(1, int(pyramids.REGION_SIDE * self._level(shrink)[1] / shrink))

        def fill(corner: tuple[int, int]) -> None:
            part = thumbnail[corner[0] : corner[0] + step, corner[1] : corner[1] + step]
            part[:] = self._region(corner[1] * shrink, corner[0] * shrink, shrink, part.shape[:2])

        corners = [(y, x) for y in range(0, height, step) for x in range(0, width, step)]
        list(parallel.in_threads(fill, corners))
        return thumbnail

    @functools.cached_property
    def _blocks(self) -> list[np.ndarray]:
        """The (row, column) of cells with tissue, in square blocks that are read together."""
        side = self.thumbnail.shape[1] / self.width * self.tile_side
        grid = (self.rows, self.columns)
        cells = np.argwhere(tissue.cells_with_tissue(self.thumbnail, side, grid, self._skip_edges))
        if self._skip_edges:
            corners = cells * self._stride - self._margin
            inside = (corners >= 0) & (corners + self._form.image_size <= self._extent)
            cells = cells[inside.all(axis=1)]
        if not len(cells):
            raise Unreadable(NO_TISSUE)
        source_side = self.tile_side / self._level(self.tile_side / self._stride)[1]
        blocks = cells // max(1, int(pyramids.REGION_SIDE / source_side)) @ (self.columns, 1)
        order = np.argsort(blocks, kind="stable")
        return np.split(cells[order], np.flatnonzero(np.diff(blocks[order])) + 1)

    @functools.cached_property
    def cells(self) -> np.ndarray:
        """int [T, 2]: the row and column of each tile's cell, in the order of `tiles`."""
        return np.concatenate(self._blocks)

    @functools.cached_property
    def boxes(self) -> np.ndarray:
        """int [T, 4]: the left, top, right and bottom of each tile's cell."""
        places = self.cells[:, ::-1]
        edges = np.rint(np.hstack([places, places + 1]) * self.tile_side).astype(int)
        return np.minimum(edges, (self.width, self.height) * 2)

    @property
    def corners(self) -> np.ndarray:
        """int [T, 2]: the left and top of each whole tile."""
        return self.boxes[:, :2] - round(self._margin * self.tile_side / self._stride)

    def tile(self, position: int) -> np.ndarray:
        return self.read_block(self.cells[[position]])[0]

    def tiles(self) -> Iterator[np.ndarray]:
        """uint8 [n, H, W, C] at a time, read ahead of the caller."""
        # Overlapping tiles outweigh their region many times, so only a few are cut ahead.
        read = zip(self._blocks, parallel.in_threads(self._windows, self._blocks), strict=True)
        cuts = (
            (windows, places)
            for cells, windows in read
            for places in np.array_split(cells - cells.min(0), -(-len(cells) // self._form.chunk))
        )
        return parallel.in_threads(lambda cut: _cut(*cut), cuts)

    def read_block(self, cells: np.ndarray) -> np.ndarray:
        """The tiles at `cells` [n, 2], from one read of the rectangle around them."""
        return _cut(self._windows(cells), cells - cells.min(axis=0))

    def _windows(self, cells: np.ndarray) -> np.ndarray:
        """[rows, columns, H, W, C]: a view of every tile in the rectangle around `cells`."""
        starts, ends = (pick(cells, 0) * self._stride - self._margin for pick in (np.min, np.max))
        rows, columns = map(_mirrored, starts, ends + self._form.image_size, self._extent)
        top, left = (places.min() / self._stride * self.tile_side for places in (rows, columns))
        shape = (int(np.ptp(rows)) + 1, int(np.ptp(columns)) + 1)
        region = self._region(left, top, self.tile_side / self._stride, shape)
        if self._form.channels == 1:
            region = cv2.cvtColor(region, cv2.COLOR_RGB2GRAY)[..., None]
        if starts.min() < 0 or (ends + self._form.image_size > self._extent).any():
            region = region.take(rows - rows.min(), 0).take(columns - columns.min(), 1)
        windows = np.lib.stride_tricks.sliding_window_view(region, self._form.shape)
        return windows[:: self._stride, :: self._stride, 0]

    def _level(self, shrink: float) -> tuple[int, float]:
        """The level to read, and how much it is shrunk itself."""
        full_only = self._skip_edges and self._pyramid.is_ome  # what such runs were trained on
        level = 0 if full_only else self._pyramid.level(shrink)
        return level, self._pyramid.shrinks[level]

    def _region(self, x: float, y: float, shrink: float, shape: tuple[int, ...]) -> np.ndarray:
        level, level_shrink = self._level(shrink)
        height, width = (max(1, round(side * shrink / level_shrink)) for side in shape)
        raw = self._pyramid.read(level, int(x), int(y), width, height)
        region = self._pyramid.to_uint8(raw, self._form.bit_depth)
        if region.shape[:2] == shape:
            return region
        return cv2.resize(region, shape[::-1], interpolation=cv2.INTER_AREA)


def _zoom(microns_per_pixel: float, tiling: Tiling) -> float:
    """The file's pixels across one of the model's."""
    if not tiling.microns_per_pixel:
        return 1
    if not microns_per_pixel:
        raise Unreadable(
            f"states no resolution, and the model works at {tiling.microns_per_pixel:g} microns "
            "per pixel; give the image's with --image_microns_per_pixel"
        )
    zoom = tiling.microns_per_pixel / microns_per_pixel
    return 1 if abs(zoom - 1) < _SAME_SCALE and not tiling.skip_edges else zoom


def _mirrored(start: int, end: int, length: int) -> np.ndarray:
    """range(start, end), reflected into range(length)."""
    places = np.arange(start, end) % (2 * length)
    return np.minimum(places, 2 * length - 1 - places)


def _cut(windows: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(windows[places[:, 0], places[:, 1]])
