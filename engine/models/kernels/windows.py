"""Convolutions, for CPUs, that are matrix products with the input's unfolded windows."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from engine.models.kernels.portable import Margins, direct


@dataclass(frozen=True)
class Unfolded:
    stride: int
    margins: Margins
    in_one_pass = False

    def weights(self, kernel: Array) -> Array:
        return kernel

    def kernel_gradient(self, d_weights: Array) -> Array:
        return d_weights

    def fewest_images(self, x: Array, weights: Array) -> float:
        return max(512, 4 * weights.shape[3]) * self.stride**2 / (x.shape[1] * x.shape[2])

    def values_between(self, x: Array, weights: Array) -> int:
        size, _, channels, filters = weights.shape
        windows = x.size // channels // self.stride**2
        return windows * (size**2 * channels + filters) if size > 1 else 0

    def forward(self, x: Array, weights: Array) -> Array:
        return self._windows(len(weights), x) @ lax.collapse(weights, 0, 3)

    def backward(self, x: Array, weights: Array, g: Array) -> tuple[Array, Array]:
        windows, fold = jax.vjp(lambda x: self._windows(len(weights), x), x)
        flat, g = lax.optimization_barrier((lax.collapse(windows, 0, 3), lax.collapse(g, 0, 3)))
        (d_x,) = fold((g @ lax.collapse(weights, 0, 3).T).reshape(windows.shape))
        flat = lax.optimization_barrier(flat.T)  # XLA's fast product needs this order
        return d_x, (flat @ g).reshape(weights.shape)

    def _padded(self, x: Array) -> Array:
        return jnp.pad(x, ((0, 0), *self.margins, (0, 0)))

    def _windows(self, size: int, x: Array) -> Array:
        """[N, height, width, size * size * C]"""
        x, step = self._padded(x), self.stride
        height, width = (side - size + 1 for side in x.shape[1:3])
        places = np.ndindex(size, size)
        shifted = [x[:, i : i + height : step, j : j + width : step] for i, j in places]
        return jnp.concatenate(shifted, 3)


class FewChannels(Unfolded):
    """With few channels XLA's convolution is the fastest, but not its gradient for the kernel."""

    in_one_pass = True

    def forward(self, x: Array, weights: Array) -> Array:
        return direct(self.stride, self.margins, x, weights)

    def backward(self, x: Array, weights: Array, g: Array) -> tuple[Array, Array]:
        (d_x,) = jax.linear_transpose(lambda x: self.forward(x, weights), x)(g)
        windows = _planar_windows(self._padded(x), len(weights), self.stride, *g.shape[1:3])
        return d_x, (windows @ lax.collapse(g, 0, 3)).reshape(weights.shape)


def _planar_windows(x: Array, size: int, stride: int, height: int, width: int) -> Array:
    """[size * size * C, N * height * width], copied in long runs: by plane, and axis by axis."""
    count, _, _, channels = x.shape
    rows, columns = (side + (size - 1) // stride for side in (height, width))
    extra = (0, stride * rows - x.shape[1], 0), (0, stride * columns - x.shape[2], 0)
    x = lax.pad(x, np.float32(0), [(0, 0, 0), *extra, (0, 0, 0)])
    x = x.reshape(count, rows, stride, columns, stride, channels)
    planes = lax.optimization_barrier(x.transpose(4, 2, 5, 0, 1, 3))  # one for each phase
    shifted = [planes[j % stride, ..., j // stride :][..., :width] for j in range(size)]
    planes = lax.optimization_barrier(jnp.stack(shifted, 1)).reshape(stride, -1, rows * width)
    shifted = [
        planes[i % stride, :, i // stride * width :][:, : height * width] for i in range(size)
    ]
    return lax.optimization_barrier(jnp.stack(shifted)).reshape(size * size * channels, -1)
