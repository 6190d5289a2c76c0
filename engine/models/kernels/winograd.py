"""3x3 convolution by Winograd's method, for CPUs: a quarter or a fifth of the multiplications.

A tile of m + 2 by m + 2 inputs gives m by m outputs through (m + 2)^2 independent matrix products.
The transforms around them are sums of slices, one axis at a time, which XLA fuses into plain loops.
See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2015.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import polynomial

from engine.models.kernels.portable import Margins

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # with more, float32 would lose too many digits
_KERNEL_IN_TILES = 40  # transforming the kernel costs as much as this many tiles, for any batch

# Without a barrier XLA fuses two passes, and then computes the first once per use.
_settled = lax.optimization_barrier


class _Transforms(NamedTuple):
    inputs: np.ndarray  # [m + 2, m + 2]
    kernel: np.ndarray  # [(m + 2)^2, 9], for both axes
    outputs: np.ndarray  # [m, m + 2]


@functools.cache
def _transforms(tile: int) -> _Transforms:
    """Toom and Cook's: evaluate polynomials at m + 1 points and infinity, and interpolate."""
    points = np.array(_POINTS[: tile + 1], float)
    others = [np.delete(points, i) for i in range(len(points))]
    inputs = [np.append(polynomial.polyfromroots(roots), 0) for roots in others]
    scales = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]

    def evaluating(terms: int) -> np.ndarray:
        return np.vstack([polynomial.polyvander(points, terms - 1), np.eye(terms)[-1]])

    kernel = evaluating(3) / np.array([*scales, 1])[:, None]
    return _Transforms(
        np.array([*inputs, polynomial.polyfromroots(points)], np.float32),
        np.kron(kernel, kernel).astype(np.float32),
        evaluating(tile).T.astype(np.float32),
    )


def best_tile(x: Array, margins: Margins) -> int:
    """The m that convolves [N, H, W, C] at least cost, or 0 if the direct way is cheaper."""
    count, sides = len(x), _output_sides(x, margins)
    costs = {
        m: (m + 2) ** 2 * (count * math.prod(_tiles(m, sides)) + _KERNEL_IN_TILES)
        for m in range(3, len(_POINTS))
    }
    costs[0] = 9 * count * math.prod(sides) * 3 // 4  # which needs no transforms
    return min(costs, key=costs.__getitem__)


@dataclass(frozen=True)
class Winograd:
    tile: int
    margins: Margins
    in_one_pass = False

    def weights(self, kernel: Array) -> Array:
        """Its spectrum, [(m + 2)^2, C, K]."""
        return (_transforms(self.tile).kernel @ kernel.reshape(9, -1)).reshape(
            -1, *kernel.shape[2:]
        )

    def kernel_gradient(self, d_weights: Array) -> Array:
        matrix = _transforms(self.tile).kernel.T
        return (matrix @ lax.collapse(d_weights, 1)).reshape(3, 3, *d_weights.shape[1:])

    def fewest_images(self, x: Array, weights: Array) -> float:
        return max(64, min(weights.shape[1:])) / math.prod(_tiles(self.tile, x.shape[1:3]))

    def values_between(self, x: Array, weights: Array) -> int:
        points, channels, filters = weights.shape
        return len(x) * math.prod(_tiles(self.tile, x.shape[1:3])) * points * (channels + filters)

    def forward(self, x: Array, weights: Array) -> Array:
        (inputs, _, outputs), sides = _transforms(self.tile), _output_sides(x, self.margins)
        tiles = _to_spectra(inputs, x, [before for before, _ in self.margins], sides)
        return _from_spectra(outputs, tiles @ weights, sides)

    def backward(self, x: Array, weights: Array, g: Array) -> tuple[Array, Array]:
        """Mirrored, both gradients are convolutions of `g`, and share its spectra.

        The second is the spectrum's only in that it transforms back into the kernel's gradient.
        """
        (inputs, _, outputs), sides = _transforms(self.tile), x.shape[1:3]
        g = _to_spectra(inputs[:, ::-1], g, [2 - before for before, _ in self.margins], sides)
        d_x = _from_spectra(outputs[::-1], jnp.einsum("ptk,pck->ptc", g, weights), sides)
        return d_x, _to_planar_spectra(outputs[::-1].T, x) @ g


