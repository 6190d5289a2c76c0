import hashlib
import shutil
import sys
from pathlib import Path
from unittest import mock

import encoder
import jax
import numpy as np
import pytest
import safetensors.numpy
import torch
from publishers import DEVIATION, MEAN, by_timm, by_transformers, edit, import_timm

from engine import UserError
from engine.models.kernels import CPU
from engine.models.pretrained.origin import Stated

UNI = "vit_large_patch16_224"


def pixels(side, count=3):
    return np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)


def features(source, side=16, pooling="cls+mean", **settings):
    encode, weights = encoder.load(str(source), side, pooling, **settings)
    return jax.jit(encode, static_argnums=2)(weights, pixels(side), CPU)


def pooled(tokens, registers=0):
    return np.concatenate([tokens[:, 0], tokens[:, 1 + registers :].mean(1)], 1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uni")
    return folder, by_timm(folder, UNI, "both", init_values=1e-5)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "model")


@pytest.mark.parametrize(
    ("kind", "side", "settings"),
    [
        ("ViT", 16, {}),  # Phikon
        ("ViT", 24, {"task": "ForImageClassification", "qkv_bias": False, "shard": "20KB"}),
        ("Dinov2", 12, {"stored": torch.bfloat16}),  # Phikon-v2, RAD-DINO
        ("Dinov2", 20, {"task": "ForImageClassification", "use_swiglu_ffn": True}),
        ("Dinov2WithRegisters", 12, {"num_register_tokens": 2, "layer_norm_eps": 0.01}),
    ],
)
def test_features_equal_transformers(kind, side, settings, tmp_path):
    theirs = by_transformers(tmp_path, kind, **settings)(pixels(side))
    wanted = pooled(theirs, settings.get("num_register_tokens", 0))
    np.testing.assert_allclose(features(tmp_path, side), wanted, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "side", "registers", "settings"),
    [
        ("vit_base_patch16_224", 12, 0, {}),
        (
            "vit_huge_patch14_224",
            24,
            4,
            {"mlp_layer": "SwiGLUPacked", "init_values": 1},
        ),  # Virchow2
        ("vit_giant_patch14_224", 16, 8, {"mlp_layer": "SwiGLU", "no_embed_class": True}),
        ("vit_giant_patch14_reg4_dinov2", 20, 4, {"img_size": 12}),  # H-optimus-0, UNI2
    ],
)
def test_features_equal_timms(name, side, registers, settings, tmp_path):
    if "mlp_layer" in settings:
        layer = getattr(import_timm().layers, settings["mlp_layer"])
        settings = settings | {"mlp_layer": layer, "act_layer": torch.nn.SiLU}
    theirs = by_timm(tmp_path, name, reg_tokens=registers, **settings)(pixels(side))
    np.testing.assert_allclose(features(tmp_path, side), pooled(theirs, registers), atol=2e-5)


def test_a_timm_resnet_takes_its_own_normalisation(tmp_path):
    theirs = by_timm(tmp_path, "resnet34", num_classes=2)(pixels(40)).mean((2, 3))
    encode, weights = encoder.load(str(tmp_path), 40)
    np.testing.assert_allclose(jax.jit(encode)(weights, pixels(40)), theirs, atol=1e-4)
    with pytest.raises(UserError, match="--pooling=cls is for a ViT"):
        encoder.load(str(tmp_path), 40, "cls")


def test_each_pooling_bfloat16_and_export_with_a_free_batch(saved):
    first, mean = np.split(pooled(saved[1](pixels(12))), 2, 1)
    np.testing.assert_allclose(features(saved[0], 12, "mean"), mean, atol=2e-5)
    coarse = features(saved[0], 12, "cls", dtype="bfloat16")
    assert coarse.dtype == np.float32
    assert 1e-4 < np.abs(coarse - first).max() < 0.08
    encode, weights = encoder.load(str(saved[0]), 12)
    free = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 12, 12, 3"), np.uint8)
    exported = jax.export.export(jax.jit(encode), platforms=["cpu", "cuda"])(weights, free)
    np.testing.assert_allclose(exported.call(weights, pixels(12)), first, atol=2e-5)


def test_the_origin_has_the_files_checksum_and_names_what_is_left_out(folder):
    encode, _ = encoder.load(str(folder))
    origin, content = encode.origin, (folder / "model.safetensors").read_bytes()
    assert (origin.name, origin.sha256) == ("model", hashlib.sha256(content).hexdigest())
    assert encode.image_size == 16
    assert "head.bias, head.weight" in str(origin)
    with pytest.raises(UserError, match="--image_size=16 or --image_size=20"):
        encoder.load(str(folder), 18)


