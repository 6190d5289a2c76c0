"""Regions of a large image at several sizes, from whichever library reads its file right."""

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cv2
import numpy as np
import xxhash

from engine import parallel
from engine.data import files
from engine.data.files import Location
from engine.data.pixels import decode, depth
from engine.data.pixels.picture import NOT_DICOM
from engine.data.pixels.problems import MAX_PIXELS, Unreadable

THUMBNAIL_SIDE = 2048
REGION_SIDE = 1024  # pixels read at once; memory depends on this, not on the slide
_TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".svs")


class Survey(NamedTuple):
    brightest: float
    fingerprint: int


@dataclass(frozen=True)
class Pyramid:
    width: int
    height: int
    microns_per_pixel: float  # as the file states it, or 0
    shrinks: list[float]  # how much smaller each level is, from 1 upwards
    # From a level, x and y at level 0, and a width and height, to [H, W, 3] of the file's type.
    read: Callable[[int, int, int, int, int], np.ndarray]
    bit_depth: int = 0  # if it is known without a survey
    origin: tuple[int, int] = (0, 0)  # x and y of the scanned area
    is_ome: bool = False
    patient: int = NOT_DICOM

    def level(self, shrink: float) -> int:
        """The smallest level that is sharp enough."""
        return max(0, bisect.bisect(self.shrinks, shrink * 1.05) - 1)

    @functools.cached_property
    def survey(self) -> Survey:
        """From the thumbnail's level. Flips and turns only reverse or swap the sums of lines."""
        level = self.level(max(self.width, self.height) / THUMBNAIL_SIDE)
        shrink = self.shrinks[level]
        height, width = int(self.height / shrink), int(self.width / shrink)

        def look(corner: tuple[int, int]) -> tuple[Any, ...]:
            y, x = corner
            size = min(REGION_SIDE, width - x), min(REGION_SIDE, height - y)
            region = self.read(level, round(x * shrink), round(y * shrink), *size)
            numbers = region if region.dtype == np.uint8 else region.astype(np.float32)
            sums = (cv2.reduce(numbers, axis, cv2.REDUCE_SUM, dtype=cv2.CV_64F) for axis in (1, 0))
            return y, x, depth.brightest(region), *(lines.reshape(-1, 3) for lines in sums)

        rows, columns, brightest = np.zeros((height, 3)), np.zeros((width, 3)), 0.0
        corners = itertools.product(range(0, height, REGION_SIDE), range(0, width, REGION_SIDE))
        for y, x, peak, down, across in parallel.in_threads(look, corners):
            rows[y : y + len(down)] += down
            columns[x : x + len(across)] += across
            brightest = max(brightest, peak)
        upright = sorted(min(sums.tobytes(), sums[::-1].tobytes()) for sums in (rows, columns))
        return Survey(brightest, xxhash.xxh3_64_intdigest(b"".join(upright)))

    def to_uint8(self, region: np.ndarray, bit_depth: int) -> np.ndarray:
        """On one scale for all regions, where `depth.to_uint8` would fit one to each."""
        if region.dtype == np.uint8:
            return region
        if region.dtype.kind != "f":
            known = bit_depth if bit_depth >= 8 else self.bit_depth
            return depth.to_uint8(region, known or _bits_for(self.survey.brightest))
        peak = self.survey.brightest
        white = 1 if peak <= 2 else 2 ** (bit_depth if bit_depth > 1 else _bits_for(peak)) - 1
        return depth.to_uint8(region / white, 1)


def _bits_for(brightest: float) -> int:
    return max(8, 2 * math.ceil(int(brightest).bit_length() / 2))


def open_pyramid(location: Location, cache_dir: str, window: str = "") -> Pyramid:
    with _opened(location, cache_dir) as (slide, tiff, microns):
        if slide:
            return _from_openslide(slide, microns)
        if tiff and (tiff.pages.first.is_tiled or _is_large(tiff)):
            return _from_tiff(tiff, microns)
    whole = decode.read(location, window)
    return replace(_from_image(whole.pixels, microns), patient=whole.patient)


