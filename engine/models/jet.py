"""patchjet's own network, built for accuracy per second.

It starts on whitened blocks of 4x4 pixels, so that no layer runs at full resolution.
"""

import os, json
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from engine.models import layers, primitives, symmetry

X = json.loads(os.environ.get("JET", "{}"))
_BLOCK = X.get("block", 4)


class Whiten(nn.Module):
    """ZCA whitening of blocks, fitted once. It commutes with flips and turns."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        height, width = (side // _BLOCK * _BLOCK for side in x.shape[1:3])
        blocks = primitives.space_to_depth(x[:, :height, :width], _BLOCK)
        fitted = self.variable(layers.FITTED, "whitening", _fit_whitening, blocks).value
        centred = (blocks - fitted["mean"][None, None, None]).astype(x.dtype)
        return centred @ fitted["matrix"].astype(x.dtype)


def _fit_whitening(blocks: Array) -> dict[str, Array]:
    values = blocks.astype(jnp.float32).reshape(-1, blocks.shape[3])
    colours = values.shape[1] // _BLOCK**2
    moves = symmetry.pixel_moves(_BLOCK)[:, :, None] * colours + np.arange(colours)
    moves = moves.reshape(symmetry.VIEWS, -1)
    mean = values.mean(0)[moves].mean(0)
    centred = values - mean[None]
    covariance = jnp.matmul(centred.T, centred, precision="highest") / len(values)
    variances, axes = jnp.linalg.eigh(covariance[moves[:, :, None], moves[:, None, :]].mean(0))
    # The floor keeps JPEG noise, in the directions of least variance, from being amplified.
    gains = (variances + X.get("eps", 5e-4)) ** -0.5
    return {"mean": mean, "matrix": jnp.matmul(axes * gains[None], axes.T, precision="highest")}


class Jet(nn.Module):
    width: int
    stages: int
    symmetric: bool
    outputs: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        copies = symmetry.VIEWS if self.symmetric else 1

        def conv(
            x: Array, name: str, filters: int, pool: bool = False, block: int = 0, size=3
        ) -> Array:
            if self.symmetric:
                x = symmetry.SymmetricConv(filters, size, block=block, name=name.format("conv"))(x)
            else:
                x = layers.Conv(filters, size, name=name.format("conv"))(x)
            x = primitives.max_pool(x) if pool and min(x.shape[1:3]) > 1 else x
            x = layers.Norm(not train, copies=copies, name=name.format("bn"))(x)
            return getattr(nn, X.get("act", "relu"))(x)

        x = conv(
            Whiten(name="stage0_whiten")(x),
            "stage0_{}",
            self.width,
            block=_BLOCK,
            size=X.get("first", 3),
        )
        for i in range(X.get("d0", 0)):
            x = x + conv(x, f"stage0_{{}}{i}", self.width)
        for stage in range(1, self.stages):
            width = int(self.width * X.get("mult", [2, 4, 8])[stage - 1])
            if X.get("prepool", 1):
                x = conv(primitives.max_pool(x), f"stage{stage}_{{}}1", width)
            else:
                x = conv(x, f"stage{stage}_{{}}1", width, pool=True)
            for i in range(X.get("depth", [1, 1, 1])[stage - 1]):
                x = x + conv(x, f"stage{stage}_{{}}{i + 2}", width)
        x = layers.Features(name="features")(x)
        x = x.reshape(*x.shape[:3], copies, -1).mean(3)
        pooled = [x.mean((1, 2))]
        if X.get("centre", 1):
            rows, columns = (slice(side // 3, side - side // 3) for side in x.shape[1:3])
            pooled.append(x[:, rows, columns].mean((1, 2)))
        if X.get("max", 0):
            pooled.append(x.max((1, 2)))
        return layers.output_layer(self.outputs)(jnp.concatenate(pooled, 1))
