"""3x3 convolution by Winograd's F(4x4, 3x3): a quarter of the multiplications, for CPUs.

A 6x6 tile of input gives a 4x4 tile of output through 36 independent matrix products. The
transforms around them are sums of slices, one axis at a time, which XLA fuses into plain loops.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2015.
# fmt: off
_INPUT = np.array([
    [4,  0, -5,  0, 1, 0],
    [0, -4, -4,  1, 1, 0],
    [0,  4, -4, -1, 1, 0],
    [0, -2, -1,  2, 1, 0],
    [0,  2, -1, -2, 1, 0],
    [0,  4,  0, -5, 0, 1],
], np.float32)
_OUTPUT = np.array([
    [1, 1,  1, 1,  1, 0],
    [0, 1, -1, 2, -2, 0],
    [0, 1,  1, 4,  4, 0],
    [0, 1, -1, 8, -8, 1],
], np.float32)
_KERNEL = np.array([
    [6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24],
], np.float32) / 24
# fmt: on

# Without a barrier XLA fuses the two passes, and then computes the first once per use.
_settled = lax.optimization_barrier


@jax.jit
def convolve(x: Array, kernel: Array) -> Array:
    """x [N, H, W, C] and kernel [3, 3, C, K] to [N, H - 2, W - 2, K]."""
    height, width = x.shape[1] - 2, x.shape[2] - 2
    x = jnp.pad(x, ((0, 0), (0, -height % 4), (0, -width % 4), (0, 0)))
    both_axes = np.einsum("ia,jb->jiab", _KERNEL, _KERNEL).reshape(36, 9)
    spectrum = (both_axes @ kernel.reshape(9, -1)).reshape(36, *kernel.shape[2:])
    return _convolve_tiles(x, spectrum)[:, :height, :width]


@jax.custom_vjp
def _convolve_tiles(x: Array, spectrum: Array) -> Array:
    return _forward(x, spectrum)[0]


def _forward(x: Array, spectrum: Array) -> tuple[Array, tuple[Array, Array]]:
    count, rows, columns = len(x), x.shape[1] // 4, x.shape[2] // 4
    tiles = _mix(_INPUT, _every_fourth(x, 1, rows, 6), 0)  # [6, N, rows, W, C]
    tiles = _mix(_INPUT, _every_fourth(tiles, 3, columns, 6), 0).reshape(36, -1, x.shape[3])
    y = (tiles @ spectrum).reshape(6, 6, count, rows, columns, -1)
    y = _mix(_OUTPUT, list(y), 4)
    y = _mix(_OUTPUT, list(y), 2)  # [N, rows, 4, columns, 4, K]
    return y.reshape(count, 4 * rows, 4 * columns, -1), (tiles, spectrum)


def _backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """The kernel's gradient, XLA's slowest part, is one more product with the saved tiles."""
    tiles, spectrum = saved
    count, rows, columns = len(gradient), gradient.shape[1] // 4, gradient.shape[2] // 4
    g = _mix(_OUTPUT.T, _every_fourth(_settled(gradient), 1, rows, 4), 0)
    g = _mix(_OUTPUT.T, _every_fourth(g, 3, columns, 4), 0).reshape(36, -1, g.shape[-1])
    d_spectrum = jnp.einsum("ptc,ptk->pck", tiles, g)
    d_tiles = (g @ _settled(spectrum.transpose(0, 2, 1))).reshape(6, 6, count, rows, columns, -1)
    return _overlap(list(_overlap(list(d_tiles), 3)), 1), d_spectrum


_convolve_tiles.defvjp(_forward, _backward)


def _every_fourth(x: Array, axis: int, length: int, phases: int) -> list[Array]:
    return [lax.slice_in_dim(x, i, i + 4 * length - 3, 4, axis) for i in range(phases)]


def _combinations(matrix: np.ndarray, parts: Sequence[Array]) -> list[Array]:
    terms = (
        [part if c == 1 else lax.mul(c, part) for c, part in zip(row, parts, strict=True) if c]
        for row in matrix
    )
    return [functools.reduce(lax.add, row) for row in terms]


def _mix(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    return _settled(jnp.stack(_combinations(matrix, parts), axis))


def _overlap(parts: Sequence[Array], axis: int) -> Array:
    """The transpose of one input pass: six phases of n tiles add up to 4n + 2 positions."""

    def padded(part: Array, before: int) -> Array:
        margins = [(before, 1 - before, 0) if a == axis else (0, 0, 0) for a in range(part.ndim)]
        return lax.pad(part, np.float32(0), margins)

    six = _combinations(_INPUT.T, parts)
    four = [padded(part, 0) for part in six[:4]]
    four[:2] = map(operator.add, four[:2], (padded(part, 1) for part in six[4:]))
    stacked = _settled(jnp.stack(four, axis + 1))
    merged = lax.collapse(stacked, axis, axis + 2)
    return lax.slice_in_dim(merged, 0, merged.shape[axis] - 2, axis=axis)