def test_a_pytorch_file_alone_needs_heads_and_normalisation(saved):
    file, colours = saved[0] / "pytorch_model.bin", [str(c)[1:-1] for c in (MEAN, DEVIATION)]
    for stated, message in (
        (Stated(), "Give --heads"),
        (Stated(5), "24 wide, so --heads cannot be 5"),
        (Stated(3), "Give --pixel_mean"),
        (Stated(3, "124,116,104", colours[1]), "--pixel_mean must be R,G,B on a scale of 0 to 1"),
        (Stated(3, colours[0], "0"), "--pixel_std must be"),
    ):
        with pytest.raises(UserError, match=message):
            features(file, stated=stated)
    ours = features(file, stated=Stated(3, *colours))
    np.testing.assert_allclose(ours, pooled(saved[1](pixels(16))), atol=2e-5)


def test_a_name_gives_the_heads_only_at_its_own_width(folder):
    """UNI2's files call it a giant, which has 16 heads where it has 24."""
    edit(folder / "config.json", model_args={})
    with pytest.raises(UserError, match="Give --heads"):
        features(folder)
    edit(folder / "config.json", architecture="vit_small_patch16_224", model_args={"embed_dim": 24})
    assert encoder.load(str(folder), 16)[0].origin.backbone.heads == 6
    with pytest.raises(UserError, match="states 6 heads"):
        features(folder, stated=Stated(3))


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pytorch_file_runs_no_code_and_needs_pytorch(tmp_path, monkeypatch):
    torch.save({"weight": Touching(tmp_path / "touched")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="cannot be read safely"):
        features(tmp_path)
    assert not (tmp_path / "touched").exists()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match="pip install torch"):
        features(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blocks.1.attn.q_norm.weight", np.ones(8), "no place for: blocks.1.attn.q_norm"),
        ("dist_token", np.ones((1, 1, 24)), "no place for: dist_token"),
        ("blocks.1.ls2.gamma", None, "lacks weights: stage2_scale2"),
        ("norm.bias", np.ones(8), "another shape: stage2_norm"),
        ("norm.bias", np.full(24, np.nan), "not finite"),
        ("pos_embed", np.ones((1, 13, 24)), "13 positions"),
        ("cls_token", None, "neither a ResNet nor a ViT"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, tensor, message, folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors") | {name: tensor}
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.numpy.save_file(kept, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        features(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "vit_base_patch16_clip_quickgelu_224"}, "of the kind vit_base"),
        ({"model_args": {"act_layer": "relu"}}, "act_layer=relu"),
        ({"architecture": "", "model_type": "mine", "auto_map": {}}, "never runs"),
        ({"architecture": "", "model_type": "vit", "hidden_act": "relu"}, "activation relu"),
        ({"pretrained_cfg": {}}, "Give --pixel_mean"),
        ({"pretrained_cfg": 3}, "config.json"),
    ],
)
def test_a_network_that_we_would_compute_wrongly_is_refused(config, message, folder):
    edit(folder / "config.json", **config)
    with pytest.raises(UserError, match=message):
        features(folder)


def test_the_hubs_cache_serves_offline_and_other_names_get_advice(saved, tmp_path, monkeypatch):
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    shutil.copytree(saved[0], tmp_path / "models--lab--uni" / "snapshots" / ("a" * 40))
    (tmp_path / "models--lab--uni" / "refs").mkdir()
    (tmp_path / "models--lab--uni" / "refs" / "main").write_text("a" * 40)
    assert encoder.load("hf:lab/uni")[0].origin.name == "lab/uni"
    assert encoder.load(f"hf:lab/uni@{'a' * 40}")[0].image_size == 16
    for source, message in (
        ("hf:lab/other", "huggingface.co/lab/other in a folder"),
        ("hf:a b", "is not a name"),
        ("lab/uni", "does not exist. Give hf:NAME"),
        (tmp_path, "neither a run nor a model's folder"),
    ):
        with pytest.raises(UserError, match=message):
            features(source)
    gated = huggingface_hub.errors.GatedRepoError("401", response=mock.Mock())
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=gated))
    with pytest.raises(UserError, match=r"is gated. Ask for access at .*lab/other"):
        features("hf:lab/other")
