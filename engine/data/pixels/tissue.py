"""Where a thumbnail shows tissue. The thresholds are fixed: fitted ones find tissue on glass."""

import math

import cv2
import numpy as np

_MUCH, _SOME = 0.25, 0.02  # of a cell's area


def cells_with_tissue(
    thumbnail: np.ndarray, side: float, grid: tuple[int, int], skip_edges: bool
) -> np.ndarray:
    """bool [rows, columns], for cells that are `side` pixels of uint8 [H, W, 3] wide."""
    height, width = (math.ceil(count * side) for count in grid)

    def share(mask: np.ndarray) -> np.ndarray:
        if not skip_edges:
            mask = np.pad(mask, (0, math.ceil(side) + 1), "symmetric")
        covered = mask[:height, :width].astype(np.float32)
        return cv2.resize(covered, grid[::-1], interpolation=cv2.INTER_AREA)

    mask = _tissue(thumbnail).astype(np.uint8)
    much = share(cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((7, 7), np.uint8))) >= _MUCH
    if skip_edges or not much.any():
        return much
    return much | (share(cv2.medianBlur(mask, 5)) >= _SOME)  # rims and crumbs, but no dust


def _tissue(image: np.ndarray) -> np.ndarray:
    """bool [H, W]: what is stained, and in a grey image what is neither black nor glass."""
    red, green, blue = cv2.split(image)
    darkest, brightest = (pick(pick(red, green), blue) for pick in (np.minimum, np.maximum))
    colour, midtones = brightest - darkest, (darkest > 10) & (darkest < 210)
    pale_eosin = np.minimum(red, blue) > green.astype(np.int16) + 10
    stained = (colour > 12) & (darkest < 220) | pale_eosin
    return stained | midtones if _is_grey(darkest, colour, midtones) else stained


def _is_grey(darkest: np.ndarray, colour: np.ndarray, midtones: np.ndarray) -> bool:
    """Whether more of what lies on the glass is grey than coloured, as under a pen mark."""
    if not colour.any():
        return True
    glass = np.percentile(darkest[::4, ::4], 95)  # dim glass is a grey midtone too
    grey = (colour <= 1) & midtones & (darkest < glass - 10)
    return bool(np.count_nonzero(grey) > np.count_nonzero((colour > 1) & (darkest < 220)))
