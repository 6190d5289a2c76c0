import json
import re
import shutil
import subprocess
import sys

import h5py
import jax
import numpy as np
import orbax.checkpoint
import pandas as pd
import pytest
from models import SHAPES, shape_folders
from samples import ROOT, SIDE, class_folders, contents, picture, tiny, tiny_flags, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import engine
from engine import assembly, storage
from engine.data.feeds.lanes import Seating
from engine.errors import UserError
from engine.progress import Advance, EpochEnded, quiet
from engine.reports import pages
from engine.training import sizes
from engine.workflows.train import PlannedRun, load_data


def test_the_run_folder_is_as_documented(run):
    names = {"config.json", "split.csv", "history.csv", "predictions.csv", "metrics.json"}
    assert {p.name for p in run.path.iterdir()} >= names | {"report.html", "checkpoints"}
    split, history = run.examples(), storage.read_csv(run.path / "history.csv")
    assert len(split) == 103
    assert sorted(run.predictions()["id"]) == sorted(split["id"][split["split"] == "valid"])
    assert history["epoch"].tolist() == [1, 2, 3]
    assert run.metrics["auc"] == history["valid_auc"].iloc[-1] > 0.95
    assert run.metrics["positive_class"] == "tumour"


def test_tensorboard_reads_the_history(run):
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    wanted = storage.read_csv(run.path / "history.csv")["loss"]
    np.testing.assert_allclose([event.value for event in events], wanted, rtol=1e-6)


def test_the_pcam_recipe_learns_classes_that_differ_only_in_shape(tmp_path):
    data = shape_folders(tmp_path / "data", SHAPES, 100)
    small = {"image_size": SIDE, "width": 8, "stages": 2, "batch_size": 22, "epochs": 12}
    config = engine.configure("pcam", data=data, workdir=tmp_path / "run", report=False, **small)
    run = engine.train(config.replace(learning_rate=0.02, profile=True))
    table = run.predictions()
    assert (table["prediction"] == table["label"]).mean() == run.metrics["accuracy"] > 0.9
    assert list(table)[-3:] == ["p_bars", "p_blocks", "p_rings"]
    (trace,) = (run.path / "tensorboard").rglob("*.xplane.pb")
    assert b"PjitFunction" in trace.read_bytes()


@pytest.mark.parametrize("patience", [0, 9])
def test_stored_predictions_are_of_the_kept_weights_and_all_views(images, tmp_path, patience):
    run = engine.train(tiny(images, tmp_path, model="dense1", views=2, patience=patience))
    stored = run.predictions()
    again = engine.load(tmp_path).predict([images / name for name in stored["id"]])
    np.testing.assert_allclose(stored["p_tumour"], again["p_tumour"], atol=1e-6)


def test_the_second_epoch_compiles_nothing(images, tmp_path):
    traces, by_epoch = [], []

    def note(event, *_, **__):
        traces.extend([event] * ("compile" in event))

    def watch(event):
        by_epoch.extend([len(traces)] * isinstance(event, EpochEnded))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        engine.train(tiny(images, tmp_path, model="dense1", batch_size=6), watch)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert 0 < by_epoch[0] == by_epoch[2]


def test_a_cpu_is_never_queued_enough_steps_to_deadlock(tmp_path):
    data, events = class_folders(tmp_path / "data", {"a": 150, "b": 150}), []
    engine.train(tiny(data, tmp_path / "run", model="dense1", batch_size=2), events.append)
    seen = [e.done for e in events if isinstance(e, Advance) and e.stage == "epoch 3/3"]
    assert 0 < np.diff(seen).max() <= 2 * 8


def test_a_large_batch_has_groups_and_a_higher_rate_unless_it_is_a_references(images, tmp_path):
    def planned(config, **changes):
        given = engine.configure(config, data=images, workdir=tmp_path, **small | changes)
        plan = PlannedRun(*load_data(given, quiet, None), given, None, None)
        shapes = plan.step.model.shapes()
        state = plan.step.first_state(jax.tree.map(lambda x: np.zeros(x.shape), shapes), 0, 0, 1)
        return plan.trainee(state).training.lanes.groups, plan.config.learning_rate

    small = {"image_size": SIDE, "batch_size": 64, "stages": 1}
    assert planned("pcam", batch_size=16) == (1, 0.005)
    assert planned("pcam") == (2, 0.01)
    assert planned("pcam", learning_rate=0.1, model="dense1") == (1, 0.1)
    assert planned("pcam:reference") == (1, 0.001)


