"""2x2 max pooling with stride 2 on [N, H, W, C] with even sides, and what its gradient needs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from engine.models.kernels import norms

_CORNERS = (1, 1, 2, 1, 2, 1)  # the shape that sets a window's four places against all windows


def even(x: Array) -> Array:
    return x[:, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2]


def corners(x: Array) -> list[Array]:
    return [lax.slice(x, (0, i, j, 0), x.shape, (1, 2, 2, 1)) for i, j in np.ndindex(2, 2)]


def maxima(x: Array) -> Array:
    a, b, c, d = corners(x)
    return jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))


def winners(x: Array, *others: Array) -> tuple[Array, ...]:
    """Each window's first maximum: its place as one of four bits, itself, and `others` there."""

    def better(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        one, other = (lax.bitcast_convert_type(own[1], x.dtype) for own in (a, b))
        first = (one > other) | ((one == other) & (a[0] < b[0])) | jnp.isnan(one)
        return tuple(jnp.where(first, *pair) for pair in zip(a, b, strict=True))

    # One reduction, or XLA would read the input again to find the winners later. It carries
    # integers, since one over bfloat16 writes its results as float32.
    raw = np.dtype(f"u{x.dtype.itemsize}")
    shape = x.shape[0], x.shape[1] // 2, 2, x.shape[2] // 2, 2, x.shape[3]
    places = jnp.broadcast_to(np.array([1, 2, 4, 8], np.int8).reshape(_CORNERS), shape)
    values = [own.reshape(shape).view(raw) for own in (x, *others)]
    least = np.int8(16), *[np.array(-np.inf, x.dtype).view(raw)] * len(values)
    winner, *found = lax.reduce((places, *values), least, better, (2, 4))
    return winner, *(own.view(x.dtype) for own in found)


def spread(winner: Array, g: Array) -> Array:
    """[N, H / 2, 2, W / 2, 2, C]: `g` at each window's winner, and zero elsewhere."""
    # Bits and a product, since LLVM does not vectorise a selection over few channels.
    won = (winner.astype(jnp.int32)[:, :, None, :, None] >> jnp.arange(4).reshape(_CORNERS)) & 1
    return won.astype(g.dtype) * g[:, :, None, :, None]


_scaled = functools.partial(norms.plainly_scaled, False)


@jax.custom_vjp
def of_scaled(x: Array, gain: Array, offset: Array) -> Array:
    """Only the winners count for `gain` and `offset`, so their gradient reads only those."""
    return maxima(_scaled(x, gain, offset))


def _forward(x: Array, gain: Array, offset: Array) -> tuple[Array, tuple[Array, ...]]:
    winner, best, before = winners(_scaled(x, gain, offset), x)
    return best, (winner, before, gain)


def _backward(saved: tuple[Array, ...], g: Array) -> tuple[Array, ...]:
    (winner, before, gain), (count, rows, columns, channels) = saved, g.shape
    passed = spread(winner, g).reshape(count, 2 * rows, 2 * columns, channels)
    g, before = (norms.by_group(own, len(gain)).astype(jnp.float32) for own in (g, before))
    return _scaled(passed, gain, jnp.zeros_like(gain)), *norms.sums(g * before, g)


of_scaled.defvjp(_forward, _backward)
