"""What --config=images chooses from the data, and what it leaves to the user."""

import shlex

import encoder
import numpy as np
import pytest
import torch
from publishers import DEVIATION, MEAN, by_transformers
from samples import class_folders, save

import engine
from engine import UserError, recipes, suiting
from engine.runs import weights
from engine.suiting import Glance

TISSUE, XRAYS = Glance(85, 775, False, True), Glance(3000, 1024, True, False)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    by_transformers(folder, "Dinov2", num_hidden_layers=3, patch_size=14, image_size=28)
    return folder


def settled(seen, **flags):
    config = engine.configure("images", **flags)
    return config.replace(**suiting.chosen(config, seen)) if suiting.applies(config) else config


@pytest.mark.parametrize(
    ("seen", "flags", "expected"),
    [
        (TISSUE, {}, {"model": "vit", "image_size": 224, "freeze": 13, "augment": False}),
        (XRAYS, {}, {"model": "vit", "image_size": 168, "channels": 1}),
        (Glance(546, 28, True, False), {}, {"image_size": 112}),
        (XRAYS, {"channels": 3, "flips": "none"}, {"model": "vit", "channels": 3}),
        (TISSUE, {"image_size": 98, "weight_decay": 0}, {"image_size": 98, "weight_decay": 0}),
        (TISSUE, {"image_size": 96}, {"model": "resnet18", "image_size": 96, "stain": 0.1}),
        (TISSUE, {"image_width": 128}, {"model": "resnet18", "image_size": 96, "flips": "both"}),
        (TISSUE, {"flips": "horizontal"}, {"model": "resnet18", "flips": "horizontal"}),
        (TISSUE, {"optimizer": "muon"}, {"model": "resnet18", "optimizer": "muon"}),
        (XRAYS, {"stain": 0.2, "epochs": 2}, {"model": "resnet18", "channels": 3, "epochs": 2}),
        (TISSUE, {"resize": "none"}, {"image_size": 96}),
        (TISSUE, {"pretrained": "none"}, {"model": "jet", "pretrained": "", "flips": "dihedral"}),
        (Glance(10_000, 50, True, False), {}, {"model": "jet", "image_size": 64, "channels": 1}),
    ],
)
def test_the_choice_follows_the_data_and_yields_to_flags(seen, flags, expected):
    config = settled(seen, **flags)
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize("flags", [{"model": "jet"}, {"width": 8}, {"tiles": True}])
def test_nothing_is_chosen_for_a_network_that_the_user_has_shaped(flags):
    assert settled(TISSUE, **flags) == engine.configure("images", **flags)
    assert not suiting.applies(engine.configure("images").replace(**flags))


@pytest.mark.parametrize(
    ("colour", "grey", "stained"),
    [((200, 130, 190), False, True), ((90, 90, 90), True, False), ((160, 120, 80), False, False)],
)
def test_a_glance_skips_test_images_and_broken_files(tmp_path, colour, grey, stained):
    for name in ("train/a/1", "train/a/2", "train/b/3"):
        save(tmp_path / f"{name}.png", np.full((30, 50, 3), colour, np.uint8))
    (tmp_path / "train/b/4.png").write_bytes(b"broken")
    class_folders(tmp_path / "test", {"a": 3, "b": 3})
    config = engine.configure("images", data=tmp_path)
    assert suiting.glance(config, recipes.find(config)) == Glance(4, 50, grey, stained)


def test_depths_are_those_of_transformers(published):
    import transformers

    images = np.random.default_rng(0).integers(256, size=(2, 28, 28, 3), dtype=np.uint8)
    pixels = torch.tensor((images / 255 - MEAN) / DEVIATION).float().permute(0, 3, 1, 2)
    with torch.inference_mode():
        out = transformers.AutoModel.from_pretrained(published)(pixels, output_hidden_states=True)
    early = [torch.nn.functional.layer_norm(x, [24]) for x in out.hidden_states[1:3]]
    parts = [part for x in (*early, out.last_hidden_state) for part in (x[:, 0], x[:, 1:].mean(1))]
    encode, variables = encoder.load(str(published), 28, pooling="depths")
    np.testing.assert_allclose(encode(variables, images), torch.cat(parts, 1), atol=1e-3)


def test_without_the_weights_it_stops_and_its_advice_trains_the_same_model(
    published, images, tmp_path, cli, monkeypatch
):
    flags = "--config=images", f"--data={images}", "--report=false", "--image_size=28", "--epochs=3"
    monkeypatch.setattr(suiting, "ENCODER", "hf:nobody/nothing")
    refusal = cli(*flags, f"--workdir={tmp_path}/a", status=2).err
    assert "model.safetensors" in refusal and "--pretrained=none" in refusal
    assert not (tmp_path / "a").exists()
    advice = refusal.rpartition("and add ")[2].partition(". Or add")[0]
    cli(*flags, f"--workdir={tmp_path}/a", *advice.replace("FOLDER", str(published)).split())

    monkeypatch.setattr(suiting, "ENCODER", str(published))
    assert f"--pretrained={published}" in cli(*flags, f"--workdir={tmp_path}/b").err
    first, second = (weights.read(tmp_path / name) for name in "ab")
    assert weights.checksum(first) == weights.checksum(second)
    model = engine.load(tmp_path / "b")
    table = model.runs[0].predictions().merge(model.predict(images), on="id")
    np.testing.assert_allclose(table["p_tumour_x"], table["p_tumour_y"], atol=1e-4)
    assert model.runs[0].metrics["accuracy"] > 0.9 and not table["unfamiliar"].any()
    assert (first["fitted"]["network"]["output"]["gain"] != 1).all()

    monkeypatch.setattr(suiting, "_MANY", 0)  # a later release's rule does not touch the run
    (tmp_path / "b/metrics.json").unlink()
    assert "Training vit" in cli(*flags, f"--workdir={tmp_path}/b").err
    for flag in ("--model=jet", "--pretrained=none"):
        assert "other settings" in cli(*flags, f"--workdir={tmp_path}/b", flag, status=2).err
    assert "--from_data=" in shlex.split(recipes.command(model.runs[0]))
    child = engine.train(engine.continued(tmp_path / "b", workdir=tmp_path / "c", report=False))
    assert weights.checksum(weights.read(child.path)["fitted"]) == weights.checksum(first["fitted"])


def test_all_runs_of_a_sweep_get_the_choice(published, images, tmp_path, monkeypatch):
    monkeypatch.setattr(suiting, "ENCODER", str(published))
    given = {"data": images, "workdir": tmp_path, "image_size": 28, "report": False}
    engine.sweep("images", {"epochs": [3], "seed": [0, 1]}, **given)
    assert engine.load(tmp_path / "runs/epochs=3,seed=1").config.pooling == "depths"
    with pytest.raises(UserError, match="other settings"):
        engine.sweep("images", {"epochs": [3], "seed": [0, 1]}, model="jet", **given)
