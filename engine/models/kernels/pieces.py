"""Convolving on a CPU. Training takes a few images at a time, so that they stay in the cache.

Only the input is kept for the gradient, and the larger map before a pooling is never whole.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from engine.models.kernels import pooling
from engine.models.kernels.portable import Kernels

_CACHED_VALUES = 2 * 10**6  # a batch that passes through fewer gains nothing from a loop


class Method(Protocol):
    """One way to convolve [N, H, W, C]. It is hashable, and knows its stride and margins."""

    @property
    def in_one_pass(self) -> bool:
        """Whether `forward` stores nothing but its result."""

    def weights(self, kernel: Array) -> Array:
        """The kernel [k, k, C, K] in the form that the method uses."""

    def kernel_gradient(self, d_weights: Array) -> Array: ...

    def fewest_images(self, x: Array, weights: Array) -> float:
        """That keep its matrix products at full speed."""

    def values_between(self, x: Array, weights: Array) -> int:
        """That it stores for all of `x` on the way to a result."""

    def forward(self, x: Array, weights: Array) -> Array: ...

    def backward(self, x: Array, weights: Array, g: Array) -> tuple[Array, Array]:
        """Gradients for `x` and for `weights`."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
@functools.partial(jax.jit, static_argnums=(0, 1))
def convolve(method: Method, pooler: Kernels | None, x: Array, kernel: Array) -> Array:
    """Then pooled 2x2, if there is a `pooler`. Scoring's batches are small, and stay whole."""
    y = method.forward(x, method.weights(kernel))
    return pooling.maxima(pooling.even(y)) if pooler else y


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(method: Method, pooler: Kernels | None, x: Array, kernel: Array) -> tuple[Array, Any]:
    x, weights = lax.optimization_barrier(x), method.weights(kernel)  # or each use computes x anew

    def work(x: Array) -> tuple[Any, None]:
        y = method.forward(x, weights)
        results = pooler.winner_and_best(pooling.even(pooler.settled(y))) if pooler else (None, y)
        return results, None

    size = len(x) if method.in_one_pass and not pooler else _piece_size(method, x, weights)
    (winner, y), _ = _in_pieces(work, size, x)
    return y, (x, weights, winner)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(method: Method, pooler: Kernels | None, saved: Any, g: Array) -> tuple[Array, Array]:
    x, weights, winner = saved

    def work(x: Array, winner: Array, g: Array) -> tuple[Array, Array]:
        if pooler:
            count, rows, columns, filters = jax.eval_shape(method.forward, x, weights).shape
            g = pooling.spread(*pooler.settled((winner, g)))
            g = g.reshape(count, rows // 2 * 2, columns // 2 * 2, filters)
            g = jnp.pad(g, ((0, 0), (0, rows % 2), (0, columns % 2), (0, 0)))
        return method.backward(x, weights, g)

    d_x, d_weights = _in_pieces(work, _piece_size(method, x, weights), x, winner, g)
    return d_x, method.kernel_gradient(d_weights)


convolve.defvjp(_forward, _backward)


def _piece_size(method: Method, x: Array, weights: Array) -> int:
    """Pieces are equal, so that only one is compiled."""
    count, fewest = len(x), math.ceil(method.fewest_images(x, weights))
    if method.values_between(x, weights) < _CACHED_VALUES:
        return count
    return next((size for size in range(fewest, count) if count % size == 0), count)


def _in_pieces(work: Callable[..., tuple[Any, Any]], size: int, *batch: Any) -> tuple[Any, Any]:
    """`work` on `size` images at a time. Its first results are joined, and its second summed."""
    count = len(batch[0])
    if size == count:
        joined, summed = work(*batch)
        return jax.tree.map(lax.optimization_barrier, joined), summed

    @jax.jit  # so that it is traced once
    def on_piece(start: Array) -> tuple[Any, Any]:
        return work(*jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), batch))

    def add(number: Array, so_far: tuple[Any, Any]) -> tuple[Any, Any]:
        start = (number * size).astype(jnp.uint32)
        own, shared = on_piece(start)
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(put, so_far[0], own), jax.tree.map(lax.add, so_far[1], shared)

    own, shared = on_piece.eval_shape(jax.ShapeDtypeStruct((), jnp.uint32))
    joined = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(count, *x.shape[1:])), own)
    return lax.fori_loop(0, count // size, add, (joined, jax.tree.map(jnp.zeros_like, shared)))
