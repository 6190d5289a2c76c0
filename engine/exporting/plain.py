"""The model's layers as the standard operations that other runtimes know, and run fast."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from engine.models.classifier import Classifier, Variables
from engine.models.kernels.portable import Kernels, Margins, direct
from engine.models.layers import Mode


class PlainKernels(Kernels):
    """The portable ones are shaped by their gradients, which an exported model does not have."""

    def scaled(self, x: Array, gain: Array, offset: Array, relu: bool) -> Array:
        y = x * jnp.broadcast_to(gain, x.shape) + jnp.broadcast_to(offset, x.shape)
        return nn.relu(y) if relu else y

    def convolve(self, x: Array, kernel: Array, stride: int, padding: str | Margins) -> Array:
        return direct(stride, padding, x, kernel)

    def attend(self, queries: Array, keys: Array, values: Array) -> Array:
        return nn.dot_product_attention(queries, keys, values)

    def max_pool(self, x: Array) -> Array:
        return nn.max_pool(x, (2, 2), (2, 2))

    def scaled_and_pooled(self, x: Array, gain: Array, offset: Array) -> Array:
        return self.max_pool(self.scaled(x, gain, offset, False))

    def overlapping_max_pool(self, x: Array) -> Array:
        return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))


def probabilities(model: Classifier, weights: Variables, x: Array, views: int) -> Array:
    """float32 [N, classes] of pictures or rows, or [1, classes] of one bag's [tiles, features]."""
    if model.preprocessing.in_parts:
        x = jnp.pad(x, ((0, 0), (0, 1)), constant_values=1)[None]
    # In one batch, the views share one copy of the network.
    seen = model.preprocessing.views(x, views)
    with nn.intercept_methods(_whole_layer_norms):
        each = model.probabilities(weights, jnp.concatenate(seen), 1, Mode(PlainKernels()))
    return each.reshape(len(seen), -1, each.shape[1]).mean(0) if len(seen) > 1 else each


@jax.jit
def patchjet_layer_norm(x: Array, gain: Array, offset: Array, epsilon: float) -> Array:
    """The translation knows it by this name."""
    return jax.nn.standardize(x, epsilon=epsilon) * jnp.broadcast_to(
        gain, x.shape
    ) + jnp.broadcast_to(offset, x.shape)


def _whole_layer_norms(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    usual = type(layer) is nn.LayerNorm and context.method_name == "__call__" and not kwargs
    if not usual or (layer.reduction_axes, layer.feature_axes, len(args)) != (-1, -1, 1):
        return call(*args, **kwargs)
    own, ones = layer.variables.get("params", {}), np.ones(args[0].shape[-1], np.float32)
    gain, offset = own.get("scale", ones), own.get("bias", 0 * ones)
    return patchjet_layer_norm(args[0], gain, offset, layer.epsilon)
