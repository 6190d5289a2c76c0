"""patchjet's own network, built for accuracy per second.

It starts on whitened blocks of 2x2 pixels, so that no layer runs at full resolution.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from engine.models import layers, primitives

_BLOCK = 2
_VARIANCE_FLOOR = 5e-4  # keeps JPEG noise, in the directions of least variance, from growing


class Whiten(nn.Module):
    """ZCA whitening of blocks, fitted once: [N, H, W, C] to [N, H / 2, W / 2, 4 C]."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        height, width = (side // _BLOCK * _BLOCK for side in x.shape[1:3])
        blocks = primitives.space_to_depth(x[:, :height, :width], _BLOCK)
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


class Jet(nn.Module):
    width: int
    stages: int
    outputs: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        def conv(x: Array, name: str, filters: int, pool: bool = False) -> Array:
            x = layers.Conv(filters, name=name.format("conv"))(x)
            # Pooling first leaves a quarter of the values to BatchNorm and ReLU.
            x = primitives.max_pool(x) if pool and min(x.shape[1:3]) > 1 else x
            return nn.relu(layers.Norm(not train, name=name.format("bn"))(x))

        x = conv(Whiten(name="stage0_whiten")(x), "stage0_{}", self.width)
        for stage in range(1, self.stages):
            x = conv(x, f"stage{stage}_{{}}1", 2 * stage * self.width, pool=True)
        if self.stages == 4:
            x += conv(x, "stage3_{}2", x.shape[3])
        x = layers.Features(name="features")(x)
        # A label may be of the whole image, of its centre (PCam's is), or of one small spot.
        rows, columns = (slice(side // 3, side - side // 3) for side in x.shape[1:3])
        pooled = [x.mean((1, 2)), x[:, rows, columns].mean((1, 2)), x.max((1, 2))]
        return layers.output_layer(self.outputs)(jnp.concatenate(pooled, 1))
