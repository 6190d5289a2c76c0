from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from engine.data.feeds.lanes import Seating
from engine.models import kernels
from engine.models.groups import Groups
from engine.models.kernels import CPU, PORTABLE, pieces
from engine.models.kernels.winograd import Winograd
from engine.models.layers import Mode, Norm
from engine.training import devices

LAYOUT = "NHWC", "HWIO", "NHWC"


def assert_same_function(ours, reference, *shapes):
    """In value and in every gradient."""
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes]
    cotangent = rng.standard_normal(jax.eval_shape(reference, *inputs).shape, np.float32)

    def results(function, *inputs):
        value, pull_back = jax.vjp(function, *inputs)
        return function(*inputs), value, *pull_back(cotangent)  # scoring has a path of its own

    compiled = jax.jit(results, static_argnums=0, compiler_options=CPU.compiler_options)
    with jax.numpy_rank_promotion("raise"):
        for got, wanted in zip(compiled(ours, *inputs), compiled(reference, *inputs), strict=True):
            np.testing.assert_allclose(got, wanted, atol=5e-5 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding"),
    [
        ((16, 12, 12, 8), 3, 1, "SAME"),
        ((24, 13, 10, 9), 3, 1, "VALID"),
        ((24, 10, 11, 8), 3, 1, ((2, 0), (0, 3))),
        ((2, 3, 3, 16), 3, 1, "SAME"),
        ((2, 9, 8, 8), 3, 2, ((1, 1), (1, 1))),
        ((2, 9, 9, 8), 1, 2, "SAME"),
        ((4, 48, 48, 3), 7, 2, "SAME"),
        ((3, 27, 22, 1), 7, 2, ((3, 3), (3, 3))),
        ((2, 11, 11, 3), 3, 1, "VALID"),
        ((2, 15, 14, 3), 5, 3, "VALID"),
        ((2, 11, 8, 3), 2, 4, "SAME"),
        ((2, 10, 12, 1), 3, 1, "SAME"),
    ],
)
def test_convolution_equals_lax(shape, size, stride, padding):
    assert_same_function(
        lambda x, k: CPU.convolve(x, k, stride, padding),
        lambda x, k: lax.conv_general_dilated(x, k, (stride,) * 2, padding, None, None, LAYOUT),
        shape,
        (size, size, shape[3], 6),
    )


@pytest.mark.parametrize(
    ("shape", "stride", "padding"),
    [((21, 37, 40, 8), 1, "SAME"), ((6, 90, 87, 24), 2, "VALID"), ((10, 80, 83, 3), 1, "VALID")],
)
def test_a_large_batch_is_convolved_and_pooled_in_pieces_as_lax_does_it_whole(
    shape, stride, padding
):
    def windows(x, kernel):
        y = lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, LAYOUT)
        rows, columns = y.shape[1] // 2, y.shape[2] // 2
        return y[:, : 2 * rows, : 2 * columns].reshape(len(y), rows, 2, columns, 2, -1)

    def clear(y):
        """Elsewhere, rounding may choose the winner."""
        return (y > y.max((2, 4), keepdims=True) - 0.01).sum((2, 4)) == 1

    def ours(x, kernel, bias):
        return CPU.convolve_and_pool(x, kernel, bias, stride, padding) * clear(windows(x, kernel))

    def reference(x, kernel, bias):
        y = windows(x, kernel)
        return (y.max((2, 4)) + bias[None, None, None]) * clear(y)

    shapes = shape, (3, 3, shape[3], 24), 24
    blanks = [np.zeros(own, np.float32) for own in shapes]
    assert "while" in jax.jit(partial(jax.vjp, ours)).lower(*blanks).as_text()
    assert_same_function(ours, reference, *shapes)


@pytest.mark.parametrize("tile", [3, 4, 5, 6])
def test_every_winograd_tile_equals_lax(tile):
    assert_same_function(
        partial(pieces.convolve, Winograd(tile, ((0, 0), (0, 0))), None),
        lambda x, k: lax.conv_general_dilated(x, k, (1, 1), "VALID", None, None, LAYOUT),
        (2, 14, 9, 32),
        (3, 3, 32, 5),
    )


@pytest.mark.parametrize("shape", [(2, 8, 8, 3), (1, 7, 9, 40)])
@pytest.mark.parametrize(
    ("ours", "size", "margin"),
    [(CPU.max_pool, 2, 0), (PORTABLE.max_pool, 2, 0), (CPU.overlapping_max_pool, 3, 1)],
)
def test_pooling_equals_lax(shape, ours, size, margin):
    margins = ((0, 0), (margin, margin), (margin, margin), (0, 0))
    assert_same_function(
        ours,
        lambda x: lax.reduce_window(
            x, -jnp.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), margins
        ),
        shape,
    )


@pytest.mark.parametrize("on", [CPU, PORTABLE])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tie_in_pooling_passes_its_gradient_once(on, dtype):
    x = jnp.array([-3, -1, -1, -1], dtype).reshape(1, 2, 2, 1)
    best, gradient = jax.jit(jax.value_and_grad(lambda x: on.max_pool(x).sum()))(x)
    assert (best, gradient.ravel().tolist()) == (-1, [0, 1, 0, 0])


@pytest.mark.parametrize("then", ["", "relu", "pool"])
def test_batchnorms_gradients_by_hand_are_those_that_jax_derives(then):
    def normalised(on, x, scale, bias):
        variables = {"params": {"scale": scale, "bias": bias}}
        variables["batch_stats"] = {"mean": np.zeros(5), "var": np.ones(5)}
        mode = Mode(on, np.zeros(6), Groups(Seating(6, 2)))
        return Norm(then=then).apply(variables, x, mode, mutable="batch_stats")[0]

    assert_same_function(*(partial(normalised, on) for on in (PORTABLE, CPU)), (6, 7, 4, 5), 5, 5)


def test_kernels_follow_the_devices_compiled_for_and_not_this_machines():
    elsewhere = SimpleNamespace(device_set=[SimpleNamespace(platform="gpu")])
    assert kernels.for_devices(elsewhere) is PORTABLE
    assert kernels.for_devices(devices.by_lane(8)) is CPU
