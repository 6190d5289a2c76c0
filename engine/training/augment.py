"""Augmentation on the device. Each example has its own key, so devices do not change the draw."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from engine.models.kernels import Kernels

# Optical density in RGB of haematoxylin, eosin and what remains (Ruifrok and Johnston, 2001).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]], np.float32)
_Pair = tuple[Array, Array]
_FLIPS = {"none": 0, "horizontal": 1, "both": 2, "dihedral": 3}


@dataclass(frozen=True)
class Augmentation:
    augment: bool
    crop: int
    flips: str
    jitter: int
    rotation: float
    shift: float
    shear: float
    zoom: float
    stain: float
    contrast: float

    @property
    def changes(self) -> bool:
        amounts = (value for name, value in vars(self).items() if name not in ("augment", "crop"))
        return self.augment and any(amount not in (0, "none") for amount in amounts)

    def __call__(self, on: Kernels, keys: Array, images: Array) -> Array:
        """uint8 [N, H, W, C] to pixels from 0 to 255, cut to `crop` if that is set."""
        return jax.vmap(functools.partial(self._one, on))(keys, images) if self.augment else images

    def _one(self, on: Kernels, key: Array, image: Array) -> Array:
        draws = jax.random.uniform(key, (20,), minval=-1)
        geometry, offset, flips, stain, tone = jnp.split(draws, [6, 8, 11, 17])
        height, width = image.shape[:2]
        limits = [
            self.rotation,
            self.shear,
            self.shift * width,
            self.shift * height,
            *[self.zoom] * 2,
        ]
        if any(limits):
            rotation, shear, shift_x, shift_y, zoom_x, zoom_y = geometry * jnp.array(limits)
            image = warp(image, rotation, shear, (shift_x, shift_y), (1 + zoom_x, 1 + zoom_y))
            image = on.settled(image)  # or it is warped again for each flip
        image = _window(image, self.crop or height, self.crop or width, self.jitter, offset)
        moves = (lambda x: x[:, ::-1], lambda x: x[::-1], lambda x: x.swapaxes(0, 1))
        for move, draw in zip(moves[: _FLIPS[self.flips]], flips, strict=False):
            image = jnp.where(draw > 0, move(image), image)
        image = image.astype(jnp.float32)
        if self.stain:
            image = restain(on, image, 1 + self.stain * stain[:3], 0.25 * self.stain * stain[3:])
        if self.contrast:
            gain, brightness = 1 + self.contrast * tone[0], 64 * self.contrast * tone[1]
            image = (image - 128) * gain + 128 + brightness
        return jnp.clip(image, 0, 255)


def warp(image: Array, rotation: Array, shear: Array, shift: _Pair, zoom: _Pair) -> Array:
    """Keras's affine warp of [H, W, C]: degrees, pixels as (x, y), bilinear, edges repeated."""
    height, width, channels = image.shape
    rotation, shear = jnp.deg2rad(rotation), jnp.deg2rad(shear)
    x = (jnp.arange(width) - (width - 1) / 2)[None, :] * zoom[0]
    y = (jnp.arange(height) - (height - 1) / 2)[:, None] * zoom[1]
    x, y = x - jnp.sin(shear) * y + shift[0], jnp.cos(shear) * y + shift[1]
    cos, sin = jnp.cos(rotation), jnp.sin(rotation)
    x, y = cos * x - sin * y + (width - 1) / 2, sin * x + cos * y + (height - 1) / 2
    x, y = jnp.clip(x, 0, width - 1), jnp.clip(y, 0, height - 1)
    left, top = jnp.minimum(jnp.floor(x), width - 2), jnp.minimum(jnp.floor(y), height - 2)
    corner = top.astype(int) * width + left.astype(int)
    pixels = image.reshape(-1, channels).astype(jnp.float32)
    a, b, c, d = (
        pixels.at[corner + step].get(mode="promise_in_bounds", wrap_negative_indices=False)
        for step in (0, 1, width, width + 1)
    )
    across, down = (x - left)[..., None], (y - top)[..., None]
    return (a + (b - a) * across) * (1 - down) + (c + (d - c) * across) * down


def _window(image: Array, height: int, width: int, jitter: int, offset: Array) -> Array:
    """The centre, moved by up to `jitter` pixels. Beyond the edge it is mirrored."""
    margin = (len(image) - height) // 2  # on all sides, since only squares are cropped
    if not jitter:
        return image[margin : margin + height, margin : margin + width]
    missing = max(0, jitter - margin)
    image = jnp.pad(image, ((missing, missing), (missing, missing), (0, 0)), "reflect")
    top, left = margin + missing + jnp.rint(offset * (jitter + 0.49)).astype(int)
    rows, channels = image.reshape(len(image), -1), image.shape[2]  # longer runs copy faster
    window = lax.dynamic_slice(rows, (top, left * channels), (height, width * channels))
    return window.reshape(height, width, channels)


def restain(on: Kernels, image: Array, gains: Array, offsets: Array) -> Array:
    """Scales and shifts the amount of each stain in float [H, W, 3] (Tellez et al., 2018)."""
    mixing = (np.linalg.inv(_STAINS)[..., None] * _STAINS[None] * gains[None, :, None]).sum(1)
    added = (offsets[:, None] * _STAINS).sum(0)
    return on.mixed(image, mixing, added, _density, lambda density: 256 * jnp.exp(-density) - 1)


def _density(pixels: Array) -> Array:
    return -jnp.log((pixels + 1) / 256)