@pytest.mark.parametrize(
    ("batch", "gpus", "advised"), [(512, 1, 0), (512, 2, 0), (512, 6, 1536), (3200, 12, 0)]
)
def test_idle_gpus_are_told_the_batch_that_would_feed_them(batch, gpus, advised):
    def advice(batch):
        return sizes.to_feed(Seating(batch, batch // 32, gpus), 32, (96, 96, 3), 176_000)

    assert re.findall(r"--batch_size=(\d+)", advice(batch)) == [str(advised)] * bool(advised)
    assert not advice(advised or batch)


def test_early_stopping_keeps_the_best_epoch(images, tmp_path):
    data = tmp_path / "data"
    shutil.copytree(images, data / "train")
    class_folders(data / "valid", {"tumour": 9, "normal": 9}, seed=1)  # learning hurts here
    run = engine.train(tiny(data, tmp_path / "run", epochs=30, patience=2))
    losses = storage.read_csv(run.path / "history.csv")["valid_loss"]
    assert len(losses) == losses.argmin() + 3 < 30
    scores = engine.evaluate(run.path, calibrate=False, report=False)
    assert scores["loss"] == pytest.approx(losses.min(), rel=1e-4)
    assert run.metrics["chosen_on_this_split"] == ["the epoch", "the calibration"]


def test_a_non_finite_loss_stops_the_run_and_keeps_a_good_checkpoint(images, tmp_path):
    settings = {"model": "dense3", "optimizer": "adamw", "learning_rate": 1, "weight_decay": 30}
    with pytest.raises(engine.PatchjetError, match="no longer finite"):
        engine.train(tiny(images, tmp_path, checkpoint_seconds=0, **settings))
    assert np.isfinite(weights(tmp_path)).all()
    assert not (tmp_path / "metrics.json").exists()


def test_unreadable_files_are_left_out_listed_and_counted(images, tmp_path, cli):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "normal/empty.png").touch()
    assert "Files left out: 1;" in cli(*tiny_flags(data, tmp_path / "run")).out
    assert storage.read_csv(tmp_path / "run/skipped.csv")["id"].tolist() == ["normal/empty.png"]


def test_class_weights_and_the_cost_of_a_miss(images, tmp_path):
    config = tiny(images, tmp_path, balance_classes=True, miss_cost=3)
    planned = assembly.holdout(config, load_data(config, quiet, None)[0])
    _, labels, weight = planned.weighted(planned.train)
    assert weight[labels == 1].sum() == pytest.approx(3 * weight[labels == 0].sum())


def test_a_recipes_cost_of_a_miss_lapses_without_a_positive_class(images, tmp_path):
    def weights(data, **changes):
        config = engine.configure("pcam", data=data, image_size=SIDE, **changes)
        data, config = load_data(config, quiet, None)
        return assembly.holdout(config, data).class_weights().tolist()

    neutral = class_folders(tmp_path, {"left": 10, "right": 10})
    assert (weights(images), weights(neutral)) == ([1, 2], [1, 1])
    for typed in (2, 3):  # the first is the recipe's own
        with pytest.raises(UserError, match="--miss_cost needs --positive_class"):
            weights(neutral, miss_cost=typed)


def test_a_recipes_local_loss_lapses_in_a_network_without_spots(images, tmp_path):
    def weight(**changes):
        given = engine.configure("pcam", data=images, workdir=tmp_path, image_size=SIDE, **changes)
        return PlannedRun(*load_data(given, quiet, None), given, None, None).config.local_loss

    assert [weight(model=name) for name in ("jet", "resnet18", "cnn2_32")] == [4, 4, 0]
    with pytest.raises(UserError, match="--local_loss needs jet or a ResNet"):
        weight(model="cnn2_32", local_loss=4)


def test_a_large_image_weighs_as_much_as_a_small_one_and_can_be_capped(tmp_path):
    class_folders(tmp_path / "data", {"normal": 5}, side=32)
    class_folders(tmp_path / "data", {"tumour": 5}, side=64)
    config = tiny(tmp_path / "data", tmp_path / "run", tiles=True, resize="area", tiles_per_image=9)
    planned = assembly.holdout(config, load_data(config, quiet, None)[0])
    _, labels, weight = planned.weighted(planned.train)
    assert np.bincount(labels).tolist() == [4 * 4, 4 * 9]
    assert weight[labels == 1].sum() == pytest.approx(weight[labels == 0].sum())
    assert len(planned.valid.rows) == 4 + 16


def test_a_balanced_subset_trains_on_equal_classes_and_validates_on_all(images, tmp_path):
    config = tiny(images, tmp_path, balanced_subset=20)
    planned = assembly.holdout(config, load_data(config, quiet, None)[0])
    assert np.bincount(planned.train.labels).tolist() == [20, 20]
    assert np.bincount(planned.valid.labels).tolist() == [12, 8]


def test_a_threshold_is_chosen_on_validation_data_and_travels(images, tmp_path):
    run = engine.train(tiny(images, tmp_path, target_recall=0.5))
    assert run.metrics["sensitivity"] == 0.5
    table = engine.load(tmp_path).predict(images)
    called = table["p_tumour"] >= run.metrics["threshold"]
    assert (called == (table["prediction"] == "tumour")).all()
    assert engine.evaluate(tmp_path, report=False)["sensitivity"] == 0.5


def test_fine_tuning_on_new_classes_leaves_frozen_stages_alone(run, tmp_path):
    data = class_folders(tmp_path / "data", {"x": 20, "y": 20, "z": 20}, seed=3)
    tuned = engine.train(tiny(data, tmp_path / "run", pretrained=str(run.path), freeze=1))
    before, after = (
        engine.load(r.path).scorer.members[0]["params"]["network"] for r in (run, tuned)
    )
    assert (before["stage0_conv0"]["kernel"] == after["stage0_conv0"]["kernel"]).all()
    assert (before["stage1_conv2"]["kernel"] != after["stage1_conv2"]["kernel"]).any()
    assert after["output"]["bias"].shape == (3,)


def test_the_documented_config_file_with_its_own_model(tmp_path, cli):
    images = shape_folders(tmp_path / "data", ["blocks", "rings"], 100)
    (code,) = re.findall(
        r"```python\n(# mine.py.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S
    )
    (tmp_path / "mine.py").write_text(code)
    config, workdir = f"--config={tmp_path}/mine.py", f"--workdir={tmp_path}/run"
    cli(config, workdir, f"--data={images}", "--image_size=16", "--batch_size=22", "--epochs=15")
    assert "Name its file" in cli("evaluate", workdir, status=2).err
    assert json.loads(cli("evaluate", workdir, config, "--noreport").out)["auc"] > 0.9


def test_a_failure_while_drawing_costs_no_result(images, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "write", lambda *_, **__: 1 / 0)
    events = []
    assert engine.train(tiny(images, tmp_path, report=True), events.append).metrics["auc"] > 0.9
    assert "could not be drawn" in events[-1].text


def test_a_finished_run_is_left_as_it_is(run, images):
    before = contents(run.path)
    engine.train(tiny(images, run.path))
    assert contents(run.path) == before


def test_a_full_disk_keeps_the_last_checkpoint(images, tmp_path, monkeypatch):
    saves, save = [], orbax.checkpoint.Checkpointer.save

    def until_full(self, path, items):
        save(self, path, items)
        saves.append(np.concatenate([np.ravel(x) for x in jax.tree.leaves(items["latest"].item)]))
        if len(saves) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(orbax.checkpoint.Checkpointer, "save", until_full)
    with pytest.raises(engine.PatchjetError, match="the disk is full"):
        engine.train(tiny(images, tmp_path, checkpoint_seconds=0))
    np.testing.assert_array_equal(weights(tmp_path), saves[0])


def test_running_out_of_memory_suggests_a_smaller_batch(images, tmp_path):
    def exhaust(event):
        if isinstance(event, EpochEnded):
            jax.numpy.zeros(2**46).block_until_ready()

    with pytest.raises(engine.PatchjetError, match="--batch_size=4"):
        engine.train(tiny(images, tmp_path), exhaust)


def test_training_from_hdf5_imports_no_tensorflow_and_importing_changes_nothing(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(24) % 2
    for key, values in (("x", [picture(rng, label) for label in labels]), ("y", labels)):
        with h5py.File(tmp_path / f"a_{key}.h5", "w") as stored:
            stored[key] = values
    flags = tiny_flags(tmp_path / "a_x.h5", tmp_path / "run", model="dense1", report=True)
    program = (
        "import sys, jax; before = dict(jax.config.values)\n"
        "import engine; engine.train, engine.load\n"
        "assert before.items() <= jax.config.values.items()\n"
        "from engine.commands.main import run\n"
        "assert run(sys.argv[1:]) == 0 and 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, *flags], cwd=ROOT, check=True)
    assert len(pd.read_csv(tmp_path / "run/split.csv")) == 24
