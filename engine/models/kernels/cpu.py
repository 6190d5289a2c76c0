"""The CPU's faster kernels. They are chosen by shape, so they need a fixed batch size."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from engine.models.kernels import norms, pooling, winograd
from engine.models.kernels.portable import Curve, Kernels, Margins, direct


class CpuKernels(Kernels):
    # Or XLA would drop the barriers before it fuses loops.
    compiler_options = {"xla_disable_hlo_passes": "cse_barrier_expander"}  # noqa: RUF012
    scoring_pixels = 16 * 96**2  # few enough to stay in the cache
    steps_per_dispatch = 1  # a dispatch costs little beside a step, and a loop gains nothing
    free_padding = 0

    def settled(self, values: Any) -> Any:
        return lax.optimization_barrier(values)

    def sum_and_squares(self, x: Array) -> tuple[Array, Array]:
        return x.sum(1), (x * x).sum(1)

    def scaled(self, x: Array, gain: Array, offset: Array, relu: bool) -> Array:
        gain, offset = self.settled((gain, offset))  # or they are redone for every value
        return norms.plainly_scaled(relu, x, gain, offset)

    def mixed(self, x: Array, matrix: Array, offsets: Array, before: Curve, after: Curve) -> Array:
        together = math.gcd(x.size // 3, 16)  # rows of only three values would not vectorise
        rows = before(self.settled(x.reshape(-1, 3 * together)))
        rows @= jnp.kron(np.eye(together, dtype=np.float32), matrix)
        return self.settled(after(rows + jnp.tile(offsets, together)[None])).reshape(x.shape)

    def winner_and_best(self, x: Array) -> tuple[Array, ...]:
        best, (a, b, c, _) = pooling.maxima(x), pooling.corners(x)
        winner = jnp.where(a == best, 1, jnp.where(b == best, 2, jnp.where(c == best, 4, 8)))
        return self.settled(winner.astype(jnp.int8)), best

    def scaled_and_pooled(self, x: Array, gain: Array, offset: Array) -> Array:
        return self.max_pool(self.scaled(x, gain, offset, False))

    def convolve(self, x: Array, kernel: Array, stride: int, padding: str | Margins) -> Array:
        size, _, channels, _ = kernel.shape
        if size == 1:
            return x[:, ::stride, ::stride] @ kernel[0, 0]
        if size == stride:
            return super().convolve(x, kernel, stride, padding)
        if x.dtype != jnp.float32:  # as tensor cores do: bfloat16 in and out, and float32 sums
            wide, kernel = (_as_bfloat16(values.astype(jnp.float32)) for values in (x, kernel))
            return _as_bfloat16(self.convolve(wide, kernel, stride, padding)).astype(x.dtype)
        if isinstance(padding, str):
            padding = tuple(lax.padtype_to_pads(x.shape[1:3], (size,) * 2, (stride,) * 2, padding))
        x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
        if channels < 8:
            return _of_few_channels(stride, x, kernel)
        tile = winograd.best_tile(len(x), x.shape[1] - 2, x.shape[2] - 2)
        if size == 3 and stride == 1 and tile:
            return winograd.convolve(x, kernel, tile)
        return _as_product(x, kernel, stride)

    def attend(self, queries: Array, keys: Array, values: Array) -> Array:
        if queries.dtype != jnp.float32:
            return super().attend(queries, keys, values)
        queries *= queries.shape[3] ** -0.5
        queries, keys, values = (x.swapaxes(1, 2) for x in (queries, keys, values))
        scores = jnp.einsum("nhqd,nhkd->nhqk", queries, keys)
        weights = jnp.exp(scores - lax.stop_gradient(scores.max(3, keepdims=True)))
        # Dividing the result, not the larger weights, saves a pass over them.
        return (weights @ values / weights.sum(3, keepdims=True)).swapaxes(1, 2)


def _as_bfloat16(x: Array) -> Array:
    """XLA would skip a mere conversion there and back."""
    return lax.reduce_precision(x, 8, 7)


def _as_product(x: Array, kernel: Array, stride: int) -> Array:
    """One matrix product with the unfolded windows, whose gradients are matrix products too."""
    size = len(kernel)
    height, width = (side - size + 1 for side in x.shape[1:3])
    windows = [
        x[:, i : i + height : stride, j : j + width : stride] for i, j in np.ndindex(size, size)
    ]
    return jnp.concatenate(windows, 3) @ kernel.reshape(-1, kernel.shape[3])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _of_few_channels(stride: int, x: Array, kernel: Array) -> Array:
    """With few channels XLA's convolution is the fastest, but not its gradient for the kernel."""
    return direct(stride, "VALID", x, kernel)


def _planar_backward(stride: int, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    (d_x,) = jax.linear_transpose(lambda x: direct(stride, "VALID", x, kernel), x)(g)
    unfolded = _planar_windows(x, len(kernel), stride, *g.shape[1:3])
    return d_x, (unfolded @ g.reshape(-1, g.shape[3])).reshape(kernel.shape)


_of_few_channels.defvjp(lambda *given: (_of_few_channels(*given), given[1:]), _planar_backward)


def _planar_windows(x: Array, size: int, stride: int, height: int, width: int) -> Array:
    """[size * size * C, N * height * width], copied in long runs: by plane, and axis by axis."""
    count, _, _, channels = x.shape
    rows, columns = (side + (size - 1) // stride for side in (height, width))
    extra = (0, stride * rows - x.shape[1], 0), (0, stride * columns - x.shape[2], 0)
    x = lax.pad(x, np.float32(0), [(0, 0, 0), *extra, (0, 0, 0)])
    x = x.reshape(count, rows, stride, columns, stride, channels)
    planes = lax.optimization_barrier(x.transpose(4, 2, 5, 0, 1, 3))  # one for each phase
    shifted = [planes[j % stride, ..., j // stride :][..., :width] for j in range(size)]
    planes = lax.optimization_barrier(jnp.stack(shifted, 1)).reshape(stride, -1, rows * width)
    shifted = [
        planes[i % stride, :, i // stride * width :][:, : height * width] for i in range(size)
    ]
    return lax.optimization_barrier(jnp.stack(shifted)).reshape(size * size * channels, -1)
