"""No output replaces an input or a result, and damage ends in a message."""

import shutil

import pytest
from samples import contents

import engine
from engine import UserError, storage
from engine.workflows import baseline


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("results")
    engine.sweep("wdbc", folds=2, epochs=1, workdir=root / "sweep", report=False)
    baseline.baseline(engine.configure("wdbc", workdir=root / "baseline", report=False))
    (root / "mine").mkdir()
    (root / "mine/labels.csv").write_text("id,label\n0001,normal\n")
    (root / "mine/truth.csv").write_text("id,label\n0001,0.0\n1001,1.0\n")
    (root / "mine/predictions.csv").write_text("id,prediction,p_a,p_b,label\nx,a,1,0,b\n")
    return root


@pytest.mark.parametrize(
    "arguments",
    [
        "predict --output=mine/labels.csv",
        "predict --output=mine/labels.csv --format=kaggle_labels",
        "predict --output=mine/truth.csv --format=kaggle",
        "predict --output=mine/predictions.csv",
        "predict --output=sweep/results.csv",
        "predict --output=sweep/runs/fold=0/split.csv",
        "predict --output=baseline/predictions.csv",
        "evaluate --output=mine",
        "evaluate --output=sweep",
        "evaluate --output=baseline",
    ],
)
def test_inputs_and_results_are_not_replaced(run, images, results, monkeypatch, cli, arguments):
    monkeypatch.chdir(results)
    before = contents(results)
    flags = (*arguments.split(), f"--workdir={run.path}", f"--data={images}")
    assert "would replace" in cli(*flags, status=2).err
    assert contents(results) == before


@pytest.mark.parametrize("form", ["table", "kaggle", "kaggle_labels"])
def test_a_command_may_replace_its_own_output(run, images, tmp_path, cli, form):
    flags = (f"--workdir={run.path}", f"--output={tmp_path}/out.csv", f"--format={form}")
    cli("predict", *flags, f"--data={images}")
    cli("predict", *flags, f"--data={images if form == 'kaggle_labels' else images / 'tumour'}")
    assert len(storage.read_csv(tmp_path / "out.csv")) == (103 if form == "kaggle_labels" else 42)


def test_a_crashed_baseline_runs_again_and_a_finished_one_is_kept(tmp_path, monkeypatch):
    config = engine.configure("wdbc", workdir=tmp_path, report=False)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(baseline, "pooled", lambda *_: 1 / 0)
        baseline.baseline(config)
    assert baseline.baseline(config)["auc"][0] > 0.95
    with pytest.raises(UserError, match="already holds"):
        baseline.baseline(config)


def test_predict_fails_when_every_file_does(run, tmp_path, cli):
    (tmp_path / "a.png").write_text("not a picture")
    assert "1 of 1" in cli("predict", f"--workdir={run.path}", f"--data={tmp_path}", status=2).err


DAMAGE = {
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2 - 3],
    "zeroed": lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name",
    ["config.json", "metrics.json", "split.csv", "digests.npy", "weights.safetensors"],
)
def test_a_damaged_file_of_a_run_is_named(run, tmp_path, name, damage):
    copy = shutil.copytree(run.path, tmp_path / "run")
    (copy / name).write_bytes(DAMAGE[damage]((copy / name).read_bytes()))
    with pytest.raises(UserError, match=r"\.\w+ is damaged"):
        engine.evaluate(copy, report=False)
