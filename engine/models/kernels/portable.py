"""Kernels in plain operations, for any platform and for export with a free batch size."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Margins = tuple[tuple[int, int], ...]


class Kernels:
    compiler_options: dict[str, str] | None = None  # for any jit that uses these kernels
    scoring_pixels = 512 * 96**2  # scored at once on a device: enough to fill a GPU
    pixels_per_row = 1  # of a matrix product over colours

    def settled(self, values: Any) -> Any:
        """`values`, at a point where computing them once may beat fusing them into each use."""
        return values

    def convolve(self, x: Array, kernel: Array, stride: int, padding: str | Margins) -> Array:
        """x [N, H, W, C] and a square kernel [k, k, C, K], as `lax.conv_general_dilated`."""
        if len(kernel) == 1:
            return x[:, ::stride, ::stride] @ kernel[0, 0]
        if len(kernel) == stride and padding == "VALID":  # windows side by side: only a reshape
            rows, columns = x.shape[1] // stride, x.shape[2] // stride
            x = x[:, : rows * stride, : columns * stride]
            x = x.reshape(-1, rows, stride, columns, stride * x.shape[3]).swapaxes(2, 3)
            return lax.collapse(x, 3) @ lax.collapse(kernel, 0, 3)
        return direct(stride, padding, x, kernel)

    def attend(self, queries: Array, keys: Array, values: Array) -> Array:
        """Softmax attention on [N, tokens, heads, size]."""
        return jax.nn.dot_product_attention(queries, keys, values)

    def max_pool(self, x: Array) -> Array:
        """2x2 with stride 2 on [N, H, W, C]. An odd last row or column is dropped."""
        return _max_pool(self.settled, x[:, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2])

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


def direct(stride: int, padding: str | Margins, x: Array, kernel: Array) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


def _corners(x: Array) -> list[Array]:
    return [lax.slice(x, (0, i, j, 0), x.shape, (1, 2, 2, 1)) for i, j in np.ndindex(2, 2)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _max_pool(settled: Callable[[Array], Array], x: Array) -> Array:
    a, b, c, d = _corners(x)
    return jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))


def _pool_forward(settled: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    """Noting the first winner of each window, as one of four bits, makes the gradient cheap."""
    best, (a, b, c, _) = _max_pool(settled, x), _corners(x)
    winner = jnp.where(a == best, 1, jnp.where(b == best, 2, jnp.where(c == best, 4, 8)))
    return best, settled(winner.astype(jnp.int8))


def _pool_backward(settled: Callable[[Array], Array], winner: Array, g: Array) -> tuple[Array]:
    count, rows, columns, channels = g.shape
    g = settled(g)  # or it is computed once for each corner
    # Bits and a product, since LLVM does not vectorise a selection over few channels.
    corners = jnp.arange(4).reshape(1, 1, 2, 1, 2, 1)
    won = (winner.astype(jnp.int32)[:, :, None, :, None] >> corners) & 1
    spread = won.astype(g.dtype) * g[:, :, None, :, None]
    return (settled(spread).reshape(count, 2 * rows, 2 * columns, channels),)


_max_pool.defvjp(_pool_forward, _pool_backward)
