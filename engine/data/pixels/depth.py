"""Which value is white in an image of more than 8 bits. One `bit_depth` serves a whole run."""

import math

import cv2
import numpy as np
from numpy.typing import ArrayLike

from engine.data.pixels.problems import Unreadable
from engine.errors import UserError

_UNIT_TOP = 2  # floats up to here mean 0..1, and overshot it when they were resized or sharpened
_UNDERSHOOT = 0.25  # of the brightest pixel; anything lower has had its mean taken away
_CLEARLY_LEVELS = 16  # floats from here on count levels, as integers do
_TOO_DARK = 1 / 32  # of white, which leaves eight levels


def brightest(image: np.ndarray) -> float:
    """A maximum that a hot pixel does not move; 0 for an 8-bit image, and else 255 at least if
    its pixels are integers, which need no stretching below that."""
    if image.dtype in (np.uint8, np.bool_):
        return 0
    exact = image if image.dtype == np.uint16 else image.astype(np.float32, copy=False)
    level = float(cv2.medianBlur(exact, 3).max())
    return level if image.dtype.kind == "f" else max(level, 255)


def fitted_depth(levels: ArrayLike) -> int:
    """The fewest bits that hold 99 in 100 of the images with these `brightest` levels.

    It is 0 if all have 8 bits, and 1 for floats from 0 to 1.
    """
    deep = np.asarray(levels)[np.greater(levels, 0)]
    if not len(deep):
        return 0
    level = float(np.quantile(deep, 0.99, method="higher"))
    if level < _TOO_DARK or level >= 2**32:
        raise UserError(
            f"The images' brightest pixels are about {level:.2g}, so they would be all "
            f"{'black' if level < 1 else 'white'}. Scale them to 0..1, or to 8 or 16 bits."
        )
    return 1 if level <= _UNIT_TOP else max(2, int(level).bit_length())


def to_uint8(image: np.ndarray, bit_depth: int, provisional: bool = False) -> np.ndarray:
    """White is the top of `bit_depth` bits, and brighter pixels clip. 8-bit images are kept.

    With no depth, white is the top of the fewest of 8, 10, 12... bits that hold the image, or 1
    for floats near 0..1. Floats between the two are refused, unless the reading is `provisional`.
    """
    if image.dtype == np.uint8:
        return image
    darkest, top = float(image.min()), float(image.max())
    floats = image.dtype.kind == "f"
    if not (math.isfinite(top) and darkest >= (-_UNDERSHOOT * top if floats else 0)):
        raise Unreadable("has negative or non-finite pixels; scale it to 0..1, or to 8 or 16 bits")
    if floats:
        white = _white_of_floats(image, top, bit_depth, provisional)
    else:  # a depth below 8 was fitted to floats, and says nothing about integers
        white = 1 if image.dtype == bool else _white(top, bit_depth if bit_depth >= 8 else 0)
    return np.rint(np.clip(image * np.float32(255 / white), 0, 255)).astype(np.uint8)


def _white(top: float, bit_depth: int) -> int:
    return 2 ** (bit_depth or max(8, 2 * math.ceil(int(top).bit_length() / 2))) - 1


def _white_of_floats(image: np.ndarray, top: float, bit_depth: int, provisional: bool) -> int:
    if bit_depth >= 8 and 0 < top <= _UNIT_TOP:
        raise Unreadable(
            f"has floats up to {top:.2g}, so white may be 1 or this run's {2**bit_depth - 1:,}; "
            "give it as integers on the run's scale"
        )
    if bit_depth:
        return _white(top, bit_depth)
    if top <= _UNIT_TOP or 0 < brightest(image) <= _UNIT_TOP:
        return 1
    if top < _CLEARLY_LEVELS and not provisional and (image % 1).any():
        raise Unreadable(
            f"has floats up to {top:.2g}, so white may be 1 or 255; "
            "scale it to 0..1, or give it as 8-bit integers"
        )
    return _white(top, 0)
