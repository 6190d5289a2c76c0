import dataclasses
import json
import shutil

import jax
import numpy as np
import onnx
import pandas as pd
import pytest
from samples import ROOT, SIDE, contents, picture

import engine
from engine import PatchjetError, UserError
from engine.exporting import onnx_file
from engine.models.pretrained.origin import Origin
from engine.models.vit import ViT
from engine.runs import weights

RNG = np.random.default_rng(0)
# Between the classes, where a wrong view or calibration shows.
IMAGES = np.stack([picture(RNG, 0) // 2 + picture(RNG, n % 3) // 2 for n in range(4)])
OWN = """
import flax.linen as nn

class Small(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.GroupNorm(2)(nn.Conv(4, (3, 3))(x)).mean((1, 2))
        return nn.Dense(1, name="output")(x)

def build_model(config, outputs):
    return Small()
"""


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    root = tmp_path_factory.mktemp("format1")
    shutil.unpack_archive(ROOT / "tests/stored/format1.zip", root)
    return root / "stored"


def assert_as_predicted(path, workdir, inputs, **settings):
    model = engine.load(workdir, **settings)
    expected = model.predict(inputs)[model.decision.columns].to_numpy()
    assert 0.001 < expected.max(1).min() < 0.999
    session = onnx_file.runtime().InferenceSession(path)
    name = "images" if inputs.dtype == np.uint8 else "features"
    np.testing.assert_allclose(session.run(["probabilities"], {name: inputs})[0], expected, 0, 1e-5)
    return {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}


def altered(run, folder, settings=(), metrics=(), **described):
    """A copy of a run that is of another kind, which is quicker than training one."""
    shutil.copytree(run.path, folder, ignore=shutil.ignore_patterns("familiar.npz"))
    stored = json.loads((folder / "config.json").read_text()) | described
    stored["settings"] |= settings
    (folder / "config.json").write_text(json.dumps(stored))
    (folder / "metrics.json").write_text(json.dumps(run.metrics | dict(metrics)))
    return folder


def with_random_weights(folder, **settings):
    shapes = engine.load(folder, **settings).scorer.model.shapes()
    weights.write(folder, jax.tree.map(lambda w: RNG.normal(0, 0.1, w.shape).astype("f"), shapes))
    return folder


def test_the_command_writes_views_calibration_and_metadata(run, tmp_path, cli):
    path = tmp_path / "new/model.onnx"
    cli("export", f"--workdir={run.path}", f"--output={path}", "--views=8", "--threshold=0.2")
    about = assert_as_predicted(path, run.path, IMAGES, views=8)
    assert about["calibration"] == run.metrics["calibration"] is not None
    assert (about["classes"], about["threshold"]) == (["normal", "tumour"], {"tumour": 0.2})
    assert (about["input_size"], about["resize"]) == ([SIDE, SIDE, 3], "pad")
    assert list(path.parent.iterdir()) == [path]


def test_stablehlo_runs_in_jax_alone_and_is_replaced(run, tmp_path):
    for _ in range(2):
        engine.export(run.path, tmp_path / "model.stablehlo")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.stablehlo").read_bytes()))
    expected = engine.load(run.path).predict(IMAGES[:3]).filter(like="p_")
    np.testing.assert_allclose(exported.call(IMAGES[:3]), expected, atol=1e-5)
    assert json.loads((tmp_path / "model.stablehlo.json").read_text())["classes"][1] == "tumour"


@pytest.mark.parametrize("name", ["pictures", "tiles", "sweep"])
def test_runs_and_sweeps_of_format_1_export(stored, name, tmp_path):
    about = engine.export(stored / name, tmp_path / "m.onnx")
    if name == "sweep":
        rows = pd.read_csv(stored.parent / "data/rows.csv").rename(columns=str.lower)
        inputs = rows[about["features"]].to_numpy(np.float32)[:4]
    else:
        inputs = RNG.integers(60, 200, (4, *about["input_size"]), np.uint8)
    assert assert_as_predicted(tmp_path / "m.onnx", stored / name, inputs) == about


def test_a_tile_is_calibrated_as_its_file_would_be(run, tmp_path):
    tiled = altered(run, tmp_path / "run", {"tiles": True}, {"verdict": "max"})
    assert engine.export(tiled, tmp_path / "m.onnx")["verdict"] == "max"
    assert_as_predicted(tmp_path / "m.onnx", run.path, IMAGES)


def test_findings_keep_a_calibration_and_a_threshold_each(run, tmp_path):
    each = [{"slope": 0.3, "offsets": [0.0, -1.0]}, None, {"slope": 2.0, "offsets": []}]
    metrics = {"calibration": {"each": each}, "threshold": {"a": 0.1, "b": 0.5, "c": 0.7}}
    kind = {"task": "findings", "classes": ["a", "b", "c"], "positive_class": ""}
    folder = with_random_weights(altered(run, tmp_path / "run", {}, metrics, **kind))
    engine.export(folder, tmp_path / "m.onnx")
    about = assert_as_predicted(tmp_path / "m.onnx", folder, IMAGES)
    assert (about["task"], about["threshold"]) == ("findings", metrics["threshold"])


@pytest.mark.parametrize("model", ["attention", "mean_pooling"])
def test_a_bag_of_any_size_gives_one_row(run, model, tmp_path):
    bags = {"bags": True, "model": model, "width": 8, "feature_width": 5, "config": "slides"}
    folder = with_random_weights(altered(run, tmp_path / "run", bags))
    engine.export(folder, tmp_path / "m.onnx")
    assert_as_predicted(tmp_path / "m.onnx", folder, RNG.normal(0, 100, (3, 5)).astype("f"))


def test_a_transformer_has_the_operators_that_runtimes_fuse(run, tmp_path):
    vit = ViT(4, 6, False, 2, 12, 2, 3, 20, False, True, 1e-6, (0.5,) * 3, (0.2,) * 3)
    origin = dataclasses.asdict(Origin("", "", 24, (), vit))
    settings = {"model": "vit", "pooling": "cls+mean"}
    folder = with_random_weights(altered(run, tmp_path / "run", settings, origin=origin))
    engine.export(folder, tmp_path / "m.onnx")
    assert_as_predicted(tmp_path / "m.onnx", folder, IMAGES)
    ops = [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]
    assert (ops.count("LayerNormalization"), ops.count("Softmax")) == (5, 2 + 2)


@pytest.fixture
def own(run, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    folder = altered(run, tmp_path / "run", own_model=True)
    return with_random_weights(folder, config=str(tmp_path / "own.py"))


def test_several_runs_and_a_users_model_are_one_file(run, own, stored, tmp_path):
    both, config = [run.path, own], str(tmp_path / "own.py")
    engine.export(both, tmp_path / "m.onnx", config=config)
    assert_as_predicted(tmp_path / "m.onnx", both, IMAGES, config=config)
    other = altered(run, tmp_path / "other", {"resize": "nearest"})
    with pytest.raises(UserError, match="their resize differs"):
        engine.export([run.path, other], tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("features", "message"),
    [("x - x.mean(0)", "differ from `predict`"), ("x.reshape(len(x), -1)", "any batch size")],
)
def test_a_model_that_cannot_be_exported_leaves_no_file(own, tmp_path, features, message):
    (tmp_path / "own.py").write_text(OWN.replace('"output")(x)', f'"output")(50 * ({features}))'))
    with pytest.raises(PatchjetError, match=message):
        engine.export(own, tmp_path / "out/m.onnx", config=str(tmp_path / "own.py"))
    assert not list(tmp_path.glob("out/*"))


def test_large_weights_go_beside_the_file(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(onnx_file, "_MOST_BYTES", 1000)
        engine.export(run.path, tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").stat().st_size > (tmp_path / "m.onnx").stat().st_size
    assert_as_predicted(tmp_path / "m.onnx", run.path, IMAGES)
    engine.export(run.path, tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.parametrize(
    ("output", "format", "message"),
    [
        ("theirs.onnx", "", "did not write"),
        ("notes", "stablehlo", "replace .*notes.json"),
        ("run/weights.safetensors", "stablehlo", "did not write"),
        ("run/sweep", "stablehlo", "a job's result"),
        ("m.png", "", "name of a .onnx file"),
        ("m.onnx", "stablehlo", "name of a .stablehlo file"),
    ],
)
def test_nothing_else_is_replaced(run, tmp_path, output, format, message):
    shutil.copytree(run.path, tmp_path / "run")
    for name in ("theirs.onnx", "notes.json"):
        (tmp_path / name).write_text("not made by patchjet")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=message):
        engine.export(tmp_path / "run", tmp_path / output, format)
    assert contents(tmp_path) == before