def is_slide(location: Location, size: int, cache: str) -> bool:
    """Whether it has a slide's format, or is a TIFF from a microscope that is many tiles large."""
    if location.id.lower().endswith(decode.SLIDE_SUFFIXES):
        return True
    with contextlib.suppress(Unreadable), _opened(location, cache) as (_, tiff, microns):
        if page := tiff and tiff.pages.first:
            return (
                bool(microns or page.is_tiled) and min(page.imagelength, page.imagewidth) > 2 * size
            )
    return False


def stated_resolution(location: Location, cache_dir: str) -> float:
    """Microns per pixel by the file's header alone, or 0."""
    with _opened(location, cache_dir) as (_, _, microns):
        return microns


@contextlib.contextmanager
def _opened(location: Location, cache_dir: str) -> Iterator[tuple[Any, Any, float]]:
    """The file as an OpenSlide and as a TiffFile, where those can read it, and its resolution."""
    name = location.id.lower()
    is_slide, is_tiff = name.endswith(decode.SLIDE_SUFFIXES), name.endswith(_TIFF_SUFFIXES)
    if not location.is_whole_file or not (is_slide or is_tiff):
        yield None, None, 0.0
        return
    import openslide

    from engine.data.pixels import tiff_regions

    path = files.local_path(location, cache_dir)
    with _naming_damage(), tiff_regions.opened(path) as tiff:
        slide, microns = None, tiff_regions.resolution(tiff) if tiff else 0.0
        if (is_slide or openslide.OpenSlide.detect_format(path)) and (not tiff or _is_plain(tiff)):
            slide = openslide.OpenSlide(path)
            microns = float(slide.properties.get("openslide.mpp-x", 0))
        # Editors stamp 72 or 300 dpi on any TIFF, which says nothing about the microscope.
        yield slide, tiff, microns if 0 < microns < 20 else 0.0


@contextlib.contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # parsers and codecs have no error in common
        raise Unreadable(f"the slide is damaged ({error})") from None


def _is_plain(tiff: Any) -> bool:
    """OpenSlide keeps eight bits of the first page, and takes any further band for alpha."""
    page = tiff.pages.first
    if tiff.is_ome or page.bitspersample > 8 or 0 in page.extrasamples:
        return False
    return not ((tiff.is_imagej or tiff.is_shaped) and "C" in tiff.series[0].axes)


def _is_large(tiff: Any) -> bool:
    page = tiff.pages.first
    pixels = page.imagewidth * page.imagelength
    return tiff.filehandle.size > decode.MAX_FILE_BYTES or pixels > MAX_PIXELS


def _from_openslide(slide: Any, microns: float) -> Pyramid:
    def read(level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        with _naming_damage():
            rgba = np.asarray(slide.read_region((x, y), level, (width, height)))
        region = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
        if rgba[..., 3].min() == 0:
            region[rgba[..., 3] == 0] = 255  # areas that were not scanned are glass
        return region

    width, height = slide.dimensions
    x, y = (int(slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
    return Pyramid(width, height, microns, list(slide.level_downsamples), read, origin=(x, y))


def _from_tiff(tiff: Any, microns: float) -> Pyramid:
    from engine.data.pixels import tiff_regions

    levels = tiff_regions.levels(tiff)
    width, height = levels[0].width, levels[0].height
    shrinks = [(width / level.width + height / level.height) / 2 for level in levels]

    def read(level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        left, top = (round(place / shrinks[level]) for place in (x, y))
        with _naming_damage():
            return levels[level].read(left, top, width, height)

    bits = tiff_regions.bit_depth(tiff)
    return Pyramid(width, height, microns, shrinks, read, bits, is_ome=tiff.is_ome)


def _from_image(image: np.ndarray, microns: float) -> Pyramid:
    """It keeps the scale that it has when it is taken whole."""
    height, width = image.shape[:2]
    colours = np.broadcast_to(image, (height, width, 3))
    bits = _bits_for(image.max()) if image.dtype == np.uint16 else 0
    return Pyramid(
        width, height, microns, [1], lambda _, x, y, w, h: colours[y : y + h, x : x + w], bits
    )
