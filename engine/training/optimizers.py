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

from engine.models.layers import stage_of

USUAL_RATES = {"sgd": 0.01, "adam": 1e-3, "adamw": 1e-3, "rmsprop": 1e-3, "muon": 5e-3}
_WARMUP = 0.1  # of the run
_HEAD_GAIN = 30  # a rate that spares pretrained stages would leave a new head near zero


@dataclass(frozen=True)
class Optimizer:
    optimizer: str
    momentum: float
    weight_decay: float
    schedule: str

    def build(self, is_hidden: Callable[[tuple[str, ...]], bool]) -> optax.GradientTransformation:
        """SGD, Adam and RMSprop have Keras's constants."""

        def as_matrix(path: Any, value: Array) -> Any:
            """Muon for every hidden kernel. Unless told, it would leave convolutions to Adam."""
            if value.ndim < 2 or not is_hidden(tuple(part.key for part in path)):
                return None
            return optax.contrib.MuonDimensionNumbers(tuple(range(value.ndim - 1)), value.ndim - 1)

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
        return optax.contrib.muon(
            1.0,
            beta=self.momentum,
            ns_steps=3,  # five orthogonalise better, but train no better
            weight_decay=self.weight_decay,
            muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(as_matrix, params),
            consistent_rms=0.2,  # steps as large as Adam's, so that one rate serves both
        )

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
