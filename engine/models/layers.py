"""The layers that the networks share. Weights are float32; arithmetic follows the input."""

import math
import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from engine.data.feeds.lanes import Seating
from engine.models.groups import Groups
from engine.models.kernels import PORTABLE
from engine.models.kernels.portable import Kernels, Margins, biased

FITTED = "fitted"  # variables computed once, from the training sample that `init` is given
Colour = tuple[float, ...]  # red, green and blue, from 0 to 1


class Mode(NamedTuple):
    """How a network is run."""

    kernels: Kernels = PORTABLE
    keys: Array | None = None  # [N]: in training each example has its own, on whichever device
    groups: Groups | None = None  # in training; without them, this device has the whole batch
    frozen: int = 0  # stages, from the present one on, that learn nothing
    remat: bool = False  # keeps only each stage's input for the gradient, and computes it again


SCORE = Mode()  # on any platform


def stage_of(layer: str) -> float:
    """The N of a layer called stageN_..., and infinity for others, such as the head."""
    stage = re.match(r"stage(\d+)_", layer)
    return int(stage[1]) if stage else math.inf


def standardised(x: Array, mean: Colour, deviation: Colour) -> Array:
    """Pixels from 0 to 1, [N, H, W, C], as published weights expect them. Grey becomes three."""
    centre, spread = np.array([mean, deviation], np.float32).reshape(2, 1, 1, 1, 3)
    return ((x - centre) / spread).astype(x.dtype)


@jax.custom_jvp
def relu(x: Array) -> Array:
    """Its gradient needs only its result, so cuDNN can apply it as a part of a convolution."""
    return jnp.maximum(x, 0)


# XLA would turn `y > 0` back into a question about the input.
relu.defjvps(lambda tangent, y, _: jnp.where(y != 0, tangent, 0))


class Conv(nn.Module):
    filters: int
    size: int = 3
    stride: int = 1
    padding: str | Margins = "SAME"
    use_bias: bool = False
    kernel_init: nn.initializers.Initializer = nn.initializers.glorot_uniform()

    @nn.compact
    def __call__(self, x: Array, mode: Mode, pool: bool = False) -> Array:
        shape = (self.size, self.size, x.shape[3], self.filters)
        # Flax traces the initialiser at every use, only to check the shape.
        start = self.kernel_init if self.is_initializing() else nn.initializers.zeros
        kernel = self.param("kernel", start, shape)
        bias = self.param("bias", nn.initializers.zeros, shape[3:]) if self.use_bias else None
        kernel, on = kernel.astype(x.dtype), mode.kernels
        if pool:
            return on.convolve_and_pool(x, kernel, bias, self.stride, self.padding)
        return biased(on.convolve(x, kernel, self.stride, self.padding), bias)

    @nn.nowrap
    def and_pool(self, x: Array, mode: Mode) -> Array:
        """2x2. Training need not store the layer's own output, which `explain` shows."""
        return mode.kernels.max_pool(self(x, mode)) if mode.keys is None else self(x, mode, True)


class Norm(nn.Module):
    """BatchNorm over the last axis, with the statistics of each of the batch's groups.

    It ends as one multiply-add per value, which XLA folds into the neighbouring operation.
    """

    momentum: float = 0.9
    epsilon: float = 1e-5
    then: str = ""  # "relu" or "pool": as a part of this layer, its gradient moves less memory

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        width = x.shape[-1]
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, width)
        running_variance = self.variable("batch_stats", "var", jnp.ones, width)
        mean, variance = running_mean.value[None], running_variance.value[None]
        if mode.keys is not None and not mode.frozen:
            groups = mode.groups or Groups(Seating(len(x)))
            x = mode.kernels.settled(x)
            mean, square = groups.moments(mode.kernels, x)
            variance = jnp.maximum(square - mean * mean, 0)
            for running, seen in ((running_mean, mean), (running_variance, variance)):
                running.value += (1 - self.momentum) * groups.share(seen - running.value[None])
        gain = self.param("scale", nn.initializers.ones, (width,))[None]
        gain *= lax.rsqrt(variance + self.epsilon)
        offset = self.param("bias", nn.initializers.zeros, (width,))[None] - mean * gain
        if self.then == "pool":
            return mode.kernels.scaled_and_pooled(x, gain, offset)
        return mode.kernels.scaled(x, gain, offset, self.then == "relu")


class Dropout(nn.Module):
    rate: float

    def __call__(self, x: Array, mode: Mode) -> Array:
        def drop(key: Array, x: Array) -> Array:
            kept = jax.random.bernoulli(key, 1 - self.rate, x.shape)
            return jnp.where(kept, x / (1 - self.rate), 0)

        return x if mode.keys is None else by_example(drop, self, mode.keys, x)


def by_example(draw: Callable[..., Array], layer: nn.Module, keys: Array, *arrays: Array) -> Array:
    """`draw(key, *arrays)` on each example's rows alone, with a key for it and for `layer`."""
    salt = np.uint32(zlib.crc32("/".join(layer.path).encode()))
    rows = (x.reshape(len(keys), -1, *x.shape[1:]) for x in arrays)
    drawn = jax.vmap(lambda key, *own: draw(jax.random.fold_in(key, salt), *own))(keys, *rows)
    return lax.collapse(drawn, 0, 2)


class FeatureMap(nn.Module):
    """A backbone passes its last spatial activations through this, and Grad-CAM is taken there."""

    def __call__(self, x: Array) -> Array:
        return x
