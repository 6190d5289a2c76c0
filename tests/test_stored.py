"""What a release stored opens whole. stored/write.py made the archive, with that release's code."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from samples import ROOT, contents

import engine
from engine import UserError, storage

SMALL = {"image_size": 16, "width": 4, "stages": 2, "batch_size": 8, "epochs": 4, "jitter": 2}
DATA = {"pictures": "pictures", "deep": "deep", "tiles": "cores"}
DATA |= {"table": "rows.csv", "sweep": "rows.csv"}


@pytest.fixture
def root(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/format1.zip", tmp_path)
    for path in tmp_path.glob("stored/**/config.json"):
        path.write_text(path.read_text().replace("/tmp/stored/", f"{tmp_path}/"))
    return tmp_path


def assert_as_released(table, root, name):
    expected = storage.read_csv(root / f"expected/{name}.csv")
    pd.testing.assert_frame_equal(table[list(expected)], expected, check_dtype=False, atol=1e-4)


@pytest.mark.parametrize("name", DATA)
def test_a_stored_model_predicts_and_scores_as_it_did(root, name):
    run, before = root / "stored" / name, contents(root / "stored")
    assert_as_released(engine.load(run).predict(root / "data" / DATA[name]), root, name)
    scores = engine.evaluate(run, output=root / "out", report=name == "pictures")
    held_out = storage.read_csv(run / "predictions.csv").set_index("id").filter(like="p_")
    again = storage.read_csv(root / "out/predictions.csv").set_index("id").filter(like="p_")
    pd.testing.assert_frame_equal(again, held_out, check_like=True, atol=1e-4)
    assert scores["trained_on"] == 0
    assert (root / "out/report.html").exists() == (name == "pictures")
    assert contents(root / "stored") == before


def test_a_positive_class_from_the_alphabet_is_kept(root):
    assert engine.load(root / "stored/pictures").decision.positive == "nevus"


@pytest.mark.parametrize(
    ("name", "data", "settings"),
    [("unfinished", "pictures", SMALL), ("unfinished_deep", "deep", SMALL | {"channels": 1})],
)
def test_an_unfinished_run_resumes_on_its_own_split_and_scale(root, name, data, settings):
    given = {"data": root / "data" / data, "workdir": root / "stored" / name, "report": False}
    config = engine.configure("images", **given, **settings)
    with pytest.raises(UserError, match="--epochs was 4 and is now 5"):
        engine.train(config.replace(epochs=5))
    run = engine.train(config)
    assert_as_released(run.predictions(), root, name)
    assert (config.norm_group, run.config.norm_group) == (32, 0)


def test_a_file_that_is_no_longer_taken_does_not_stop_a_resume(root):
    run = root / "stored/unfinished"
    lost = storage.read_csv(run / "split.csv").query("split == 'train'")["id"].iloc[3]
    (root / "data/pictures" / lost).write_bytes(b"unreadable")
    config = engine.configure("images", data=root / "data/pictures", workdir=run, **SMALL)
    assert engine.train(config.replace(report=False)).metrics["skipped"] == 1


def test_a_stored_sweep_finishes_on_the_folds_that_it_began(root):
    sweep, data = root / "stored/sweep", root / "data/rows.csv"
    lost = sweep / "runs/seed=0,fold=1"
    split = (lost / "split.csv").read_text()
    shutil.rmtree(lost)
    (sweep / "sweep.json").write_text(json.dumps({"format": 1}))
    settings = {"data": data, "epochs": 4, "folds": 2, "target_recall": 0.9, "report": False}
    for _ in range(2):
        engine.sweep("table", {"seed": [0]}, workdir=sweep, **settings)
    assert (lost / "split.csv").read_text() == split
    expected = storage.read_csv(root / "expected/sweep.csv")["p_1"]
    np.testing.assert_allclose(engine.load(sweep).predict(data)["p_1"], expected, atol=1e-4)


def test_stored_shards_hold_their_images_and_labels(root):
    model, shards = engine.load(root / "stored/pictures"), root / "stored/shards"
    assert_as_released(model.predict(shards).sort_values("id", ignore_index=True), root, "pictures")
    scores = engine.evaluate(model.runs[0].path, data=shards, report=False)
    assert (scores["per_class"]["nevus"]["examples"], scores["trained_on"]) == (20, 32)


def test_zeroed_weights_without_a_checksum_are_refused(root):
    path = root / "stored/pictures/weights.safetensors"
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    with pytest.raises(UserError, match="is damaged"):
        engine.load(path.parent)


def test_a_stored_run_gets_a_threshold_company_and_more_epochs(root):
    run, data = root / "stored/pictures", root / "data/pictures"
    assert_as_released(engine.load([run, run]).predict(data), root, "pictures")
    scores = engine.evaluate(run, target_recall=1, output=root / "out", report=False)
    assert (scores["sensitivity"], scores["calibration"]) == (1, None)
    child = engine.train(engine.continued(run, workdir=root / "new", epochs=1, report=False))
    assert child.predictions()["id"].equals(storage.read_csv(run / "predictions.csv")["id"])
    assert child.metrics["trained_on"] == 0
