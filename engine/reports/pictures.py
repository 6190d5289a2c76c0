"""Images for pages, as data URIs, so that a page is one file."""

import base64
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

COLD, HOT = [20, 110, 255], [255, 30, 0]
_MIDDLE = [255, 235, 60]


class Gallery(NamedTuple):
    pictures: Callable[[list[str]], list[str]]  # ids to data URIs, "" where there is none
    margin: float = 0  # the percentage of a side that lies outside the labelled centre


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def embedded(image: np.ndarray, longest: int = 160) -> str:
    """uint8 [H, W, 1 or 3], shrunk to at most `longest` pixels a side."""
    if (shrink := max(image.shape[:2]) / longest) > 1:
        width, height = (max(1, round(side / shrink)) for side in image.shape[1::-1])
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    bgr = np.atleast_3d(image)[..., ::-1]
    jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 90])[1]
    return data_uri(jpeg.tobytes(), "image/jpeg")


def tinted(image: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """uint8 [H, W, 3]: blue at 0, yellow at 0.5, red at 1, and untouched where `heat` is NaN.

    The tint lies over a grey copy, since pink tissue would look hot everywhere.
    """
    stops = zip(COLD, _MIDDLE, HOT, strict=True)
    colours = np.stack([np.interp(np.nan_to_num(heat), [0, 0.5, 1], stop) for stop in stops], 2)
    blend = 0.55 * image.mean(2, keepdims=True) + 0.45 * colours
    return np.where(np.isnan(heat)[..., None], image, blend).astype(np.uint8)


def mosaic(maps: np.ndarray, columns: int = 8) -> np.ndarray:
    """Feature maps [H, W, C] as one grey picture, each stretched to its own range."""
    low, high = maps.min((0, 1)), maps.max((0, 1))
    tiles = ((maps - low) / np.maximum(high - low, 1e-12) * 255).astype(np.uint8).transpose(2, 0, 1)
    zoom = max(1, 96 // max(tiles.shape[1:]))
    tiles = tiles.repeat(zoom, 1).repeat(zoom, 2)
    tiles = np.pad(tiles, ((0, -len(tiles) % columns), (2, 2), (2, 2)), constant_values=255)
    rows = tiles.reshape(-1, columns, *tiles.shape[1:])
    return np.vstack([np.hstack(row) for row in rows])[..., None]
