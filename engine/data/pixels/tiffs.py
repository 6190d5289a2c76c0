"""TIFFs of any layout: planes, palettes, inks, alpha, extra bands, channels, floats and turns."""

import io
import logging
import math

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from engine.data.pixels.problems import MAX_PIXELS, TOO_LARGE, NeedsTiles, Unreadable

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # we name each problem

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_KNOWN = (*_GREY, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED)
_MOST_BANDS = 16  # a stack of pages this narrow is one array [H, W, bands] that was saved as it is


def read(encoded: bytes) -> np.ndarray | None:
    """[H, W, 3], or None for a colour space that tifffile does not convert, as YCbCr or Lab."""
    try:
        # Without _multifile=False, an OME header could make tifffile open other files.
        with tifffile.TiffFile(io.BytesIO(encoded), _multifile=False) as tiff:
            page = tiff.pages.first
            if page.imagelength * page.imagewidth > MAX_PIXELS or page.size > 4 * MAX_PIXELS:
                raise NeedsTiles(TOO_LARGE)
            if page.photometric not in _KNOWN:
                return None
            return _upright(_colours(_bands(tiff), page), page.tags.valueof("Orientation", 1))
    except (Unreadable, MemoryError):
        raise
    except Exception as error:  # each codec has its own, and a bad header can cause any
        raise Unreadable(f"damaged, or a kind of TIFF that is not supported ({error})") from None


def _bands(tiff: tifffile.TiffFile) -> np.ndarray:
    """[H, W, bands] of the first picture, whose channels may each have a page."""
    page = tiff.pages.first
    if page.samplesperpixel == 1 and (tiff.is_ome or tiff.is_imagej or tiff.is_shaped):
        series = tiff.series[0]
        if series.axes == "QYX" and series.shape[2] <= _MOST_BANDS < min(series.shape[:2]):
            _require_a_reading(series.shape[2])
            return series.asarray()
        if "C" in series.axes[:-2] and page.photometric in _GREY:
            _require_a_reading(series.sizes["channel"])
            pages = np.arange(math.prod(series.shape[:-2])).reshape(series.shape[:-2])
            channels = pages[tuple(slice(None) if axis == "C" else 0 for axis in series.axes[:-2])]
            return np.dstack([series.asarray(key=number) for number in channels.tolist()])
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, H, W, samples]
    return planes[0] if len(planes) == 1 else np.dstack(tuple(planes))


def _require_a_reading(bands: int) -> None:
    if bands > 3:
        raise Unreadable(f"has {bands} bands that are not RGB; save the one to three that matter")


def _colours(bands: np.ndarray, page: tifffile.TiffPage) -> np.ndarray:
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = np.asarray(page.colormap).T
        return (palette >> 8 * (palette.max() > 255)).astype(np.uint8).take(bands[..., 0], axis=0)
    top = 1 if bands.dtype.kind == "f" else 2**page.bitspersample - 1
    if page.bitspersample < 8:
        bands, top = bands.astype(np.uint8) * np.uint8(255 // top), 255
    bands = _without_alpha(bands, page.extrasamples, top)
    if page.photometric == PHOTOMETRIC.SEPARATED:
        light = top - bands.astype(np.float64)
        return (light[..., :3] * light[..., 3, None] / top).astype(bands.dtype)
    if page.photometric == PHOTOMETRIC.RGB:
        return bands[..., :3]
    _require_a_reading(bands.shape[2])
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        bands = top - bands
    if bands.shape[2] == 2:  # two stains, as red and green
        return np.pad(bands, ((0, 0), (0, 0), (0, 1)))
    return np.broadcast_to(bands, (*bands.shape[:2], 3))


def _without_alpha(bands: np.ndarray, extras: tuple[int, ...], top: int) -> np.ndarray:
    first = bands.shape[2] - len(extras)
    alphas = [first + n for n, extra in enumerate(extras) if extra != EXTRASAMPLE.UNSPECIFIED]
    colours = np.delete(bands, alphas, axis=2) if alphas else bands
    if EXTRASAMPLE.ASSOCALPHA not in extras or first == 1:  # libtiff leaves grey as it is, too
        return colours
    alpha = bands[..., first + extras.index(EXTRASAMPLE.ASSOCALPHA), None]
    whole = colours * np.float32(top) / np.where(alpha > 0, alpha, np.float32(np.inf))
    return whole if top == 1 else np.minimum(whole + 0.5, top).astype(bands.dtype)


def _upright(image: np.ndarray, orientation: int) -> np.ndarray:
    turned = image.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else image
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(turned[::down, ::across])
