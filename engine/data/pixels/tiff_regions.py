"""Regions of the TIFFs that OpenSlide misreads: OME, channel planes, and more than eight bits."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from engine.data.pixels import tiffs

_MICRONS = {"pm": 1e-6, "nm": 1e-3, "µm": 1, "um": 1, "micron": 1, "mm": 1e3, "cm": 1e4, "m": 1e6}
_TAG_MICRONS = {2: 25_400, 3: 1e4}  # in an inch and a centimetre
_KEPT_BYTES = 2**27  # of decoded tiles or strips, which neighbouring regions share


def opened(path: Path) -> contextlib.AbstractContextManager[tifffile.TiffFile | None]:
    with path.open("rb") as file:
        is_tiff = file.read(2) in (b"II", b"MM")
    # Without _multifile=False, an OME header could make tifffile open other files.
    return tifffile.TiffFile(path, _multifile=False) if is_tiff else contextlib.nullcontext()


def levels(tiff: Any) -> list["Level"]:
    """Of the largest image in the file, since others are labels and overviews."""
    series = max(tiff.series, key=lambda s: s.keyframe.imagewidth * s.keyframe.imagelength)
    return [Level(level) for level in series.levels]


class Level:
    """One size of the image, in its first focal plane and at its first time point."""

    def __init__(self, series: Any) -> None:
        key = self._key = series.keyframe
        planes, _, self.height, self.width, self._samples = key.shaped
        tile = (key.tilelength, key.tilewidth)
        self._chunk = tile if key.is_tiled else (key.rowsperstrip, self.width)
        self._across = math.ceil(self.width / self._chunk[1])
        per_plane = self._across * math.ceil(self.height / self._chunk[0]) * key.imagedepth
        pages = _channel_pages(series)
        # A plane holds one band or all. It is a page, and the number of its first chunk there.
        self._planes = [(page, n * per_plane) for page in pages for n in range(planes)]
        chunk_bytes = math.prod(self._chunk) * self._samples * key.dtype.itemsize
        kept = functools.lru_cache(max(len(self._planes), _KEPT_BYTES // chunk_bytes))
        self._decoded = kept(functools.partial(_decoded, series.parent.filehandle.path, key.decode))

    def read(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        """[H, W, 3], cut short at the image's edge."""
        left, top = min(left, self.width - 1), min(top, self.height - 1)
        right, bottom = min(left + width, self.width), min(top + height, self.height)
        (down, across), samples = self._chunk, self._samples
        bands = np.zeros((bottom - top, right - left, len(self._planes) * samples), self._key.dtype)
        for y, x, (number, (page, first)) in itertools.product(
            range(top - top % down, bottom, down),
            range(left - left % across, right, across),
            enumerate(self._planes),
        ):
            chunk = self._decoded(page, first + y // down * self._across + x // across)
            part = chunk[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
            corner = bands[max(y - top, 0) :, max(x - left, 0) :, number * samples :]
            corner[: part.shape[0], : part.shape[1], :samples] = part
        return np.ascontiguousarray(tiffs._colours(bands, self._key))


def _channel_pages(series: Any) -> list[Any]:
    outer = series.axes[: -len(series.keyframe.axes)]
    if "C" not in outer or series.keyframe.samplesperpixel > 1:
        return [series[0]]
    axis = outer.index("C")
    apart = math.prod(series.shape[axis + 1 : len(outer)])
    return [series[channel * apart] for channel in range(series.shape[axis])]


def _decoded(path: str, decode: Callable[..., Any], page: Any, number: int) -> np.ndarray:
    """A tile or strip, [H, W, samples]."""
    key, size = page.keyframe, page.databytecounts[number]
    with open(path, "rb") as file:  # its own, so that threads need no lock
        file.seek(page.dataoffsets[number])
        data = file.read(size)
    if len(data) < size:
        raise EOFError("it is cut short")
    tables = {"jpegtables": page.jpegtables, "jpegheader": key.jpegheader}
    chunk, _, shape = decode(data or None, number, **tables)
    if chunk is None:  # not scanned, which in a colour slide means glass
        return np.full(shape[1:], 255 * (key.dtype == np.uint8 and key.photometric > 1), key.dtype)
    return chunk[0]


def resolution(tiff: Any) -> float:
    """Microns per pixel, or 0."""
    ome = _ome_pixels(tiff)
    if "PhysicalSizeX" in ome:
        return float(ome["PhysicalSizeX"]) * _MICRONS.get(ome.get("PhysicalSizeXUnit", "µm"), 0)
    page, imagej_unit = tiff.pages.first, (tiff.imagej_metadata or {}).get("unit", "")
    unit = _TAG_MICRONS.get(page.resolutionunit) or _MICRONS.get(imagej_unit, 0)
    pixels, units = page.tags.valueof("XResolution", (0, 0))[:2]
    return unit * units / pixels if pixels else 0.0


def bit_depth(tiff: Any) -> int:
    """The bits in use, if the file says that they are fewer than its numbers have; else 0."""
    page = tiff.pages.first
    stated = int(_ome_pixels(tiff).get("SignificantBits", page.bitspersample))
    return stated if 8 <= stated < 8 * page.dtype.itemsize else 0


def _ome_pixels(tiff: Any) -> dict[str, str]:
    images = (
        ElementTree.fromstring(tiff.ome_metadata).findall(".//{*}Pixels") if tiff.is_ome else []
    )
    described = [image.attrib for image in images]
    return max(described, key=lambda image: int(image["SizeX"]) * int(image["SizeY"]), default={})
