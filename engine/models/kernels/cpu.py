"""The CPU's faster kernels. They are chosen by shape, so they need a fixed batch size."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from engine.models.kernels import norms, pieces, pooling, windows, winograd
from engine.models.kernels.portable import Curve, Kernels, Margins, biased

_settled = lax.optimization_barrier


class CpuKernels(Kernels):
    # Or XLA would drop the barriers before it fuses loops.
    compiler_options = {"xla_disable_hlo_passes": "cse_barrier_expander"}  # noqa: RUF012
    scoring_pixels = 16 * 96**2  # few enough to stay in the cache
    steps_per_dispatch = 1  # a dispatch costs little beside a step, and a loop gains nothing
    free_padding = 0

    def settled(self, values: Any) -> Any:
        return _settled(values)

    def sum_and_squares(self, x: Array) -> tuple[Array, Array]:
        return x.sum(1), (x * x).sum(1)

    def scaled(self, x: Array, gain: Array, offset: Array, relu: bool) -> Array:
        gain, offset = self.settled((gain, offset))  # or they are redone for every value
        return _scaled(relu, x, gain, offset)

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
        return self.settled(self.max_pool(self.scaled(x, gain, offset, False)))

    def convolve(self, x: Array, kernel: Array, stride: int, padding: str | Margins) -> Array:
        if len(kernel) == stride > 1:
            return super().convolve(x, kernel, stride, padding)
        return _convolved(None, x, kernel, stride, padding)

    def convolve_and_pool(
        self, x: Array, kernel: Array, bias: Array | None, stride: int, padding: str | Margins
    ) -> Array:
        return biased(_convolved(self, x, kernel, stride, padding), bias)

    def attend(self, queries: Array, keys: Array, values: Array) -> Array:
        if queries.dtype != jnp.float32:
            return super().attend(queries, keys, values)
        queries *= queries.shape[3] ** -0.5
        queries, keys, values = (x.swapaxes(1, 2) for x in (queries, keys, values))
        scores = jnp.einsum("nhqd,nhkd->nhqk", queries, keys)
        weights = jnp.exp(scores - lax.stop_gradient(scores.max(3, keepdims=True)))
        # Dividing the result, not the larger weights, saves a pass over them.
        return (weights @ values / weights.sum(3, keepdims=True)).swapaxes(1, 2)


def _convolved(
    pooler: Kernels | None, x: Array, kernel: Array, stride: int, padding: str | Margins
) -> Array:
    if x.dtype != jnp.float32:  # as tensor cores do: bfloat16 in and out, and float32 sums
        wide, kernel = (_as_bfloat16(values.astype(jnp.float32)) for values in (x, kernel))
        return _as_bfloat16(_convolved(pooler, wide, kernel, stride, padding)).astype(x.dtype)
    size, _, channels, _ = kernel.shape
    if isinstance(padding, str):
        padding = tuple(lax.padtype_to_pads(x.shape[1:3], (size,) * 2, (stride,) * 2, padding))
    method: pieces.Method = windows.Unfolded(stride, padding)
    if channels < 8:
        method = windows.FewChannels(stride, padding)
    elif (size, stride) == (3, 1) and (tile := winograd.best_tile(x, padding)):
        method = winograd.Winograd(tile, padding)
    return pieces.convolve(method, pooler, x, kernel)


def _scaled_backward(relu: bool, saved: tuple[Array, ...], g: Array) -> tuple[Array, ...]:
    x, gain, _ = saved
    groups, channels = gain.shape
    if relu:
        g = jnp.where(norms.plainly_scaled(False, *saved) > 0, g, 0)
    # XLA vectorises a sum of products only if it is short.
    short = -1, math.gcd(x.size // gain.size, 16), channels
    values, passed = _settled([own.astype(jnp.float32).reshape(short) for own in _settled((x, g))])
    parts = _settled(norms.sums(passed * values, passed))
    d_x = (norms.by_group(passed, groups) * gain[:, None]).astype(x.dtype).reshape(x.shape)
    return d_x, *(norms.by_group(part, groups).sum(1) for part in parts)


_scaled = jax.custom_vjp(norms.plainly_scaled, nondiff_argnums=(0,))
_scaled.defvjp(lambda *given: (norms.plainly_scaled(*given), given[1:]), _scaled_backward)


def _as_bfloat16(x: Array) -> Array:
    """XLA would skip a mere conversion there and back."""
    return lax.reduce_precision(x, 8, 7)
