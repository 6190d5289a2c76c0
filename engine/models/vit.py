"""The vision transformer, in the variants that pathology and X-ray encoders use.

It always starts from published weights, so its own are initialised with constants.
"""

import math
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from engine.errors import UserError
from engine.models import layers


@dataclass(frozen=True)
class ViT:
    """The first stage cuts patches, each block is another, and the last one also pools."""

    patch: int
    grid: int  # patches along a side of the table of positions
    antialias: bool  # when that table is resized
    registers: int
    width: int
    depth: int
    heads: int
    hidden: int
    swiglu: bool
    layer_scale: bool
    epsilon: float
    mean: layers.Colour
    deviation: layers.Colour
    pooling: str = "cls"

    @property
    def stages(self) -> int:
        return 1 + self.depth

    def require_whole_patches(self, side: int, cropped: bool = False) -> None:
        if side % self.patch:
            flag = "crop" if cropped else "image_size"
            below = side // self.patch * self.patch
            fitting = " or ".join(f"--{flag}={n}" for n in (below, below + self.patch) if n)
            raise UserError(
                f"This network sees patches of {self.patch} pixels, so it would miss the edge of "
                f"an image of {side}. Use {fitting}."
            )

    def stage(self, number: int, x: Any, mode: layers.Mode) -> Any:
        """Pixels [N, S, S, C], then tokens [N, 1 + registers + patches, width], then [N, D].

        Tokens travel in a list, with what the pooling `depths` has taken from earlier blocks.
        """
        if number == 0:
            x = layers.standardised(x, self.mean, self.deviation)
            size = self.patch
            cut = layers.Conv(self.width, size, size, "VALID", True, name="stage0_patches")
            return [Tokens(self, name="stage0_tokens")(cut(x, mode))]
        x, *pooled = x
        x = self._block(f"stage{number}_", x, mode, last=number == self.depth)
        if number == self.depth:
            x = self._norm(f"stage{number}_norm", x.astype(jnp.float32))
            return jnp.concatenate(pooled + self._pooled(x), 1)
        # Texture, which tells tissues apart, has faded by the last block.
        if self.pooling == "depths" and number in (self.depth // 3, 2 * self.depth // 3):
            pooled += self._pooled(nn.standardize(x.astype(jnp.float32), epsilon=self.epsilon))
        return [x, *pooled]

    def _pooled(self, x: Array) -> list[Array]:
        parts = self.pooling.replace("depths", "cls+mean").split("+")
        return [x[:, 0] if part == "cls" else x[:, 1 + self.registers :].mean(1) for part in parts]

    def _block(self, prefix: str, x: Array, mode: layers.Mode, last: bool) -> Array:
        def dense(name: str, units: int, x: Array) -> Array:
            zeros = nn.initializers.zeros
            return nn.Dense(units, dtype=x.dtype, kernel_init=zeros, name=prefix + name)(x)

        def scaled(name: str, x: Array) -> Array:
            return LayerScale(name=prefix + name)(x) if self.layer_scale else x

        y = self._norm(prefix + "norm1", x)
        if last:  # after this attention, the patches no longer reach the class token
            y = self._as_feature_map(y)
            x = x[:, :1] if self.pooling == "cls" else x
        qkv = dense("qkv", 3 * self.width, y).reshape(*y.shape[:2], 3, self.heads, -1)
        y = mode.kernels.attend(qkv[:, : x.shape[1], 0], qkv[:, :, 1], qkv[:, :, 2])
        x += scaled("scale1", dense("projection", self.width, y.reshape(x.shape)))
        y = self._norm(prefix + "norm2", x)
        if self.swiglu:
            gate, y = jnp.split(dense("widen", 2 * self.hidden, y), 2, -1)
            y *= nn.silu(gate)
        else:
            y = _gelu(dense("widen", self.hidden, y))
        return x + scaled("scale2", dense("narrow", self.width, y))

    def _norm(self, name: str, x: Array) -> Array:
        return nn.LayerNorm(self.epsilon, dtype=x.dtype, name=name)(x)

    def _as_feature_map(self, x: Array) -> Array:
        leading, patches = jnp.split(x, [1 + self.registers], 1)
        side = math.isqrt(patches.shape[1])
        seen = layers.FeatureMap()(patches.reshape(-1, side, side, self.width))
        return jnp.concatenate([leading, seen.reshape(patches.shape)], 1)


class Tokens(nn.Module):
    """Patches [N, S, S, width] get their positions, and follow the class token and registers."""

    vit: ViT

    @nn.compact
    def __call__(self, x: Array) -> Array:
        vit, zeros, (count, side, _, width) = self.vit, nn.initializers.zeros, x.shape
        leading = self.param("leading", zeros, (1, 1 + vit.registers, width))
        positions = self.param("positions", zeros, (vit.grid, vit.grid, width))
        patches = (x + _resized(positions, side, vit.antialias)[None]).reshape(count, -1, width)
        leading = jnp.broadcast_to(leading, (count, *leading.shape[1:]))
        return jnp.concatenate([leading, patches], 1).astype(x.dtype)


class LayerScale(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        gain = self.param("scale", nn.initializers.ones, x.shape[2:])
        return x * gain.astype(x.dtype)[None, None]


def _resized(table: Array, side: int, antialias: bool) -> Array:
    """PyTorch's bicubic resizing, whose kernel is JAX's with antialiasing and OpenCV's without."""
    if side == len(table):
        return table
    if antialias:
        return jax.image.resize(table, (side, side, table.shape[2]), "cubic")
    import cv2

    mix = cv2.resize(
        np.eye(len(table), dtype="f"), (len(table), side), interpolation=cv2.INTER_CUBIC
    )
    return jnp.einsum("ai,bj,ijd->abd", mix, mix, table, precision="highest")


def _gelu(x: Array) -> Array:
    """The exact one. JAX's own goes through erfc, which is slower."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + lax.erf(wide * 0.5**0.5))).astype(x.dtype)
