"""What users' models are made of, in ONNX Runtime against JAX itself."""

import collections

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax
from models import classifier

from engine import Config, UserError
from engine.exporting import onnx_file, plain

SHAPE = (7, 6, 4)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, *SHAPE)).astype(np.float32)


def tokens(x):
    return x.reshape(x.shape[0], -1, x.shape[3])


def norm(x):
    return nn.BatchNorm(use_running_average=True)(x)


ACTIVATIONS = "relu relu6 leaky_relu elu celu selu gelu silu sigmoid log_sigmoid softplus "
ACTIVATIONS += "soft_sign hard_tanh hard_sigmoid hard_swish mish tanh glu softmax log_softmax"
PARTS = {
    "convolutions": lambda x: [
        nn.Conv(5, (2, 3), strides=(2, 1))(x),
        nn.Conv(8, (3, 3), feature_group_count=4, kernel_dilation=2)(x),
        nn.Conv(2, (3, 3), padding="CIRCULAR")(x),
        nn.Conv(2, (3, 3), padding="REFLECT")(x),
        nn.Conv(1, (1, 1), padding=((-1, 2), (0, -2)))(x),
        nn.Conv(3, (3,))(tokens(x)),
        nn.Conv(2, (2, 2, 2))(x[..., None]),
        nn.ConvTranspose(3, (3, 3), (2, 2))(x),
        nn.ConvTranspose(3, (2, 4), (3, 2), padding="VALID")(x),
        nn.Conv(6, (3, 2), (2, 1), input_dilation=2, padding=3, feature_group_count=2)(x),
    ],
    "pooling": lambda x: [
        nn.max_pool(x, (3, 3), (2, 2), "SAME"),
        nn.max_pool(x, (2, 2), padding=((2, 0), (0, 1)))[:, 1:],
        nn.avg_pool(x, (2, 3), (2, 2), "SAME"),
        nn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False),
        nn.pooling.min_pool(x, (2, 2), (2, 2)),
        nn.avg_pool(tokens(x), (4,), (3,)),
        lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 3), (1, 1, 1, 1), "SAME"),
        *(how(x, axis=(1, 2)) for how in (jnp.max, jnp.min, jnp.std, jax.nn.logsumexp)),
        lax.top_k(tokens(x).swapaxes(1, 2), 3)[0],
        jnp.median(tokens(x), 1),
    ],
    "normalisation": lambda x: [
        norm(nn.max_pool(nn.Conv(6, (3, 3))(x), (2, 2))),
        norm(y := nn.Conv(4, (3, 3))(x)) + y,
        nn.max_pool(nn.Conv(2, (1, 1))(x), (2, 2)) * np.float32([2, -3]),
        nn.GroupNorm(2)(y),
        nn.InstanceNorm()(y),
        nn.LayerNorm()(y),
        nn.LayerNorm(use_bias=False, reduction_axes=(1, 2))(y),
        nn.RMSNorm()(y),
        norm(nn.Dense(3)(y.mean((1, 2)))),
        y * nn.sigmoid(nn.Dense(4)(y.mean((1, 2))))[:, None, None],
        y / jnp.linalg.norm(y, axis=-1, keepdims=True),
        nn.WeightNorm(nn.Conv(3, (3, 3)))(x),
    ],
    "activations": lambda x: [
        *(getattr(jax.nn, name)(2 * x) for name in ACTIVATIONS.split()),
        nn.gelu(x, approximate=False),
        nn.PReLU()(x),
        nn.softmax(nn.Conv(3, (1, 1))(x), axis=1),
        nn.softmax(x, axis=(1, 2)),
        jnp.clip(x, -1, 0.5) ** 2 + jnp.abs(x) ** 1.5 + jnp.sin(x) + lax.round(3 * x) + x % 0.7,
    ],
    "attention": lambda x: [
        nn.MultiHeadDotProductAttention(2)(tokens(x)),
        nn.MultiHeadDotProductAttention(1)(tokens(x), mask=nn.make_causal_mask(tokens(x)[..., 0])),
        jax.nn.dot_product_attention(x, x, x),
        jnp.einsum("nhwc,nhwd->ncd", x, nn.Conv(3, (1, 1))(x)),
        nn.DenseGeneral((2, 3), axis=(1, 3))(x),
        nn.remat(nn.Dense)(3)(x),
        nn.RNN(nn.GRUCell(3), reverse=True, keep_order=True)(x[:, :3, 0]),
    ],
    "moves": lambda x: [
        jnp.concatenate([y := nn.Conv(4, (1, 1))(x), x, jnp.ones_like(x)], -1),
        jnp.stack([y, x], 2),
        jnp.roll(y, 2, 1)[:, ::-2, 1::3],
        y[:, [3, 0, 3], 1:4, 2].swapaxes(0, 1),
        y[:, jnp.array([1, 2]), :, jnp.array([3, 0])].swapaxes(0, 1),
        y.reshape(-1, 7, 6, 2, 2).swapaxes(3, 4).reshape(y.shape),
        y.reshape(-1, 6, 4).sum(1).reshape(x.shape[0], -1),
        jnp.tile(y, (1, 2, 1, 1)).repeat(2, 2),
        jnp.tile(np.ones((1, 2), np.float32), (x.shape[0], 1)),
        lax.pad(y, 1.0, [(0, 0, 0), (1, -1, 2), (0, 1, 0), (0, 0, 1)]),
        lax.dynamic_slice_in_dim(y, 2, 3, 1),
        *(jax.image.resize(y, (x.shape[0], 9, 4, 4), how) for how in ("nearest", "bilinear")),
        jnp.cumsum(y, 2) + jax.nn.one_hot(y.argmax(3), 4) + (y > 0).any(1, keepdims=True),
    ],
}


