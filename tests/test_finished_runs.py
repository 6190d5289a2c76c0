"""What can be done with a finished run: another threshold, an ensemble, more epochs."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from samples import class_folders, contents, tiny
from sklearn.metrics import recall_score, roc_auc_score

import engine
from engine import UserError, storage


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    settings = {"epochs": 4, "drop_features": 27, "test_fraction": 0.3, "report": False}
    return engine.train(engine.configure("wdbc", workdir=tmp_path_factory.mktemp("a"), **settings))


@pytest.fixture(scope="module")
def other(images, tmp_path_factory):
    """Another network and size than `run`, in a folder with a comma in its name."""
    folder = tmp_path_factory.mktemp("other") / "a=1,b=2"
    return engine.train(tiny(images, folder, model="dense1", image_size=8, miss_cost=2))


def test_a_recall_is_reached_on_validation_data_whatever_is_scored(rows, tmp_path):
    before, valid = contents(rows.path), rows.predictions().query("label == 'M'")["p_M"]
    wanted = max(p for p in valid if (valid >= p).mean() >= 0.95)
    for split, chosen in (("valid", ["the calibration", "the threshold"]), ("test", [])):
        given = {"split": split, "output": tmp_path, "report": False}
        scores = engine.evaluate(rows.path, target_recall=0.95, **given)
        table = storage.read_csv(tmp_path / "predictions.csv")
        assert (scores["threshold"], scores["chosen_on_this_split"]) == (wanted, chosen)
        assert scores["sensitivity"] == recall_score(table["label"] == "M", table["p_M"] >= wanted)
    assert contents(rows.path) == before


def test_a_given_threshold_decides(run, images, cli):
    flags = (f"--workdir={run.path}", f"--data={images}")
    middle = engine.load(run.path).predict(images)["p_tumour"].quantile(0.8)
    table = engine.load(run.path, threshold=middle).predict(images)
    assert (table["prediction"] == "tumour").equals(table["p_tumour"] >= middle)
    assert cli("predict", *flags, f"--threshold={middle}").out.count(",tumour,") == 21
    assert "from 0 to 1" in cli("evaluate", *flags, "--threshold=50", status=2).err
    assert "not both" in cli("predict", *flags, "--threshold=0", "--target_recall=1", status=2).err


def test_any_runs_predict_and_score_as_their_mean(run, other, images, tmp_path, cli):
    each = [engine.load(own.path).predict(images).set_index("id") for own in (run, other)]
    mean = (each[0]["p_tumour"] + each[1]["p_tumour"]) / 2
    np.testing.assert_allclose(
        engine.load([run.path, other.path]).predict(images)["p_tumour"], mean
    )
    twice = engine.load([other.path] * 2).predict(images).set_index("id")
    pd.testing.assert_frame_equal(twice, each[1])
    both = f"--workdir={run.path},{other.path}"
    scores = json.loads(cli("evaluate", both, f"--output={tmp_path}", "--target_recall=0.5").out)
    table = storage.read_csv(tmp_path / "predictions.csv")
    np.testing.assert_allclose(table["p_tumour"], mean[table["id"]], atol=1e-5)
    assert scores["auc"] == roc_auc_score(table["label"], mean[table["id"]])
    assert scores["threshold"] == pytest.approx(table["p_tumour"].nlargest(4).min(), abs=1e-5)
    assert (scores["examples"], scores["trained_on"]) == (run.metrics["examples"], 0)
    assert "An ensemble" in (tmp_path / "report.html").read_text()


def test_an_ensemble_scores_no_example_with_a_run_that_trained_on_it(run, images, tmp_path):
    apart = engine.train(tiny(images, tmp_path / "run", split_seed=1))
    scores = engine.evaluate([run.path, apart.path], output=tmp_path / "out", report=False)
    held_out = {*run.predictions()["id"], *apart.predictions()["id"]}
    assert (scores["examples"], scores["trained_on"]) == (len(held_out), 0)
    assert "splits differ" in scores["split_method"]


def test_an_ensemble_needs_the_same_classes(run, rows):
    with pytest.raises(UserError, match="need the same classes"):
        engine.load([run.path, rows.path])


def test_a_run_is_trained_on_with_its_own_settings_and_split(images, tmp_path, cli):
    data, new = shutil.copytree(images, tmp_path / "data"), tmp_path / "new"
    parent = engine.train(tiny(data, tmp_path / "run", epochs=1, split_seed=5, learning_rate=3e-4))
    before = contents(parent.path)
    (data / "normal/0000.png").unlink()  # so that a new split would be another
    flags = (f"--continue_from={parent.path}", "--epochs=2", "--noreport")
    for _ in range(2):
        cli(*flags, f"--workdir={new}")
    child = engine.load(new).runs[0]
    assert child.examples().equals(parent.examples()[1:].reset_index(drop=True))
    assert (child.metrics["trained_on"], len(child.history())) == (0, 2)
    assert child.history()["loss"][0] < parent.history()["loss"][0]
    assert contents(parent.path) == before
    assert "a new --workdir" in cli(*flags, f"--workdir={parent.path}", status=2).err
    assert "Leave out --folds" in cli(*flags, f"--workdir={new}2", "--folds=3", status=2).err
    class_folders(data, {"normal": 2}, seed=9)
    assert "2 examples are new or have changed" in cli(*flags, f"--workdir={new}2", status=2).err
