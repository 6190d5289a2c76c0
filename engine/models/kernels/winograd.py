"""3x3 convolution by Winograd's method, for CPUs: a quarter or a fifth of the multiplications.

A tile of m + 2 by m + 2 inputs gives m by m outputs through (m + 2)^2 independent matrix products.
The transforms around them are sums of slices, one axis at a time, which XLA fuses into plain loops.
See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2015.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import polynomial

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # with more, float32 would lose too many digits
_KERNEL_IN_TILES = 40  # transforming the kernel costs as much as this many tiles, for any batch

# Without a barrier XLA fuses two passes, and then computes the first once per use.
_settled = lax.optimization_barrier


class _Transforms(NamedTuple):
    inputs: np.ndarray  # [m + 2, m + 2]
    kernel: np.ndarray  # [m + 2, 3]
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

    return _Transforms(
        np.array([*inputs, polynomial.polyfromroots(points)], np.float32),
        (evaluating(3) / np.array([*scales, 1])[:, None]).astype(np.float32),
        evaluating(tile).T.astype(np.float32),
    )


def best_tile(count: int, height: int, width: int) -> int:
    """The m that gives these outputs at least cost, or 0 if the direct way is cheaper."""
    costs = {
        m: (m + 2) ** 2 * (count * -(-height // m) * -(-width // m) + _KERNEL_IN_TILES)
        for m in range(3, len(_POINTS))
    }
    costs[0] = 9 * count * height * width * 2 // 3  # which needs no transforms
    return min(costs, key=costs.__getitem__)


@functools.partial(jax.jit, static_argnums=2)
def convolve(x: Array, kernel: Array, tile: int) -> Array:
    """x [N, H, W, C] and kernel [3, 3, C, K] to [N, H - 2, W - 2, K]."""
    height, width = x.shape[1] - 2, x.shape[2] - 2
    x = jnp.pad(x, ((0, 0), (0, -height % tile), (0, -width % tile), (0, 0)))
    one_axis = _transforms(tile).kernel
    both_axes = np.kron(one_axis, one_axis)
    spectrum = (both_axes @ kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])
    return _convolve_tiles(tile, x, spectrum)[:, :height, :width]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _convolve_tiles(tile: int, x: Array, spectrum: Array) -> Array:
    return _forward(tile, x, spectrum)[0]


def _forward(tile: int, x: Array, spectrum: Array) -> tuple[Array, tuple[Array, Array]]:
    count, rows, columns = len(x), (x.shape[1] - 2) // tile, (x.shape[2] - 2) // tile
    inputs, _, outputs = _transforms(tile)
    tiles = _to_spectra(inputs, x, tile)
    y = (tiles @ spectrum).reshape(tile + 2, tile + 2, count, rows, columns, -1)
    y = _settled(_mix(outputs, list(y), 3))  # [m + 2, N, rows, m, columns, K]
    y = _mix(outputs, list(y), 4)
    return y.reshape(count, tile * rows, tile * columns, -1), (tiles, spectrum)


def _backward(tile: int, saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """The kernel's gradient, XLA's slowest part, is one more product with the saved tiles."""
    tiles, spectrum = saved
    count, rows, columns = len(gradient), gradient.shape[1] // tile, gradient.shape[2] // tile
    inputs, _, outputs = _transforms(tile)
    g = _to_spectra(outputs.T, gradient, tile)
    d_spectrum = jnp.einsum("ptc,ptk->pck", tiles, g)
    d_tiles = jnp.einsum("ptk,pck->ptc", g, spectrum)
    d_tiles = d_tiles.reshape(tile + 2, tile + 2, count, rows, columns, -1)
    return _overlap(inputs.T, _overlap(inputs.T, d_tiles, 2), 2), d_spectrum


_convolve_tiles.defvjp(_forward, _backward)


def _to_spectra(matrix: np.ndarray, x: Array, tile: int) -> Array:
    """[N, H, W, C] to [(m + 2)^2, tiles, C]."""

    def phases(x: Array, axis: int) -> list[Array]:
        reach = x.shape[axis] - matrix.shape[1] + 1
        return [lax.slice_in_dim(x, i, i + reach, tile, axis) for i in range(matrix.shape[1])]

    x = _mix(matrix, phases(_settled(x), 1), 1)  # [N, m + 2, rows, W, C]: an image stays in cache
    x = _mix(matrix, phases(_settled(x).swapaxes(0, 1), 3), 1)
    return _settled(x).reshape(len(matrix) ** 2, -1, x.shape[-1])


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


def _overlap(matrix: np.ndarray, spectra: Array, axis: int) -> Array:
    """The transpose of one input pass: n tiles of m + 2 add up to m n + 2 positions."""
    tile = len(matrix) - 2
    whole = _settled(_mix(matrix, list(spectra), axis + 1))

    def padded(across: tuple[int, int], within: tuple[int, int]) -> Array:
        margins = [(0, 0, 0)] * whole.ndim
        margins[axis : axis + 2] = (*across, 0), (*within, 0)
        return lax.pad(whole, np.float32(0), margins)

    # Each tile's own m positions, and the last two of the tile before it.
    summed = _settled(padded((0, 1), (0, -2)) + padded((1, 0), (-tile, tile - 2)))
    return lax.slice_in_dim(lax.collapse(summed, axis, axis + 2), 0, 2 - tile, axis=axis)
