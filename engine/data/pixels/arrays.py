"""Images that come from Python: arrays with their axes in any usual order, and Pillow's."""

from typing import Any

import numpy as np

from engine.data.pixels.problems import Unreadable
from engine.errors import UserError

_CHANNELS = (1, 3, 4)
_LEAST_SIDE = 5  # a shorter axis is channels or bands


def split(images: Any) -> np.ndarray | list[np.ndarray]:
    """Each image as [H, W, 1 or 3], in its own type."""
    if _is_pillow(images):
        return [_from_pillow(images)]
    if isinstance(images, list | tuple) and all(
        _is_pillow(item) or getattr(item, "ndim", 0) >= 2 for item in images
    ):
        return [image for item in images for image in _one_image(item)]
    return _batch(_as_array(images))


def _is_pillow(image: Any) -> bool:
    return hasattr(image, "getexif")


def _one_image(item: Any) -> np.ndarray | list[np.ndarray]:
    return split(item) if _is_pillow(item) else _batch(_as_array(item)[None])


def _as_array(images: Any) -> np.ndarray:
    try:
        array = np.asarray(images)
    except ValueError:
        raise UserError("Give a list of arrays or Pillow images, or of paths alone.") from None
    if array.dtype.kind not in "buif":
        raise UserError(f"Give images as arrays of numbers or Pillow images, not {array.dtype}.")
    return array if array.size else np.empty((0, _LEAST_SIDE, _LEAST_SIDE, 1))


def _batch(array: np.ndarray) -> np.ndarray:
    """[N, H, W, 1 or 3]. [3, H, W] is one image in colour; three grey ones are [3, H, W, 1]."""
    shape = array.shape
    if array.ndim == 2 or (array.ndim == 3 and (shape[2] < _LEAST_SIDE or shape[0] == 3)):
        array = array[None]
    elif array.ndim == 3 and shape[0] == 4:
        raise UserError(
            f"An array {list(shape)} may be four grey images or one with alpha. "
            "Give it as [4, H, W, 1] or [H, W, 4]."
        )
    if array.ndim == 3:
        array = array[..., None]
    if array.ndim == 4 and array.shape[1] in _CHANNELS and array.shape[3] >= _LEAST_SIDE:
        array = np.moveaxis(array, 1, 3)
    if array.ndim != 4 or array.shape[3] not in _CHANNELS:
        raise UserError(
            "Give images as [N, H, W, C] or [N, C, H, W], where C is 1, 3 or 4, and N or C may be "
            f"left out. This array is {list(shape)}."
        )
    return array[..., :3]


def _from_pillow(image: Any) -> np.ndarray:
    """Pillow's `convert` would clip a deep image to white, and it leaves EXIF's turn undone."""
    from PIL import ImageOps

    try:
        upright = ImageOps.exif_transpose(image)
    except OSError as error:
        raise Unreadable(f"damaged ({error})") from None
    if upright.mode == "F" or upright.mode.startswith("I"):
        deep = np.asarray(upright)
        return deep.astype(deep.dtype.newbyteorder("="))[..., None]
    return np.asarray(upright.convert("RGB"))
