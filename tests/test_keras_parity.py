"""The reference recipes promise Keras's arithmetic."""

import jax
import keras
import numpy as np
import optax
import pytest
from keras.src.legacy.preprocessing.image import apply_affine_transform
from models import classifier

from engine import Config
from engine.benchmark.peers import keras_peer
from engine.models.kernels import CPU
from engine.training import augment
from engine.training.optimizers import Optimizer


def test_cnn7_bn_gives_kerass_probabilities():
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(3, 34, 34, 3), dtype=np.uint8)
    theirs = keras_peer.build("cnn7_bn", images.shape[1:])
    ours = classifier(Config(model="cnn7_bn", image_size=34))
    names = sorted(ours.shapes()["params"]["network"], key=_position)
    params, statistics = {}, {}
    for name, layer in zip(names, [x for x in theirs.layers if x.weights], strict=True):
        layer.set_weights([w + rng.uniform(0, 0.5 * (w.ndim == 1), w.shape) for w in layer.weights])
        first, second, *moments = layer.get_weights()
        params[name] = {"scale" if moments else "kernel": first, "bias": second}
        if moments:
            statistics[name] = dict(zip(("mean", "var"), moments, strict=True))
    variables = {"params": {"network": params}, "batch_stats": {"network": statistics}}
    got = jax.jit(ours.probabilities, static_argnums=2)(variables, images, 1)
    np.testing.assert_allclose(got[:, 1], theirs(images / 255)[:, 0], rtol=1e-3)


def _position(name):
    return 99 if name == "output" else int(name.split("_")[1].lstrip("abcdefghijklmnopqrstuvwxyz"))


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("sgd", lambda: keras.optimizers.SGD(0.1, momentum=0.9)),
        ("adam", lambda: keras.optimizers.Adam(0.1)),
        ("rmsprop", lambda: keras.optimizers.RMSprop(0.1)),
    ],
)
def test_optimizers_take_kerass_steps(name, theirs):
    scales = np.float32([1, 1e-3, 1e-6])  # the small ones show where epsilon sits
    gradients = np.random.default_rng(0).standard_normal((5, 3), np.float32) * scales
    ours, theirs = Config(optimizer=name).part(Optimizer).build(bool, "float32", CPU), theirs()
    weights, variable = np.ones(3, np.float32), keras.Variable(np.ones(3, np.float32))
    state = ours.init(weights)
    for gradient in gradients:
        move, state = ours.update(gradient, state, weights)
        weights = optax.apply_updates(weights, 0.1 * move)
        theirs.apply([keras.ops.convert_to_tensor(gradient)], [variable])
    np.testing.assert_allclose(weights, variable.numpy(), atol=2e-5)


@pytest.mark.parametrize(
    ("rotation", "shear", "shift", "zoom"),
    [(31, 0, (0, 0), (1, 1)), (0, 12, (3, -2), (1, 1)), (-40, 7, (1.5, 4), (0.8, 1.2))],
)
def test_a_warp_equals_kerass(rotation, shear, shift, zoom):
    image = np.random.default_rng(0).uniform(0, 255, (24, 24, 3)).astype(np.float32)
    axes = {"row_axis": 0, "col_axis": 1, "channel_axis": 2}
    wanted = apply_affine_transform(image, rotation, *shift, shear, *zoom, **axes)
    np.testing.assert_allclose(
        jax.jit(augment.warp)(image, rotation, shear, shift, zoom), wanted, atol=0.02
    )
