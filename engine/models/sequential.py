"""A blueprint as a backbone, initialised as Keras does it. Each pooling ends a stage."""

from dataclasses import dataclass

import flax.linen as nn
from jax import Array

from engine.models import blueprints as plan
from engine.models import layers

GLOROT = nn.initializers.glorot_uniform()


@dataclass(frozen=True)
class Sequential:
    blueprint: tuple[plan.Layer, ...]

    @property
    def stages(self) -> int:
        return self.blueprint.count(plan.Pool()) + 1

    def stage(self, number: int, x: Array, mode: layers.Mode) -> Array:
        for position, layer in enumerate(self.blueprint):
            if self.blueprint[:position].count(plan.Pool()) != number:
                continue
            name = f"stage{number}_{type(layer).__name__.lower()}{position}"
            match layer:
                case plan.Conv(filters, size, stride, padding):
                    pool = self.blueprint[position + 1] == plan.Pool()  # first, for fewer ReLUs
                    conv = layers.Conv(filters, size, stride, padding, True, name=name)
                    x = layers.relu(conv.and_pool(x, mode) if pool else conv(x, mode))
                case plan.Dense(units, activation):
                    dense = nn.Dense(units, kernel_init=GLOROT, dtype=x.dtype, name=name)
                    x = getattr(nn, activation)(dense(x))
                case plan.Dropout(rate):
                    x = layers.Dropout(rate, name=name)(x, mode)
                case plan.Norm(momentum, epsilon):
                    then = "pool" if self.blueprint[position + 1] == plan.Pool() else ""
                    x = layers.Norm(momentum, epsilon, then, name=name)(x, mode)
                case plan.Pool():  # the layer before it has pooled
                    assert isinstance(self.blueprint[position - 1], plan.Conv | plan.Norm)
                case plan.Flatten():
                    x = layers.FeatureMap()(x).reshape(x.shape[0], -1)
        return x
