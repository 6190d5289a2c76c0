"""Images that are not square: padded, or taken at a height and width."""

import base64
import re
import shutil

import cv2
import jax
import numpy as np
import pytest
from PIL import Image, ImageOps
from samples import save, tiny

import engine
from engine.data.pixels import decode
from engine.models.kernels import PORTABLE
from engine.training.augment import Augmentation

NOISE = np.random.default_rng(0).integers(1, 256, (36, 72, 3), np.uint8)


@pytest.mark.parametrize("image", [NOISE, NOISE.swapaxes(0, 1).copy(), NOISE[..., :1].copy()])
@pytest.mark.parametrize("width", [0, 36])
def test_padding_is_pillows(image, width):
    form = decode.PixelFormat(12, 3, "pad", 0, image_width=width)
    source = Image.fromarray(image.squeeze()).convert("RGB")
    wanted = np.asarray(ImageOps.pad(source, (width or 12, 12), Image.Resampling.BOX))
    np.testing.assert_allclose(decode.fit(image, form), wanted.astype(int), atol=1)


def test_padding_changes_no_square_and_keeps_a_thin_line():
    forms = [decode.PixelFormat(20, 1, resize, 0) for resize in ("pad", "area")]
    np.testing.assert_array_equal(*(decode.fit(NOISE[:, :36], form) for form in forms))
    assert decode.fit(NOISE[:1], forms[0]).any(axis=(1, 2)).sum() == 1


def test_new_runs_pad_and_one_that_stretched_goes_on_so(run, tmp_path):
    assert run.config.resize == "pad" and engine.configure("dogs_vs_cats").resize == "area"
    older = shutil.copytree(run.path, tmp_path / "older") / "config.json"
    older.write_text(older.read_text().replace('"pad"', '"area"'))
    assert engine.train(tiny(run.config.data, older.parent)).config.resize == "area"
    stretched = cv2.resize(NOISE, (16, 16), interpolation=cv2.INTER_AREA)
    old, new = (engine.load(path).predict([NOISE, stretched]) for path in (older.parent, run.path))
    assert old["p_tumour"][0] == old["p_tumour"][1] == new["p_tumour"][1] != new["p_tumour"][0]


def test_shifts_are_shares_of_each_side():
    image = np.zeros((20, 60, 1), np.uint8)
    image[9:11, 29:31] = 255
    keys = jax.random.split(jax.random.key(0), 200)
    for changes, reach in (({"shift": 0.25}, [5, 15]), ({"jitter": 3}, [3, 3])):
        augment = engine.Config(flips="both", **changes).part(Augmentation)
        moved = np.asarray(augment(PORTABLE, keys, np.stack([image] * 200)))[..., 0]
        places = [
            moved.sum(3 - a) @ np.arange(n) / 1020 - (n - 1) / 2 for a, n in ((1, 20), (2, 60))
        ]
        np.testing.assert_allclose(np.abs(places).max(1), reach, rtol=0.05)


def test_a_run_at_a_height_and_width(tmp_path, cli):
    rng = np.random.default_rng(0)
    for number in range(40):
        image = rng.integers(40, 170, (12, 26, 3), np.uint8)
        image[..., number % 2] += 70
        path = save(tmp_path / "data" / ("normal", "tumour")[number % 2] / f"{number}.png", image)
    shape = {"image_size": 12, "image_width": 26, "resize": "none", "views": 4, "jitter": 2}
    network = {"model": "jet", "width": 8, "stages": 2}
    run = engine.train(tiny(tmp_path / "data", tmp_path / "run", **shape, **network))
    model, held_out = engine.load(run.path), run.predictions()
    again = model.predict([tmp_path / "data" / name for name in held_out["id"]])
    assert run.metrics["auc"] == 1
    np.testing.assert_allclose(again["p_tumour"], held_out["p_tumour"], atol=1e-4)
    page = tmp_path / "explain.html"
    cli("explain", f"--workdir={run.path}", f"--data={path}", f"--output={page}")
    for text in re.findall(r'jpeg;base64,([^"]+)', page.read_text())[:2]:
        assert cv2.imdecode(np.frombuffer(base64.b64decode(text), "u1"), 1).shape == (236, 512, 3)
    others = [save(tmp_path / "a.png", NOISE), save(tmp_path / "b.png", NOISE[:12, :12])]
    large, small = model.predict(others)["problem"]
    assert "tiles, which are square" in large and "on 26x12" in small


@pytest.mark.parametrize(
    "changes", [{"tiles": True}, {"crop": 8}, {"flips": "dihedral"}, {"views": 8}, {"model": "vit"}]
)
def test_what_needs_a_square_is_refused(changes):
    assert engine.Config(image_width=96, **changes).image_width == 0
    with pytest.raises(engine.UserError, match="needs square images"):
        engine.Config(image_width=48, **changes)
