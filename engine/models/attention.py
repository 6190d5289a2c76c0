"""Gated attention over a bag of tiles (Ilse, Tomczak and Welling, 2018)."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from engine.models import layers

MODELS = ("attention", "mean_pooling")
SOWN = "intermediates"  # holds the logarithm of each row's summed attention, [N]
_DROPOUT = 0.25
# Larger first weights may pass over rare tiles and never learn of them, and zeros learn slowly.
_NEARLY_EVEN = nn.initializers.normal(0.025)


@dataclass(frozen=True)
class Attention:
    """[N, tiles, features + 1], whose last column marks the real tiles, to [N, width]."""

    width: int
    attends: bool
    stages = 1

    def stage(self, number: int, x: Array, mode: layers.Mode) -> Array:
        def dense(name: str, units: int, x: Array, **start: Any) -> Array:
            return nn.Dense(units, dtype=x.dtype, name=f"stage0_{name}", **start)(x)

        tiles = nn.relu(dense("tiles", self.width, x[..., :-1]))
        tiles = layers.Dropout(_DROPOUT, name="stage0_dropout")(tiles, mode)
        attention = jnp.zeros(x.shape[:2])
        if self.attends:
            signal, gate = jnp.split(dense("gates", self.width, tiles), 2, -1)
            gated = nn.tanh(signal) * nn.sigmoid(gate)
            attention += dense("attention", 1, gated, kernel_init=_NEARLY_EVEN)[..., 0]
        return Pool(name="stage0_pool")(tiles, jnp.where(x[..., -1] > 0, attention, -1e9))


class Pool(nn.Module):
    def __call__(self, tiles: Array, attention: Array) -> Array:
        self.sow(SOWN, "attention", jax.nn.logsumexp(attention, 1))
        return jnp.einsum("nt,ntw->nw", jax.nn.softmax(attention), tiles, precision="highest")
