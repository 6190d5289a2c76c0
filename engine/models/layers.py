"""The layers that the networks share. Weights are float32; arithmetic follows the input."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from engine.models import primitives

FITTED = "fitted"  # variables computed once, from the training sample that `init` is given


class Conv(nn.Module):
    filters: int
    size: int = 3
    stride: int = 1
    padding: str | primitives.Margins = "SAME"
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[3], self.filters)
        kernel = self.param("kernel", nn.initializers.glorot_uniform(), shape)
        y = primitives.convolve(x, kernel.astype(x.dtype), self.stride, self.padding)
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.filters,))
            y += bias.astype(x.dtype)[None, None, None]
        return y


class Norm(nn.Module):
    """BatchNorm over the last axis.

    It ends as one multiply-add per value, which XLA folds into the neighbouring operation.
    """

    use_running_average: bool
    momentum: float = 0.9
    epsilon: float = 1e-5
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, width)
        running_variance = self.variable("batch_stats", "var", jnp.ones, width)
        mean, variance = running_mean.value, running_variance.value
        if not self.use_running_average:
            values = x.astype(jnp.float32).reshape(-1, x.shape[-1])
            moments = jnp.stack([values.mean(0), (values * values).mean(0)])
            moments = lax.optimization_barrier(moments)
            mean, square = lax.pmean(moments, self.axis_name) if self.axis_name else moments
            variance = jnp.maximum(square - mean * mean, 0)
            running_mean.value += (1 - self.momentum) * (mean - running_mean.value)
            running_variance.value += (1 - self.momentum) * (variance - running_variance.value)
        gain = self.param("scale", nn.initializers.ones, (width,))
        gain *= lax.rsqrt(variance + self.epsilon)
        offset = self.param("bias", nn.initializers.zeros, (width,)) - mean * gain
        # Without the barrier XLA would redo this for every value.
        gain, offset = lax.optimization_barrier((gain, offset))
        y = x * jnp.broadcast_to(gain, x.shape) + jnp.broadcast_to(offset, x.shape)
        return y.astype(x.dtype)


class Features(nn.Module):
    """Marks a network's last spatial activations, where Grad-CAM is taken."""

    def __call__(self, x: Array) -> Array:
        return x


def output_layer(outputs: int) -> nn.Dense:
    """Zeros, so that a new head does not disturb pretrained weights with random gradients."""
    return nn.Dense(outputs, kernel_init=nn.initializers.zeros, name="output")
