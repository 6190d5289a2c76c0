"""Optimizers and schedules.

The optimizers run at a rate of 1 and the step scales their updates, so that runs which differ in
learning rate or length share one compiled step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from engine.models.kernels import Kernels
from engine.models.layers import stage_of
from engine.training.muon import muon

USUAL_RATES = {"sgd": 0.01, "adam": 1e-3, "adamw": 1e-3, "rmsprop": 1e-3, "muon": 5e-3}
_WARMUP = 0.1  # of the run
_HEAD_GAIN = 30  # a rate that spares pretrained stages would leave a new head near zero


@dataclass(frozen=True)
class Optimizer:
    optimizer: str
    momentum: float
    weight_decay: float
    schedule: str

    def build(
        self, is_hidden: Callable[[tuple[str, ...]], bool], dtype: str, on: Kernels
    ) -> optax.GradientTransformation:
        """SGD, Adam and RMSprop have Keras's constants."""

        def choice(path: Any, value: Array) -> str:
            hidden_kernel = value.ndim > 1 and is_hidden(tuple(part.key for part in path))
            return "muon" if hidden_kernel else "adam"

        match self.optimizer:
            case "sgd":
                return optax.sgd(1.0, self.momentum or None)
            case "rmsprop":
                return optax.rmsprop(1.0, decay=0.9, eps=1e-7)
            case "adam":  # Keras adds its epsilon before the bias correction
                constants = ("learning_rate", "b1", "b2", "eps_root")
                adam = optax.inject_hyperparams(optax.adam, constants)
                return adam(1.0, eps=lambda step: 1e-7 * (1 - 0.999 ** (step + 1.0)) ** -0.5)
            case "adamw":
                return optax.adamw(1.0, weight_decay=self.weight_decay, mask=_kernels)
        orthogonal = optax.chain(
            muon(self.momentum, dtype, on.free_padding),
            optax.add_decayed_weights(self.weight_decay),
            optax.scale(-1),
        )
        both = {"muon": orthogonal, "adam": optax.adam(1.0, nesterov=True)}
        return optax.partition(both, lambda params: jax.tree.map_with_path(choice, params))

    def share(self, progress: Array) -> Array:
        """Of the peak rate, when `progress` of the run is over."""
        warming, decayed = progress / _WARMUP, (progress - _WARMUP) / (1 - _WARMUP)
        match self.schedule:
            case "linear":
                return jnp.minimum(warming, 1 - decayed)
            case "cosine":
                return jnp.minimum(warming, (1 + jnp.cos(jnp.pi * jnp.maximum(decayed, 0))) / 2)
            case "step":
                return jnp.where(progress < 0.5, 1.0, 0.1)
        return jnp.ones(())


def by_depth(moves: dict[str, Any], decay: float) -> dict[str, Any]:
    """Each stage moves `decay` times as far as the one after it, and the new head much further."""
    stages = {layer: n for layer in moves if (n := stage_of(layer)) < math.inf}
    shares = {layer: decay ** (max(stages.values()) - n) for layer, n in stages.items()}
    head = _HEAD_GAIN if stages else 1
    return {layer: optax.tree.scale(shares.get(layer, head), move) for layer, move in moves.items()}


def _kernels(params: Any) -> Any:
    return jax.tree.map(lambda value: value.ndim > 1, params)
