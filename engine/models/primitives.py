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
    if stride == 2 and 3 < size <= 10 and channels <= 4:
        return _stem(x, kernel)
    if channels < 8:
        return _as_planar_product(x, kernel, stride)
    # Transforming the kernel costs the same for any batch, so few tiles do not repay it.
    tiles = len(x) * -(-(x.shape[1] - 2) // 4) * -(-(x.shape[2] - 2) // 4)
    if size == 3 and stride == 1 and tiles >= 32 and min(x.shape[1:3]) > 5:
        return winograd.convolve(x, kernel)
    return _as_product(x, kernel, stride)


_NHWC = ("NHWC", "HWIO", "NHWC")


def _windows(x: Array, size: int, stride: int) -> list[Array]:
    """Of [any, H, W, ...]: what each position of the kernel sees."""
    height, width = (side - size + 1 for side in x.shape[1:3])
    return [
        x[:, i : i + height : stride, j : j + width : stride] for i, j in np.ndindex(size, size)
    ]


def _as_product(x: Array, kernel: Array, stride: int) -> Array:
    """One matrix product with the unfolded windows, whose gradients are matrix products too."""
    unfolded = jnp.concatenate(_windows(x, len(kernel), stride), 3)
    return unfolded @ kernel.reshape(-1, kernel.shape[3])


def _as_planar_product(x: Array, kernel: Array, stride: int) -> Array:
    """The same for few channels, which unfold in long runs only as separate planes."""
    planes = lax.optimization_barrier(lax.collapse(x.transpose(3, 0, 1, 2), 0, 2))
    unfolded = jnp.stack(_windows(planes, len(kernel), stride))
    matrix = kernel.reshape(-1, kernel.shape[3])
    y = jnp.einsum("fp,fk->pk", unfolded.reshape(len(matrix), -1), matrix)
    return y.reshape(len(x), *unfolded.shape[2:], -1)


def _stem(x: Array, kernel: Array) -> Array:
    """A wide kernel of stride 2 on few channels, as a 3x3 one on blocks of 4x4 pixels."""
    size, _, channels, filters = kernel.shape
    height, width = ((side - size) // 2 + 1 for side in x.shape[1:3])
    rows, columns = -(-height // 2), -(-width // 2)
    extra = ((0, 4 * rows + 8 - x.shape[1]), (0, 4 * columns + 8 - x.shape[2]))
    blocks = space_to_depth(jnp.pad(x, ((0, 0), *extra, (0, 0))), 4)
    shifted = [
        jnp.pad(kernel, ((i, 12 - size - i), (j, 12 - size - j), (0, 0), (0, 0)))
        for i in (0, 2)
        for j in (0, 2)
    ]
    folded = jnp.concatenate(shifted, 3).reshape(3, 4, 3, 4, channels, -1).swapaxes(1, 2)
    y = convolve(blocks, folded.reshape(3, 3, 16 * channels, -1), 1, "VALID")
    y = y.reshape(-1, rows, columns, 2, 2 * filters).swapaxes(2, 3)
    return y.reshape(-1, 2 * rows, 2 * columns, filters)[:, :height, :width]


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
    """Noting the first winner of each window makes the gradient one cheap selection."""
    best, (a, b, c, _) = _max_pool(x), _corners(x)
    winner = jnp.where(a == best, 0, jnp.where(b == best, 1, jnp.where(c == best, 2, 3)))
    return best, lax.optimization_barrier(winner.astype(jnp.int8))


def _pool_backward(winner: Array, gradient: Array) -> tuple[Array]:
    count, rows, columns, channels = gradient.shape
    gradient = lax.optimization_barrier(gradient)  # or it is computed once for each corner
    if channels <= 32:  # LLVM unrolls so short a loop, and then fails to vectorise the broadcast
        a, b, c, d = (jnp.where(winner == corner, gradient, 0) for corner in range(4))
        spread = jnp.stack([jnp.concatenate([a, b], 3), jnp.concatenate([c, d], 3)], 2)
    else:
        corners = jnp.arange(4, dtype=jnp.int8).reshape(1, 1, 2, 1, 2, 1)
        spread = jnp.where(winner[:, :, None, :, None] == corners, gradient[:, :, None, :, None], 0)
    return (spread.reshape(count, 2 * rows, 2 * columns, channels),)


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
