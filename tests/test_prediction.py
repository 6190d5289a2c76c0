import io
import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from samples import SIDE, class_folders, tiny

import engine
from engine import UserError
from engine.models.preprocessing import Pictures
from engine.training import devices


def test_the_restored_model_reproduces_its_logged_scores(run, tmp_path, cli):
    scores = json.loads(cli("evaluate", f"--workdir={run.path}", f"--output={tmp_path}").out)
    for name in ("examples", "accuracy", "auc", "loss"):
        assert scores[name] == pytest.approx(run.metrics[name], rel=1e-5)
    assert (tmp_path / "report.html").exists()


def test_a_moved_run_works_without_its_data_and_runs_no_code(run, images, tmp_path):
    moved = shutil.copytree(run.path, tmp_path / "moved")
    (moved / "mine.py").write_text("raise SystemExit")
    stored = json.loads((moved / "config.json").read_text())
    stored["settings"] |= {"data": str(tmp_path / "gone"), "config": str(moved / "mine.py")}
    (moved / "config.json").write_text(json.dumps(stored))
    assert engine.evaluate(moved)["auc"] == run.metrics["auc"]
    assert engine.evaluate(moved, data=images, report=False)["examples"] == 103


def test_a_run_from_a_later_format_is_refused(run, tmp_path):
    stored = json.loads((run.path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | {"format": 99}))
    with pytest.raises(UserError, match="newer patchjet"):
        engine.load(tmp_path)


def test_folders_paths_and_arrays_agree(run, images):
    model = engine.load(run.path)
    table = model.predict(images)
    assert list(table) == ["id", "prediction", "p_normal", "p_tumour", "unfamiliar"]
    paths = [images / name for name in table["id"]]
    arrays = np.stack([Image.open(path) for path in paths])
    pictures, planes = list(map(Image.open, paths)), arrays.transpose(0, 3, 1, 2)
    whole = (paths, arrays, arrays / 255, pictures, planes)
    for inputs in (*whole, *(each[0] for each in whole)):
        got = model.predict(inputs)["p_tumour"]
        np.testing.assert_allclose(got, table["p_tumour"][: len(got)], atol=1e-5)


def test_a_large_request_scores_each_image_as_a_small_one_does(run, monkeypatch):
    model = engine.load(run.path)
    arrays = np.random.default_rng(0).integers(256, size=(1111, SIDE, SIDE, 3), dtype=np.uint8)
    expected = model.predict(arrays)["p_tumour"]
    monkeypatch.setattr(Pictures, "scoring_batch", lambda *_: 2)
    assert devices.batches_per_call(len(arrays) // (2 * jax.device_count())) > 1
    np.testing.assert_allclose(model.predict(arrays)["p_tumour"], expected, atol=1e-5)


def test_a_kaggle_file_has_bare_ids_and_probabilities(run, images, tmp_path, cli):
    data = tmp_path / "download"
    shutil.copytree(images, data / "train")
    shutil.copytree(images / "tumour", data / "test")
    flags = ("predict", f"--workdir={run.path}", f"--data={data}")
    rows = pd.read_csv(io.StringIO(cli(*flags, "--format=kaggle").out), dtype={"id": str})
    assert rows["id"].tolist() == [f"1{n:03d}" for n in range(42)]
    assert rows["label"].between(0.5, 1, "neither").all()
    assert cli(*flags, "--format=kaggle_labels").out.startswith("id,label\n1000,tumour\n")


def test_an_unreadable_file_keeps_its_row_and_blocks_a_kaggle_file(run, images, tmp_path, cli):
    data = shutil.copytree(images / "normal", tmp_path / "data")
    (data / "0001.png").write_text("not a picture")
    flags = ("predict", f"--workdir={run.path}", f"--data={data}", f"--output={tmp_path}/out.csv")
    assert "0001.png" in cli(*flags, "--format=kaggle", status=2).err
    assert not (tmp_path / "out.csv").exists()
    cli(*flags)
    rows = pd.read_csv(tmp_path / "out.csv")
    assert rows["prediction"].fillna("").tolist() == ["normal", ""] + ["normal"] * 59
    assert "damaged" in rows["problem"][1]


def test_predictions_never_replace_a_file_of_the_run(run, images, cli):
    flags = (f"--workdir={run.path}", f"--data={images}", f"--output={run.path}/split.csv")
    assert "would replace" in cli("predict", *flags, status=2).err


def test_new_data_is_scored_whole_and_overlap_with_training_is_told(run, images, tmp_path):
    data = class_folders(tmp_path / "data", {"normal": 9, "tumour": 4}, seed=7)
    trained = run.examples().query("split == 'train' and label == 'normal'")["id"].iloc[0]
    shutil.copy(images / trained, data / "normal/renamed.png")
    scores = engine.evaluate(run.path, data=data, output=tmp_path / "out", report=False)
    assert (scores["examples"], scores["trained_on"]) == (14, 1)
    class_folders(data, {"other": 1})
    with pytest.raises(UserError, match="has the class other"):
        engine.evaluate(run.path, data=data)


def test_the_test_split_is_untouched_until_asked_for(images, tmp_path):
    run = engine.train(tiny(images, tmp_path, test_fraction=0.25))
    assert set(run.predictions()["split"]) == {"valid"}
    tested = (run.examples()["split"] == "test").sum()
    assert engine.evaluate(tmp_path, split="test", report=False)["examples"] == tested > 23


def test_two_runs_are_compared_on_the_same_examples(run, images, tmp_path):
    poor = engine.train(tiny(images, tmp_path / "poor", learning_rate=1e-9))
    scores = engine.evaluate(run.path, compare=poor.path, output=tmp_path / "out", report=False)
    accuracy = scores["compared"]["accuracy"]
    assert accuracy["difference"] == pytest.approx(scores["accuracy"] - poor.metrics["accuracy"])
    assert accuracy["interval"][0] < accuracy["difference"] < accuracy["interval"][1]
