import jax
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import engine
from engine.benchmark.peers import torch_networks
from engine.models import classifier, introspection, resnet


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
    shape = (30,) if "wdbc" in recipe else (config.image_size, config.image_size, config.channels)
    table = introspection.layer_table(classifier.build(config, 2, "float32"), shape)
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
    read = resnet.read_timm(tmp_path / "model.safetensors")
    ours = classifier.build(engine.Config(model=variant), 5, "float32")
    variables = {kind: {"network": tree} for kind, tree in read.items()}
    logits = jax.jit(ours.apply, static_argnums=2)(variables, images, False)
    np.testing.assert_allclose(logits, theirs.eval()(x).detach(), atol=1e-4)


def test_offline_a_missing_download_names_the_file_to_bring():
    with pytest.raises(engine.UserError, match=r"Bring model\.safetensors from .*resnet50"):
        resnet.imagenet_file("resnet50")


def test_eight_views_make_a_prediction_independent_of_orientation():
    model = classifier.build(engine.Config(model="dense1"), 3, "float32")
    images = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    variables = model.init(jax.random.key(0), images, False)

    def change(views):
        upright, turned = (
            classifier.probabilities(model, views, variables, x)
            for x in (images, np.rot90(images, axes=(1, 2)))
        )
        return np.abs(upright - turned).max()

    assert change(8) < 1e-6 < 1e-3 < change(1)


def test_stain_normalisation_undoes_a_stronger_stain():
    model = classifier.build(engine.Config(model="dense1", normalise_stain=True), 2, "float32")
    density = np.random.default_rng(0).uniform(0.3, 1, (2, 8, 8, 3))
    usual, strong = (256 * np.exp(-density * gain) - 1 for gain in (1, [1.5, 1.2, 1.3]))
    variables = model.init(jax.random.key(0), usual, False)
    logits = [model.apply(variables, x, False) for x in (usual, strong)]
    np.testing.assert_allclose(*logits, atol=1e-4)
