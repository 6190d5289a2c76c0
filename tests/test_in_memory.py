"""NumPy's files, and arrays and DataFrames from Python."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from samples import picture, tiny, weights
from sklearn.metrics import roc_auc_score

import engine
from engine import recipes
from engine.data import files
from engine.data.labels import findings
from engine.data.pixels import decode
from engine.progress import EpochEnded

RNG = np.random.default_rng(0)
LABELS, GROUPS = np.arange(48) // 4 % 2, np.arange(48) // 4
PIXELS = np.stack([picture(RNG, label) for label in LABELS])
PARTS = {"train": slice(32), "val": slice(32, 40), "test": slice(40, 48)}


def medmnist(path, images=PIXELS, labels=LABELS[:, None]):
    both = {"images": images, "labels": labels}
    np.savez_compressed(path, **{f"{s}_{n}": both[n][r] for s, r in PARTS.items() for n in both})
    return path


def found(path="", config="images", data=None, **roles):
    return recipes.find(recipes.with_data(engine.configure(config, data=path), data, **roles))


def pixels_of(index):
    return np.stack([decode.read_raw(location) for location in files.locations(index)])


def test_medmnist_trains_on_its_own_splits(tmp_path):
    path = medmnist(tmp_path / "a.npz")
    run = engine.train(tiny(path, tmp_path / "run", positive_class=0))
    assert run.positive_class == "0" and run.split_method == "the data's own validation split"
    assert run.predictions()["id"].tolist() == [f"val_{n}" for n in range(8)]
    by_array = engine.load(run.path).predict(PIXELS[40:])["p_0"]
    scores = engine.evaluate(run.path, split="test", report=False)
    assert (scores["examples"], scores["auc"]) == (8, roc_auc_score(LABELS[40:] == 0, by_array))
    by_file = engine.load(run.path).predict(path).set_index("id")["p_0"]
    np.testing.assert_allclose(by_file[[f"test_{n}" for n in range(8)]], by_array, atol=1e-6)


def test_grey_and_deep_rows_are_read_as_stored_from_a_folder_too(tmp_path):
    deep = np.asfortranarray(PIXELS[..., 0].astype(">u2") * np.uint16(9)).astype(">u2")
    medmnist(tmp_path / "a.npz", deep)
    index = found(tmp_path)
    np.testing.assert_array_equal(pixels_of(index[index["split"] == "valid"])[..., 0], deep[32:40])
    medmnist(tmp_path / "b.npz")
    with pytest.raises(engine.UserError, match="arrays in a, b"):
        found(tmp_path)


def test_several_columns_of_labels_are_findings(tmp_path):
    labels = np.tile([[0, 0, 0], [1, 0, 1], [0, 1, 0]], (16, 1))
    index = found(medmnist(tmp_path / "a.npz", labels=labels)).query("split == 'train'")
    assert index["label"][:3].tolist() == ["No Finding", "0|2", "1"]
    named = found(data=PIXELS, label=pd.DataFrame(labels, columns=["Edema", "Mass", "Nodule"]))
    assert named["label"][:3].tolist() == ["No Finding", "Edema|Nodule", "Mass"]
    apart = labels * [1, 1, 0]
    assert findings.of(found(medmnist(tmp_path / "b.npz", labels=apart))) == ("0", "1", "2")
    assert findings.of(found(data=PIXELS, label=apart)) == ("0", "1", "2")
    rows = found(config="table", data=PIXELS[:, 0, 0], label=apart)
    assert findings.of(rows) == ("0", "1", "2") and len(rows.filter(like="feature:").columns) == 3
    one_hot = found(data=PIXELS, label=np.eye(2)[LABELS])
    assert not findings.of(one_hot) and one_hot["label"].astype(int).tolist() == list(LABELS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.zeros((4, 9, 9, 9), np.uint8)}, "Volumes cannot"),
        ({"images": PIXELS, "labels": LABELS[1:]}, "48 examples, but the labels are"),
        ({"images": PIXELS, "labels": LABELS.astype(object)}, "not a whole NumPy array"),
        ({"images": PIXELS, "labels": np.full((48, 2), 2)}, "must all be 0 or 1"),
        ({"images": PIXELS, "splits": ["later"] * 48}, "later is not train"),
        ({"x": PIXELS}, "needs `images`"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(engine.UserError, match=message):
        found(tmp_path / "a.npz")


def test_a_run_on_arrays_resumes_evaluates_and_predicts(tmp_path):
    def stop(event):
        if isinstance(event, EpochEnded):
            raise InterruptedError

    given = {"data": PIXELS, "labels": LABELS, "groups": GROUPS}
    whole = engine.train(tiny("", tmp_path / "whole"), **given)
    config = tiny("", tmp_path / "run", cache_dir=tmp_path / "cache", checkpoint_seconds=0)
    with pytest.raises(InterruptedError):
        engine.train(config, stop, **given)
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(engine.UserError, match="with another content"):
        engine.train(config, **given | {"data": PIXELS // 2})
    run = engine.train(config, **given)
    np.testing.assert_array_equal(weights(run.path), weights(whole.path))
    assert run.examples().groupby(GROUPS)["split"].nunique().max() == 1
    scores = engine.evaluate(run.path, split="train", report=False)
    assert scores["trained_on"] == scores["examples"] == 48 - len(run.predictions())
    held_out = PIXELS[run.predictions()["id"].astype(int)]
    predicted = engine.load(run.path).predict(held_out)
    np.testing.assert_allclose(predicted["p_1"], run.predictions()["p_1"], atol=1e-5)


@pytest.mark.parametrize(
    "data", [PIXELS.transpose(0, 3, 1, 2), list(PIXELS), [Image.fromarray(p) for p in PIXELS]]
)
def test_images_come_in_any_usual_form(data):
    labels = pd.Series(np.where(LABELS, 1.0, 0.0), index=range(100, 148)).mask(GROUPS == 0)
    index = found(data=data, label=labels, split=["train", "val", None] * 16)
    np.testing.assert_array_equal(pixels_of(index), PIXELS)
    assert index["label"][3:9].tolist() == ["", "1", "1", "1", "1", "0"]
    assert index["split"][:3].tolist() == ["train", "valid", ""]


def test_a_dataframe_or_list_of_paths(images):
    paths = sorted(images.rglob("*.png"))[::3]
    frame = pd.DataFrame({"scan": [p.relative_to(images) for p in paths], "who": "a"})
    frame = frame.assign(who=frame.index // 5, sick=frame.index % 2)
    by_name = found(images, data=frame, label="sick", group="who")
    by_value = found(data=paths, label=frame["sick"], group=frame["who"])
    for index in (by_name, by_value):
        assert index["file"].tolist() == list(map(str, paths))
        assert index[["group", "label"]].astype(int).values.tolist() == frame.values[:, 1:].tolist()


def test_a_dataframe_of_numbers_trains_and_its_labels_are_no_feature(tmp_path):
    frame = pd.DataFrame(RNG.normal(size=(48, 2)) + 3 * LABELS[:, None], columns=["Size", "b"])
    frame = frame.assign(sick=LABELS, ward=GROUPS)
    config = engine.configure("table", workdir=tmp_path / "run", epochs=5, report=False)
    run = engine.train(config, data=frame, labels=frame["sick"], groups="ward")
    assert list(run.features) == ["size", "b"] and "by group" in run.split_method
    assert engine.evaluate(run.path, report=False)["auc"] == run.metrics["auc"]
    predicted = engine.load(run.path).predict(frame.iloc[run.predictions()["id"].astype(int)])
    np.testing.assert_allclose(predicted["p_1"], run.predictions()["p_1"], atol=1e-6)
    values = frame[["Size", "b"]].to_numpy(np.float32)
    index = found(config="table", data=values, label=LABELS)
    np.testing.assert_array_equal(index[["feature:x0", "feature:x1"]], values)


@pytest.mark.parametrize(
    ("config", "given", "message"),
    [
        ("images", {"data": PIXELS}, "labels too"),
        ("images", {"labels": LABELS}, "which was not given"),
        ("images", {"data": PIXELS, "labels": "label"}, "one value for each"),
        ("images", {"data": PIXELS, "labels": LABELS, "groups": GROUPS[1:]}, "the groups are"),
        ("images", {"data": [PIXELS[0], PIXELS[1, 1:]], "labels": [0, 1]}, "of one size"),
        ("images", {"data": PIXELS[:, 0, 0], "labels": LABELS}, r"configure\('table'\)"),
        ("images", {"data": np.zeros((2, 9, 9, 9)), "labels": [0, 1]}, r"\[2, 9, 9, 9\]"),
        ("images", {"data": "folder"}, "A path is a setting"),
        ("table", {"data": PIXELS, "labels": LABELS}, r"configure\('images'\)"),
        ("table", {"data": pd.DataFrame({"a": LABELS}), "labels": "b"}, "no column b"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tmp_path, config, given, message):
    with pytest.raises(engine.UserError, match=message):
        engine.train(engine.configure(config, workdir=tmp_path / "run"), **given)
    assert not (tmp_path / "run").exists()
