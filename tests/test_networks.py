import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from models import classifier
from safetensors.torch import save_file

import engine
from engine.benchmark.peers import torch_networks
from engine.models import attention, introspection, jet
from engine.models.kernels import CPU
from engine.models.layers import Mode
from engine.models.network import MODELS, Head, Network
from engine.models.preprocessing import Bag, Rows
from engine.models.pretrained import origin


@pytest.mark.parametrize(
    ("recipe", "count"),
    [
        ("pcam:reference_cnn7", 953_729),
        ("pcam:reference", 973_825),
        ("dogs_vs_cats:reference", 813_217),
        ("pneumonia:reference_dense1", 524_353),
        ("pneumonia:reference_dense3", 524_829),
        ("pneumonia:reference", 1_881_309),
        ("pneumonia:reference_dropout", 1_881_309),
        ("wdbc:reference", 662),
    ],
)
def test_reference_networks_have_their_published_sizes(recipe, count):
    config = engine.configure(recipe)
    rows = Rows(30) if "wdbc" in recipe else None
    table = introspection.layer_table(classifier(config, preprocessing=rows))
    assert table["weights"].sum() == count


@pytest.mark.parametrize("variant", ["resnet18", "resnet50"])
def test_resnet_logits_equal_pytorchs(variant, tmp_path):
    torch.manual_seed(0)
    theirs = torch_networks.ResNet(variant, 5)
    images = np.random.default_rng(0).integers(256, size=(4, 37, 37, 3), dtype=np.uint8)
    scaled = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = torch.tensor(scaled, dtype=torch.float32).permute(0, 3, 1, 2)
    theirs(x)  # gives the running statistics values of their own
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    _, read = origin.read(str(tmp_path / "model.safetensors"), origin.Stated())
    read["params"]["output"] = {
        "kernel": theirs.fc.weight.data.numpy().T,
        "bias": theirs.fc.bias.data.numpy(),
    }
    ours = classifier(engine.Config(model=variant), 5)
    variables = {kind: {"network": tree} for kind, tree in read.items()}
    logits = jax.jit(ours.apply)(variables, images)
    np.testing.assert_allclose(logits, theirs.eval()(x).detach(), atol=1e-4)


def test_offline_a_missing_download_names_the_file_to_bring():
    with pytest.raises(engine.UserError, match=r"bring model\.safetensors .*resnet50"):
        origin.read("imagenet", origin.Stated(), "resnet50")


def random_variables(model):
    """Of a size that lets a signal through every layer, which the zeros of a new head do not."""
    rng = np.random.default_rng(0)

    def draw(leaf):
        if leaf.ndim > 1:
            return rng.standard_normal(leaf.shape, np.float32) / np.prod(leaf.shape[:-1]) ** 0.5
        return rng.uniform(0.1, 0.5, leaf.shape).astype(np.float32)

    return jax.tree.map(draw, model.shapes())


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("name", sorted({*MODELS} - {"resnet34", "resnet101", "resnet152"}))
def test_exported_for_any_batch_size_a_network_agrees_with_the_cpus_kernels(name):
    config = engine.Config(model=name, image_size=20, width=8, stages=4 if name == "jet" else 1)
    numbers = {"mlp": Rows(7)} | dict.fromkeys(attention.MODELS, Bag((5, 7)))
    model = classifier(config, 3, preprocessing=numbers.get(name))
    variables, shape = random_variables(model), model.preprocessing.shape
    free = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *shape), np.uint8)
    portable = jax.jit(lambda v, x: model.probabilities(v, x, 8))
    exported = jax.export.export(portable, platforms=["cpu", "cuda"])(variables, free)
    assert "barrier" not in exported.mlir_module()
    top = 3 if name in attention.MODELS else 256
    x = np.random.default_rng(0).integers(top, size=(21, *shape), dtype=np.uint8)
    wanted = jax.jit(lambda v, x: model.probabilities(v, x, 8, Mode(CPU)))(variables, x)
    assert np.ptp(wanted, axis=0).max() > 1e-5
    np.testing.assert_allclose(exported.call(variables, x), wanted, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "stages", "wanted"),
    [
        ("jet", 2, "stage0_bn stage0_conv stage1_bn1 stage1_conv1"),
        ("resnet18", 1, "stage0_bn1 stage0_conv1"),
        ("cnn7_bn", 1, "stage0_conv0 stage0_norm1"),
        ("cnn2_32", 9, "stage0_conv0 stage1_conv2 stage2_dense5"),
    ],
)
def test_leading_stages_are_counted_from_the_stem_and_never_hold_the_head(name, stages, wanted):
    assert classifier(engine.Config(model=name, width=8)).layers_of(stages) == wanted.split()