class Parts(nn.Module):
    name_of_parts: str

    @nn.compact
    def __call__(self, x):
        flat = [y.reshape(x.shape[0], -1) for y in PARTS[self.name_of_parts](x)]
        return jnp.concatenate(flat, 1)


def scrambled(shapes):
    def draw(path, leaf):
        positive = path[-1].key in ("var", "scale")
        return RNG.uniform(0.3 if positive else -0.5, 0.6, leaf.shape).astype(np.float32)

    return jax.tree_util.tree_map_with_path(draw, shapes)


def written(path, program, shape=SHAPE):
    given = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("N"), *shape), np.float32)
    onnx_file.write(path, program, "x", given, {})
    onnx.checker.check_model(path, full_check=True)
    return onnx_file.read(path)


@pytest.mark.parametrize("name", PARTS)
def test_usual_layers_give_what_jax_gives(name, tmp_path):
    weights = scrambled(jax.eval_shape(Parts(name).init, jax.random.key(0), X))

    def program(x):
        return Parts(name).apply(weights, x)

    exported, expected = written(tmp_path / "m.onnx", program), jax.jit(program)(X)
    for count in (1, 3):
        np.testing.assert_allclose(exported(X[:count]), expected[:count], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("model", "convolutions"), [("jet", 5), ("resnet18", 10)])
def test_a_network_is_its_convolutions_with_nothing_between(model, convolutions, tmp_path):
    network = classifier(Config(model=model, width=4, image_size=17, stages=20 // convolutions))
    weights, x = scrambled(network.shapes()), RNG.uniform(0, 255, (2, 17, 17, 3)).astype("f")
    weights["params"] = jax.tree.map(lambda w: w / (1 + w.size**0.4 / 4), weights["params"])

    def program(x):
        return plain.probabilities(network, weights, x, 1)

    expected = jax.jit(network.probabilities, static_argnums=2)(weights, x, 1)
    exported = written(tmp_path / "m.onnx", program, x.shape[1:])
    np.testing.assert_allclose(exported(x), expected, atol=1e-6)
    ops = collections.Counter(node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node)
    assert (ops["Conv"], ops["BatchNormalization"], ops["Expand"]) == (convolutions, 0, 0)
    assert ops["Transpose"] == 1 + (model == "jet")  # whose blocks take one


@pytest.mark.parametrize(
    ("program", "named"),
    [
        (lambda x: jnp.fft.fft2(x).real, "primitive fft,"),
        (lambda x: lax.lgamma(x), "primitive lgamma,"),
        (lambda x: lax.map(jnp.sin, x), "scan over the batch"),
    ],
)
def test_an_unknown_primitive_is_named(program, named, tmp_path):
    with pytest.raises(UserError, match=f"{named}.*--format=stablehlo"):
        written(tmp_path / "m.onnx", program)
