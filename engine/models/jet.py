"""patchjet's own network, built for accuracy per second.

It starts on whitened blocks of 2x2 pixels, so that no layer runs at full resolution.
"""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from engine.models import layers

_BLOCK = 2
_VARIANCE_FLOOR = 5e-4  # keeps JPEG noise, in the directions of least variance, from growing


class Whiten(nn.Module):
    """ZCA whitening of blocks, fitted once: [N, H, W, C] to [N, H / 2, W / 2, 4 C]."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        count, rows, columns = x.shape[0], x.shape[1] // _BLOCK, x.shape[2] // _BLOCK
        blocks = x[:, : rows * _BLOCK, : columns * _BLOCK].reshape(count, rows, _BLOCK, columns, -1)
        blocks = blocks.swapaxes(2, 3).reshape(count, rows, columns, -1)
        fitted = self.variable(layers.FITTED, "whitening", _fit_whitening, blocks).value
        centred = (blocks - fitted["mean"][None, None, None]).astype(x.dtype)
        return centred @ fitted["matrix"].astype(x.dtype)


def _fit_whitening(blocks: Array) -> dict[str, Array]:
    values = blocks.astype(jnp.float32).reshape(-1, blocks.shape[3])
    mean = values.mean(0)
    centred = values - mean[None]
    covariance = jnp.matmul(centred.T, centred, precision="highest") / len(values)
    variances, axes = jnp.linalg.eigh(covariance)
    gains = (variances + _VARIANCE_FLOOR) ** -0.5
    return {"mean": mean, "matrix": jnp.matmul(axes * gains[None], axes.T, precision="highest")}


def _passing_on(key: Array, shape: Any, dtype: Any = jnp.float32) -> Array:
    """Of [3, 3, C, K]: the first filters copy their input, so that early steps train a shallow
    network, which learns sooner (Jordan, 2024). The others are random."""
    copies = jnp.zeros(shape, dtype).at[1, 1].set(0.5 * jnp.eye(shape[2], shape[3], dtype=dtype))
    random = nn.initializers.glorot_uniform()(key, shape, dtype)
    return copies + random.at[..., : shape[2]].set(0)


@dataclass(frozen=True)
class Jet:
    width: int
    stages: int

    def stage(self, number: int, x: Array, mode: layers.Mode) -> Array:
        def conv(x: Array, suffix: str, filters: int, pool: bool = False) -> Array:
            residual = suffix == "2"  # whose input is passed on anyway
            start = nn.initializers.glorot_uniform() if residual else _passing_on
            layer = layers.Conv(filters, kernel_init=start, name=f"stage{number}_conv{suffix}")
            # Pooling first leaves a quarter of the values to BatchNorm and ReLU.
            x = layer.and_pool(x, mode) if pool and min(x.shape[1:3]) > 1 else layer(x, mode)
            return layers.Norm(then="relu", name=f"stage{number}_bn{suffix}")(x, mode)

        if number == 0:
            x = conv(Whiten(name="stage0_whiten")(x), "", self.width)
        else:
            x = conv(x, "1", 2 * number * self.width, pool=True)
        if number == 3:
            x += conv(x, "2", x.shape[3])
        return layers.FeatureMap()(x) if number == self.stages - 1 else x


def whole_centre_and_peak(x: Array) -> Array:
    """A label may be of the whole image, of its centre (PCam's is), or of one small spot."""
    rows, columns = (slice(side // 3, side - side // 3) for side in x.shape[1:3])
    return jnp.concatenate([x.mean((1, 2)), x[:, rows, columns].mean((1, 2)), _peak(x)], 1)


@jax.custom_jvp
def _peak(x: Array) -> Array:
    """[N, H, W, C] to [N, C]."""
    return x.max((1, 2))


@_peak.defjvp
def _peak_tangent(given: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """JAX's own divides by the count of values equal to the peak. XLA may compute them a second
    time with another rounding, and then there are none."""
    x, tangent = (own.reshape(len(own), -1, own.shape[3]) for own in (*given, *tangents))
    first = jax.nn.one_hot(x.argmax(1), x.shape[1], dtype=x.dtype, axis=1)
    return _peak(*given), (tangent * first).sum(1)
