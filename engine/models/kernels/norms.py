"""BatchNorm's two passes over groups of examples, with gradients that move little memory."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Pair = tuple[Array, Array]


def by_group(x: Array, groups: int) -> Array:
    """[N, ..., C] as [groups, values, C]."""
    return x.reshape(groups, -1, x.shape[-1])


def sums(first: Array, second: Array) -> Pair:
    """Of [groups, values, C] over values, as one reduction."""
    zeros = np.float32(0), np.float32(0)
    return lax.reduce((first, second), zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), [1])


@jax.custom_vjp
def sum_and_squares(x: Array) -> Pair:
    return sums(x, x * x)


sum_and_squares.defvjp(
    lambda x: (sum_and_squares(x), x), lambda x, g: (g[0][:, None] + 2 * x * g[1][:, None],)
)


def plainly_scaled(relu: bool, x: Array, gain: Array, offset: Array) -> Array:
    y = by_group(x, len(gain)) * gain[:, None] + offset[:, None]
    y = y.astype(x.dtype).reshape(x.shape)
    return jax.nn.relu(y) if relu else y


def _scaled_backward(relu: bool, saved: tuple[Array, ...], g: Array) -> tuple[Array, ...]:
    """Each pass finds again where ReLU was open, in its own words, or XLA would store that."""
    x, gain, offset = by_group(saved[0], len(saved[1])), saved[1][:, None], saved[2][:, None]
    summed = passed = g.astype(jnp.float32).reshape(x.shape)
    if relu:
        summed = jnp.where(x * -gain < offset, summed, 0)
        passed = jnp.where(x * (2 * gain) > -2 * offset, passed, 0)
    return (passed * gain).astype(x.dtype).reshape(g.shape), *sums(summed * x, summed)


scaled = jax.custom_vjp(plainly_scaled, nondiff_argnums=(0,))
scaled.defvjp(lambda *given: (plainly_scaled(*given), given[1:]), _scaled_backward)
