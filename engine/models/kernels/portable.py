"""Kernels in plain operations, for any platform and for export with a free batch size."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from engine.models.kernels import norms, pooling

Curve = Callable[[Array], Array]
Margins = tuple[tuple[int, int], ...]


class Kernels:
    compiler_options: dict[str, str] | None = None  # for any jit that uses these kernels
    scoring_pixels = 512 * 96**2  # scored at once on a device: enough to fill a GPU
    steps_per_dispatch = 32  # at most
    free_padding = 3 * 10**6  # zeros that cost a matrix product less than another launch does

    def settled(self, values: Any) -> Any:
        """`values`, at a point where computing them once may beat fusing them into each use."""
        return values

    def sum_and_squares(self, x: Array) -> tuple[Array, Array]:
        """Of float32 [groups, values, C], over values."""
        return norms.sum_and_squares(x)

    def scaled(self, x: Array, gain: Array, offset: Array, relu: bool) -> Array:
        """[N, ..., C] times a gain plus an offset, both [groups, C], and perhaps ReLU."""
        return norms.scaled(relu, x, gain, offset)

    def mixed(self, x: Array, matrix: Array, offsets: Array, before: Curve, after: Curve) -> Array:
        """after(before(x) @ matrix + offsets) for float32 colours [..., 3]."""
        # Spelled out, it joins its neighbours in one launch, which a matrix product would not.
        rows = (before(x[..., n : n + 1]) * jnp.broadcast_to(matrix[n], x.shape) for n in range(3))
        return after(sum(rows, jnp.broadcast_to(offsets, x.shape)))

    def convolve(self, x: Array, kernel: Array, stride: int, padding: str | Margins) -> Array:
        """x [N, H, W, C] and a square kernel [k, k, C, K], as `lax.conv_general_dilated`."""
        if len(kernel) == stride and padding == "VALID":  # windows side by side: only a reshape
            rows, columns = x.shape[1] // stride, x.shape[2] // stride
            x = x[:, : rows * stride, : columns * stride]
            x = x.reshape(-1, rows, stride, columns, stride * x.shape[3]).swapaxes(2, 3)
            return lax.collapse(x, 3) @ lax.collapse(kernel, 0, 3)
        # Also for k = 1: as a matrix product, ResNet's scoring crashes XLA's GPU compiler.
        return direct(stride, padding, x, kernel)

    def convolve_and_pool(
        self, x: Array, kernel: Array, bias: Array | None, stride: int, padding: str | Margins
    ) -> Array:
        return self.max_pool(biased(self.convolve(x, kernel, stride, padding), bias))

    def attend(self, queries: Array, keys: Array, values: Array) -> Array:
        """Softmax attention on [N, tokens, heads, size]."""
        return jax.nn.dot_product_attention(queries, keys, values)

    def max_pool(self, x: Array) -> Array:
        """2x2 with stride 2 on [N, H, W, C]. An odd last row or column is dropped."""
        return _max_pool(self, pooling.even(x))

    def winner_and_best(self, x: Array) -> tuple[Array, ...]:
        """Each window's first maximum: its place as one of four bits in an int8, and its value."""
        return pooling.winners(x)

    def scaled_and_pooled(self, x: Array, gain: Array, offset: Array) -> Array:
        return pooling.of_scaled(pooling.even(x), gain, offset)

    def overlapping_max_pool(self, x: Array) -> Array:
        """3x3 with stride 2 and a margin of 1 on [N, H, W, C], as in a ResNet's stem."""
        for axis in (1, 2):
            margins = [(1, 1 + x.shape[a] % 2) if a == axis else (0, 0) for a in range(4)]
            x = jnp.pad(x, margins, constant_values=-jnp.inf)
            pairs = x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
            first, second = jnp.unstack(pairs, axis=axis + 1)
            within = lax.slice_in_dim(jnp.maximum(first, second), 0, -1, axis=axis)
            x = jnp.maximum(within, lax.slice_in_dim(first, 1, None, axis=axis))
        return x


def biased(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + bias.astype(x.dtype)[None, None, None]


def direct(stride: int, padding: str | Margins, x: Array, kernel: Array) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _max_pool(on: Kernels, x: Array) -> Array:
    """Noting the winner of each window makes the gradient cheap."""
    return pooling.maxima(x)


def _pool_backward(on: Kernels, winner: Array, g: Array) -> tuple[Array]:
    count, rows, columns, channels = g.shape
    spread = pooling.spread(winner, on.settled(g))  # or g is computed once for each corner
    return (on.settled(spread).reshape(count, 2 * rows, 2 * columns, channels),)


_max_pool.defvjp(lambda on, x: on.winner_and_best(x)[::-1], _pool_backward)
