"""The eight flips and turns of a square, and a convolution that is equivariant to them."""

import functools
from typing import Any

import flax.linen as nn
import numpy as np
from jax import Array

from engine.models import primitives

VIEWS = 8


def view(images: Any, number: int) -> Any:
    """Of [N, H, W, ...]. Bit 1 mirrors left and right, bit 2 top and bottom; bit 4 transposes."""
    images = images[:, :: -1 if number & 2 else 1, :: -1 if number & 1 else 1]
    return images.swapaxes(1, 2) if number & 4 else images


@functools.cache
def orientation_moves() -> np.ndarray:
    """[g, h]: the orientation that view g turns into orientation h."""
    probe = np.arange(4).reshape(1, 2, 2)
    numbers = {view(probe, number).tobytes(): number for number in range(VIEWS)}
    pairs = [[view(view(probe, h), g).tobytes() for h in range(VIEWS)] for g in range(VIEWS)]
    return np.argsort([[numbers[pair] for pair in row] for row in pairs], axis=1)


def pixel_moves(block: int) -> np.ndarray:
    """[g, p]: the pixel of a block that view g moves to position p."""
    pixels = np.arange(block * block).reshape(1, block, block)
    return np.stack([view(pixels, number).ravel() for number in range(VIEWS)])


class SymmetricConv(nn.Module):
    """Each learned filter is applied in eight orientations (Cohen and Welling, 2016).

    Channels are [orientation, filter]. With `block`, the input's are [pixel of a block, colour].
    """

    filters: int  # over all orientations
    size: int = 3
    block: int = 0

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels, size = x.shape[3], self.size
        shape = (size, size, channels, self.filters // VIEWS)
        kernel = self.param("kernel", nn.initializers.lecun_uniform(), shape).astype(x.dtype)
        moves = pixel_moves(self.block) if self.block else orientation_moves()
        parts = moves.shape[1]
        # Row of the kernel for each [position, part] of each orientation.
        rows = (pixel_moves(size)[:, :, None] * parts + moves[:, None, :]).reshape(VIEWS, -1)
        turned = kernel.reshape(size * size * parts, channels // parts, -1)[rows.T]
        return primitives.convolve(x, turned.swapaxes(1, 2).reshape(size, size, channels, -1))