def test_jets_pooling_has_the_gradient_of_its_formula():
    def formula(x):
        return jnp.concatenate([x.mean((1, 2)), x[:, 1:4, 2:4].mean((1, 2)), x.max((1, 2))], 1)

    x = np.random.default_rng(0).standard_normal((2, 5, 6, 3), np.float32)
    got, wanted = (jax.jit(jax.jacrev(pool))(x) for pool in (jet.whole_centre_and_peak, formula))
    np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_grad_cam_is_taken_at_the_declared_feature_map():
    model = classifier(engine.Config(model="cnn2_32", image_size=22))
    image = np.random.default_rng(0).integers(256, size=(22, 22, 3), dtype=np.uint8)
    heat, maps = introspection.explain(model, random_variables(model), image, 1)
    assert heat.shape == (4, 4)  # after the last pooling
    assert {name: x.shape[0] for name, x in maps.items()} == {"stage0_conv0": 20, "stage1_conv2": 8}


@pytest.mark.parametrize("views", [1, 2, 4, 8])
def test_a_prediction_is_the_mean_over_its_views(views):
    model = classifier(engine.Config(model="dense1", image_size=8), 3)
    x = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    seen = [x, x[:, :, ::-1], x[:, ::-1], np.rot90(x, 2, (1, 2))]
    seen += [np.rot90(view, 1, (1, 2)) for view in seen]
    variables = random_variables(model)
    wanted = np.mean([jax.nn.softmax(model.apply(variables, view)) for view in seen[:views]], 0)
    np.testing.assert_allclose(model.probabilities(variables, x, views), wanted, atol=1e-6)


def test_a_cropped_network_sees_the_centre_alone():
    cropped, whole = (
        classifier(engine.Config(model="dense1", image_size=side, crop=crop))
        for side, crop in ((12, 8), (8, 0))
    )
    x, variables = np.random.default_rng(0).uniform(0, 255, (2, 12, 12, 3)), random_variables(whole)
    np.testing.assert_array_equal(
        cropped.apply(variables, x), whole.apply(variables, x[:, 2:10, 2:10])
    )


def test_stain_normalisation_undoes_a_stronger_stain():
    model = classifier(engine.Config(model="dense1", normalise_stain=True))
    density = np.random.default_rng(0).uniform(0.3, 1, (2, 8, 8, 3))
    usual, strong = (256 * np.exp(-density * gain) - 1 for gain in (1, [1.5, 1.2, 1.3]))
    variables = model.init(jax.random.key(0), usual)
    logits = [model.apply(variables, x) for x in (usual, strong)]
    np.testing.assert_allclose(*logits, atol=1e-4)


def test_the_transformer_of_the_benchmarks_peer_is_ours(tmp_path):
    torch.manual_seed(0)
    theirs = torch_networks.ViT(28, outputs=0, width=12, depth=2).eval()
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    stated = origin.Stated(6, "0", "1")
    found, read = origin.read(str(tmp_path / "model.safetensors"), stated)
    images = np.random.default_rng(0).random((3, 28, 28, 3), np.float32)
    ours = Network(found.backbone, Head(0))
    features = jax.jit(lambda x: ours.apply(read, x, Mode()))(images)
    expected = theirs(torch.tensor(images).permute(0, 3, 1, 2)).detach()
    np.testing.assert_allclose(features, expected, atol=1e-5)
