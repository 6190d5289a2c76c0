import functools
import json
import shutil

import encoder
import jax
import numpy as np
import pytest
from models import classifier
from publishers import by_timm
from samples import tiny

import engine
from engine import assembly
from engine.data.feeds.lanes import Batch, Seating
from engine.data.stores import InMemory
from engine.models import introspection
from engine.models.layers import Mode
from engine.runs import weights
from engine.runs.origins import Start
from engine.targets import OneClass
from engine.training import devices, initial_weights, step

IMAGES = np.random.default_rng(0).integers(256, size=(12, 16, 16, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    by_timm(folder, "vit_small_patch14_reg4_dinov2")
    return folder


def one_step(published, count=1, **settings):
    """Of plain SGD on `count` devices: each layer's move, the totals, and the scratch memory."""
    plain = {"optimizer": "sgd", "schedule": "constant", "image_size": 48, "augment": False}
    config = engine.configure("images", pretrained=published, **plain | settings)
    start = config.part(Start)
    model = assembly.classifier(
        config, assembly.inputs(config), OneClass(("a", "b")), None, start.origin()
    )
    plan, variables = step.Step(model, config.part(step.Learning)), start.weights()
    head = {"kernel": np.linspace(-1, 1, 24, dtype="f")[:, None], "bias": np.zeros(1, "f")}
    variables["params"]["network"]["output"] = head
    batch = Batch(np.tile(IMAGES, (1, 3, 3, 1)), np.arange(12) % 2, np.arange(12, dtype="f") / 6)
    state = plan.first_state(variables, 0, 1.0, 10)
    trainer = (
        step.trainer(plan, Seating(12, 1, count), devices.by_lane(12, count))
        .lower(state, batch)
        .compile()
    )
    after = trainer(state, batch)
    moved = jax.tree.map(np.subtract, after.variables, variables)["params"]["network"]
    flat = {name: np.concatenate(jax.tree.leaves(layer), None) for name, layer in moved.items()}
    return flat, after.totals, trainer.memory_analysis().temp_size_in_bytes


def test_devices_parts_and_remat_only_save_memory_and_rates_fall_with_depth(published):
    plain, wanted, ample = one_step(published)
    lean, totals, scant = one_step(published, 2, accumulate=3, remat=True, layer_decay=0.5)
    np.testing.assert_allclose(totals, wanted, rtol=1e-5)
    assert scant < ample / 4
    for name, move in plain.items():
        share = 30 if name == "output" else 0.5 ** (2 - int(name[5]))
        assert np.abs(move).max() > 1e-4
        np.testing.assert_allclose(lean[name] / share, move, atol=4e-6)


def test_remat_keeps_little_for_the_gradient(published):
    encode, variables = encoder.load(str(published))

    def kept(remat):
        score = functools.partial(encode.network.apply, mode=Mode(remat=remat))
        pixels = jax.ShapeDtypeStruct((256, 16, 16, 3), np.float32)
        saved = jax.eval_shape(lambda x: jax.vjp(score, variables, x)[1], pixels)
        return sum(leaf.size for leaf in jax.tree.leaves(saved))

    assert kept(True) < kept(False) / 5


def test_accumulation_is_refused_where_batchnorm_would_see_less():
    config = engine.Config(width=8, stages=1, image_size=16, accumulate=2)
    plan = step.Step(classifier(config), config.part(step.Learning))
    with pytest.raises(engine.UserError, match="Use --remat"):
        initial_weights.fresh(plan, 0, InMemory(IMAGES), np.arange(12))


def test_the_weights_choose_the_network_its_size_and_its_training(published):
    config = engine.configure("pcam:best", pretrained=published)
    assert (config.model, config.image_size, config.stages) == ("vit", 16, 4)
    assert (config.optimizer, config.learning_rate, config.resize) == ("adamw", 0, "area")
    assert config.microns_per_pixel * 16 == pytest.approx(0.972 * 96)
    assert engine.configure("images", pretrained=published, optimizer="sgd").optimizer == "sgd"
    scratch = engine.configure("dogs_vs_cats:best", pretrained="none")
    assert (scratch.model, scratch.pretrained, scratch.freeze) == ("jet", "", 0)
    with pytest.raises(engine.UserError, match="Leave out --model"):
        tiny("", "", pretrained=published)


def test_a_run_trains_resumes_predicts_and_explains_without_its_source(
    published, images, tmp_path, cli
):
    source, run = shutil.copytree(published, tmp_path / "lab"), tmp_path / "run"
    encode, start = encoder.load(str(source))
    flags = ["--config=images", f"--data={images}", f"--workdir={run}", f"--pretrained={source}"]
    flags += [
        "--freeze=2",
        "--epochs=4",
        "--learning_rate=0.002",
        "--augment=false",
        "--pooling=cls+mean",
    ]
    assert "pixel mean 0.7, 0.55, 0.65" in cli(*flags).err
    shutil.rmtree(source)
    stored = json.loads((run / "config.json").read_text())["origin"]
    assert (stored["name"], stored["sha256"]) == ("lab", encode.origin.sha256)
    trained = weights.read(run)["params"]["network"]
    for name, layer in start["params"].items():
        same = jax.tree.all(jax.tree.map(np.array_equal, layer, trained[name]))
        assert same == name.startswith(("stage0", "stage1"))
    (run / "metrics.json").unlink()
    cli(*flags)
    model = engine.load(run)
    assert model.runs[0].metrics["auc"] > 0.95
    table = model.runs[0].predictions().merge(model.predict(images), on="id")
    np.testing.assert_allclose(table["p_tumour_x"], table["p_tumour_y"], atol=1e-5)
    heat, maps = introspection.explain(model.scorer.model, model.scorer.members[0], IMAGES[0], 1)
    assert (heat.shape, list(maps)) == ((4, 4), ["stage0_patches"])
    child = engine.configure("images", pretrained=run)
    assert (child.model, child.pooling, child.optimizer) == ("vit", "cls+mean", "adamw")
    assert child.part(Start).origin() == encode.origin
