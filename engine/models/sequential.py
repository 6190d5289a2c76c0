"""A blueprint as a Flax network, initialised as Keras does it."""

import flax.linen as nn
from jax import Array

from engine.models import blueprints as plan
from engine.models import layers, primitives


class Sequential(nn.Module):
    blueprint: tuple[plan.Layer, ...]
    outputs: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        glorot, stage = nn.initializers.glorot_uniform(), 0
        for position, layer in enumerate(self.blueprint):
            name = f"stage{stage}_{type(layer).__name__.lower()}{position}"
            match layer:
                case plan.Conv(filters, size, stride, padding):
                    x = layers.Conv(filters, size, stride, padding, True, name=name)(x)
                    if self.blueprint[position + 1] == plan.Pool():
                        x = primitives.max_pool(x)  # the same result, with a quarter of the ReLUs
                    x = nn.relu(x)
                case plan.Dense(units, activation):
                    dense = nn.Dense(units, kernel_init=glorot, dtype=x.dtype, name=name)
                    x = getattr(nn, activation)(dense(x))
                case plan.Dropout(rate):
                    x = nn.Dropout(rate, deterministic=not train, name=name)(x)
                case plan.Norm(momentum, epsilon):
                    x = layers.Norm(not train, momentum, epsilon, name=name)(x)
                case plan.Pool():
                    if not isinstance(self.blueprint[position - 1], plan.Conv):
                        x = primitives.max_pool(x)
                    stage += 1
                case plan.Flatten():
                    x = layers.Features(name="features")(x).reshape(len(x), -1)
        return nn.Dense(self.outputs, kernel_init=glorot, name="output")(x)