def _output_sides(x: Array, margins: Margins) -> list[int]:
    return [side + sum(own) - 2 for side, own in zip(x.shape[1:3], margins, strict=True)]


def _tiles(tile: int, sides: Sequence[int]) -> list[int]:
    return [-(-side // tile) for side in sides]


def _covered(x: Array, tile: int, before: Sequence[int], sides: Sequence[int], more: int) -> Array:
    """`x` with zeros `before` it, and after it up to whole tiles over `sides`, and `more`."""
    each = zip(before, _tiles(tile, sides), x.shape[1:3], strict=True)
    margins = [(first, count * tile + more - first - side, 0) for first, count, side in each]
    return lax.pad(x, np.float32(0), [(0, 0, 0), *margins, (0, 0, 0)])


def _to_spectra(matrix: np.ndarray, x: Array, before: Sequence[int], sides: Sequence[int]) -> Array:
    """[N, H, W, C] to [(m + 2)^2, tiles, C], for tiles that overlap."""
    tile = len(matrix) - 2

    def phases(x: Array, axis: int) -> list[Array]:
        reach = x.shape[axis] - len(matrix) + 1
        return [lax.slice_in_dim(x, i, i + reach, tile, axis) for i in range(len(matrix))]

    x = _settled(_covered(x, tile, before, sides, 2))
    bands = _mix(matrix, phases(lax.collapse(x, 2), 1), 2)  # [N, rows, m + 2, W C]
    x = _settled(bands).reshape(*bands.shape[:3], *x.shape[2:])
    x = _mix(matrix, phases(jnp.moveaxis(x, 2, 0), 3), 1)
    return _settled(x).reshape(len(matrix) ** 2, -1, x.shape[-1])


def _to_planar_spectra(matrix: np.ndarray, x: Array) -> Array:
    """[N, H, W, C] to [(m + 2)^2, C, tiles], the order that XLA multiplies fastest. No overlap."""
    (count, *sides, channels), tile = x.shape, matrix.shape[1]
    rows, columns = _tiles(tile, sides)
    x = _covered(x, tile, (0, 0), sides, 0).reshape(count * rows, tile, columns, tile, channels)
    x = _settled(x.transpose(1, 3, 4, 0, 2).reshape(tile, tile, -1))
    x = matrix @ (jnp.broadcast_to(matrix, (tile, *matrix.shape)) @ x).reshape(tile, -1)
    return _settled(x).reshape(len(matrix) ** 2, channels, -1)


def _from_spectra(matrix: np.ndarray, y: Array, sides: Sequence[int]) -> Array:
    """[(m + 2)^2, tiles, K] to [N, *sides, K]."""
    (tile, points), filters = matrix.shape, y.shape[2]
    rows, columns = _tiles(tile, sides)
    y = _settled(_mix(matrix, list(y.reshape(points, points, -1, columns * filters)), 2))
    y = _mix(matrix, list(y.reshape(points, -1, filters)), 1)  # [N rows m columns, m, K]
    return y.reshape(-1, tile * rows, tile * columns, filters)[:, : sides[0], : sides[1]]


def _mix(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """Row i of `matrix` weighs the parts for position i of a new axis.

    Skipping its zeros would take a loop for each row, which is slower to compile and to run.
    """
    shape = (*parts[0].shape[:axis], len(matrix), *parts[0].shape[axis:])
    others = [a for a in range(len(shape)) if a != axis]
    terms = (
        lax.mul(
            lax.broadcast_in_dim(column, shape, [axis]), lax.broadcast_in_dim(part, shape, others)
        )
        for column, part in zip(matrix.T, parts, strict=True)
    )
    return functools.reduce(lax.add, terms)
