"""Convolution and pooling. The fastest form depends on the backend; the result does not."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from engine.models import winograd

Margins = tuple[tuple[int, int], ...]


def compiler_options() -> dict[str, str]:
    """For any jit of a network. On a CPU, XLA would drop our barriers before it fuses loops."""
    on_cpu = jax.default_backend() == "cpu"
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if on_cpu else {}


def convolve(x: Array, kernel: Array, stride: int = 1, padding: str | Margins = "SAME") -> Array:
    """x [N, H, W, C] and a square kernel [k, k, C, K], as `lax.conv_general_dilated`."""
    size, _, channels, _ = kernel.shape
    strides = (stride, stride)
    margins = padding
    if isinstance(margins, str):
        margins = tuple(lax.padtype_to_pads(x.shape[1:3], (size, size), strides, margins))
    if size == 1:
        return x[:, ::stride, ::stride] @ kernel[0, 0]
    if jax.default_backend() != "cpu" or x.dtype != jnp.float32:
        return lax.conv_general_dilated(x, kernel, strides, margins, dimension_numbers=_NHWC)
    x = jnp.pad(x, ((0, 0), *margins, (0, 0)))
    if channels < 8:
        return _of_few_channels(stride, x, kernel)
    tile = winograd.best_tile(len(x), x.shape[1] - 2, x.shape[2] - 2)
    if size == 3 and stride == 1 and tile:
        return winograd.convolve(x, kernel, tile)
    return _as_product(x, kernel, stride)


_NHWC = ("NHWC", "HWIO", "NHWC")


def _as_product(x: Array, kernel: Array, stride: int) -> Array:
    """One matrix product with the unfolded windows, whose gradients are matrix products too."""
    size = len(kernel)
    height, width = (side - size + 1 for side in x.shape[1:3])
    windows = [
        x[:, i : i + height : stride, j : j + width : stride] for i, j in np.ndindex(size, size)
    ]
    return jnp.concatenate(windows, 3) @ kernel.reshape(-1, kernel.shape[3])


def _direct(stride: int, x: Array, kernel: Array) -> Array:
    return lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", dimension_numbers=_NHWC)


def _direct_forward(stride: int, x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return _direct(stride, x, kernel), (x, kernel)


def _planar_backward(
    stride: int, saved: tuple[Array, Array], gradient: Array
) -> tuple[Array, Array]:
    x, kernel = saved
    (d_x,) = jax.linear_transpose(lambda x: _direct(stride, x, kernel), x)(gradient)
    unfolded = _planar_windows(x, len(kernel), stride, *gradient.shape[1:3])
    return d_x, (unfolded @ gradient.reshape(-1, gradient.shape[3])).reshape(kernel.shape)


# With few channels XLA's own convolution is the fastest, but not its gradient for the kernel.
_of_few_channels = jax.custom_vjp(_direct, nondiff_argnums=(0,))
_of_few_channels.defvjp(_direct_forward, _planar_backward)


def _planar_windows(x: Array, size: int, stride: int, height: int, width: int) -> Array:
    """[size * size * C, N * height * width], copied in long runs: by plane, and axis by axis."""
    count, _, _, channels = x.shape
    rows, columns = (side + (size - 1) // stride for side in (height, width))
    extra = [
        (0, stride * wanted - side, 0)
        for wanted, side in zip((rows, columns), x.shape[1:3], strict=True)
    ]
    x = lax.pad(x, np.float32(0), [(0, 0, 0), *extra, (0, 0, 0)])
    x = x.reshape(count, rows, stride, columns, stride, channels)
    planes = lax.optimization_barrier(x.transpose(4, 2, 5, 0, 1, 3))  # one for each phase
    shifted = [planes[j % stride, ..., j // stride :][..., :width] for j in range(size)]
    planes = lax.optimization_barrier(jnp.stack(shifted, 1)).reshape(stride, -1, rows * width)
    shifted = [
        planes[i % stride, :, i // stride * width :][:, : height * width] for i in range(size)
    ]
    return lax.optimization_barrier(jnp.stack(shifted)).reshape(size * size * channels, -1)


def space_to_depth(x: Array, block: int) -> Array:
    """[N, H, W, C] to [N, H / block, W / block, block * block * C]."""
    count, height, width, channels = x.shape
    x = x.reshape(count, height // block, block, width // block, block * channels)
    return x.swapaxes(2, 3).reshape(count, height // block, width // block, -1)


def max_pool(x: Array) -> Array:
    """2x2 with stride 2 on [N, H, W, C]. An odd last row or column is dropped."""
    return _max_pool(x[:, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2])


def _corners(x: Array) -> list[Array]:
    return [lax.slice(x, (0, i, j, 0), x.shape, (1, 2, 2, 1)) for i, j in np.ndindex(2, 2)]


@jax.custom_vjp
def _max_pool(x: Array) -> Array:
    a, b, c, d = _corners(x)
    return jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))


def _pool_forward(x: Array) -> tuple[Array, Array]:
    """Noting the first winner of each window, as one of four bits, makes the gradient cheap."""
    best, (a, b, c, _) = _max_pool(x), _corners(x)
    winner = jnp.where(a == best, 1, jnp.where(b == best, 2, jnp.where(c == best, 4, 8)))
    return best, lax.optimization_barrier(winner.astype(jnp.int8))


def _pool_backward(winner: Array, gradient: Array) -> tuple[Array]:
    count, rows, columns, channels = gradient.shape
    gradient = lax.optimization_barrier(gradient)  # or it is computed once for each corner
    # Bits and a product, since LLVM does not vectorise a selection over few channels.
    corners = jnp.arange(4).reshape(1, 1, 2, 1, 2, 1)
    won = (winner.astype(jnp.int32)[:, :, None, :, None] >> corners) & 1
    spread = won.astype(gradient.dtype) * gradient[:, :, None, :, None]
    return (lax.optimization_barrier(spread).reshape(count, 2 * rows, 2 * columns, channels),)


_max_pool.defvjp(_pool_forward, _pool_backward)


def overlapping_max_pool(x: Array) -> Array:
    """3x3 with stride 2 and a margin of 1 on [N, H, W, C], as in a ResNet's stem."""
    for axis in (1, 2):
        margins = [(1, 1 + x.shape[a] % 2) if a == axis else (0, 0) for a in range(4)]
        x = jnp.pad(x, margins, constant_values=-jnp.inf)
        pairs = x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
        first, second = jnp.unstack(pairs, axis=axis + 1)
        within = lax.slice_in_dim(jnp.maximum(first, second), 0, -1, axis=axis)
        x = jnp.maximum(within, lax.slice_in_dim(first, 1, None, axis=axis))
    return x
