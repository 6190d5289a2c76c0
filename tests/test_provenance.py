"""A score is of the data and labels that were asked for, and says what the model has seen."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from samples import SIDE, class_folders, picture, save, tiny, tiny_flags
from sklearn.metrics import recall_score

import engine
from engine import UserError, assembly, recipes, storage


def site(root, seed, labels):
    """The same file names at every site. The first colour is bright in class 0."""
    rng = np.random.default_rng(seed)
    for number, label in enumerate(labels):
        save(root / f"{number}.png", picture(rng, label))
    ids = [f"{number}.png" for number in range(len(labels))]
    split = np.where(np.arange(len(labels)) % 10 < 3, ["valid", "test"][seed], "train")
    pd.DataFrame({"id": ids, "label": labels, "split": split}).to_csv(root / "labels.csv")
    return root


def test_other_data_with_the_same_names_has_its_own_labels_and_splits(tmp_path):
    labels = np.arange(60) % 2
    run = engine.train(tiny(site(tmp_path / "a", 0, labels), tmp_path / "run"))
    other = site(tmp_path / "b", 1, np.random.default_rng(0).permutation(labels))
    scores = engine.evaluate(run.path, data=other, report=False)
    assert (scores["split"], scores["auc"], scores["trained_on"]) == ("test", 1, 0)
    assert "label" in scores["labels_from"]


def test_corrected_labels_count(tmp_path):
    data = site(tmp_path / "a", 0, np.arange(60) % 2)
    run = engine.train(tiny(data, tmp_path / "run"))
    table = pd.read_csv(data / "labels.csv", index_col=0)
    table.assign(label=1 - table["label"]).to_csv(data / "labels.csv")
    assert engine.evaluate(run.path, report=False)["auc"] == 1 - run.metrics["auc"] == 0


def test_a_table_without_ids_may_be_reordered(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "rows.csv"
    rows = pd.DataFrame({"label": np.arange(80) % 2, "noise": rng.normal(size=80)})
    rows.assign(area=rng.normal(rows["label"] * 2)).to_csv(path, index=False)
    run = engine.train(engine.configure("table", data=path, workdir=tmp_path / "run", report=False))
    pd.read_csv(path, dtype=str).sample(frac=1, random_state=0).to_csv(path, index=False)
    for given in ({}, {"data": path, "split": "valid"}):
        scores = engine.evaluate(run.path, report=False, **given)
        assert (scores["loss"], scores["trained_on"]) == (pytest.approx(run.metrics["loss"]), 0)


def test_every_ancestor_counts_even_when_it_is_gone(run, images, tmp_path):
    parent = shutil.copytree(run.path, tmp_path / "0")
    for seed in (1, 2):
        data = class_folders(tmp_path / f"data{seed}", {"normal": 20, "tumour": 20}, seed=seed)
        child = engine.train(tiny(data, tmp_path / str(seed), pretrained=str(parent), epochs=1))
        shutil.rmtree(parent)
        parent = child.path
    assert child.ancestors == [str(tmp_path / "1"), str(tmp_path / "0")]
    for path in images.rglob("*.png"):  # flipped, too
        save(tmp_path / "flipped" / path.relative_to(images), read(path)[:, ::-1])
    scores = engine.evaluate(child.path, data=tmp_path / "flipped", report=False)
    assert scores["trained_on"] == (run.examples()["split"] == "train").sum()


def read(path):
    from PIL import Image

    return np.asarray(Image.open(path))


def test_a_childs_validation_tells_what_its_parent_trained_on(run, images, tmp_path, cli):
    flags = tiny_flags(images, tmp_path, pretrained=run.path, split_seed=1, epochs=1)
    assert "were trained on" in cli(*flags).out
    held_out = storage.read_csv(tmp_path / "predictions.csv")["id"]
    seen = run.examples().query("split == 'train'")["id"]
    stored = json.loads((tmp_path / "metrics.json").read_text())
    assert stored["trained_on"] == held_out.isin(seen).sum() > 0


def test_test_and_compared_scores_tell_overlap_and_choices(run, images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data/train").parent
    class_folders(data / "test", {"normal": 5, "tumour": 5}, seed=4)
    chooser = engine.train(tiny(data, tmp_path / "run", patience=1))
    ids = chooser.examples().query("label == 'normal'").groupby("split")["id"].first()
    for name in ("train", "valid"):
        shutil.copy(data / ids[name], data / f"test/normal/from_{name}.png")
    scores = engine.evaluate(run.path, data=data / "test", compare=chooser.path, report=False)
    assert (scores["chosen_on_this_split"], scores["trained_on"]) == (["the calibration"], 1)
    theirs = scores["compared"]
    assert (theirs["chosen_on_this_split"], theirs["trained_on"]) == (
        ["the epoch", "the calibration"],
        1,
    )


def test_a_sweeps_one_threshold_meets_the_recall_and_its_choices_are_told(tmp_path):
    settings = {"folds": 5, "epochs": 2, "target_recall": 0.97, "report": False}
    engine.sweep("wdbc", {"drop_features": [20, 25]}, workdir=tmp_path, **settings)
    scores = engine.evaluate(tmp_path, output=tmp_path / "out", report=False)
    table = storage.read_csv(tmp_path / "out/predictions.csv")
    recall = recall_score(table["label"] == "M", table["p_M"] >= scores["threshold"] - 1e-6)
    assert 0.97 <= recall < 0.975
    assert scores["sensitivity"] == recall
    assert set(scores["chosen_on_this_split"]) == {
        "the setting",
        "the threshold",
        "the calibration",
    }
    assert (scores["examples"], scores["trained_on"]) == (569, 0)
    assert engine.evaluate(tmp_path, split="all", report=False)["trained_on"] == 569


def test_folds_of_any_size_train_one_network(tmp_path):
    data = class_folders(tmp_path, {"normal": 30, "tumour": 30})
    names = [f"{path.parent.name}/{path.name}" for path in sorted(data.rglob("*.png"))]
    patients = np.tile(np.repeat(list("abc"), [20, 6, 4]), 2)
    pd.DataFrame({"file": names, "patient": patients}).to_csv(data / "patients.csv", index=False)
    config = tiny(data, "", folds=3)
    loaded = assembly.load(config, recipes.find(config), False, lambda _: None)[0]
    folds = [assembly.holdout(config.replace(fold=fold), loaded) for fold in range(3)]
    assert sorted(len(fold.train.rows) for fold in folds) == [20, 48, 52]
    assert [fold.nominal_inputs for fold in folds] == [40, 40, 40]


@pytest.mark.parametrize("named", [{"model": "jet"}, {"optimizer": "muon"}, {"image_size": 96}])
def test_naming_a_default_changes_nothing(named):
    assert engine.configure("pcam:quick", **named) == engine.configure("pcam:quick")


def test_a_flag_with_two_values_is_refused(cli):
    assert "already" in cli("--config=demo", "--epochs=1", "--epochs=2", status=2).err
    assert "Did you" in cli("--config=dem", "--epochs=1", "--epochs=1", status=2).err


def test_a_dropped_flag_is_another_run(run, images):
    with pytest.raises(UserError, match=r"--contrast was 0\.1 and is now 0\.2"):
        engine.train(tiny(images, run.path, contrast=0.2))


def test_float32_is_kept_when_a_run_is_loaded(images, tmp_path):
    engine.train(tiny(images, tmp_path, precision="float32"))
    assert engine.load(tmp_path).config.precision == "float32"


def test_names_that_do_not_say_which_is_the_disease(tmp_path, cli):
    data = class_folders(tmp_path / "data", {"apple": 30, "pear": 20})
    flags = tiny_flags(data, tmp_path / "run")
    assert "--positive_class" in cli(*flags, "--target_recall=0.9", status=2).err
    log = cli(*flags).err
    assert "2 classes, scored alike" in log
    assert [line.split() for line in log.splitlines() if "pear" in line] == [["pear", "16", "4"]]
    flags = ("predict", f"--workdir={tmp_path}/run", f"--data={data}", "--format=kaggle")
    assert "--positive_class" in cli(*flags, status=2).err
    assert float(cli(*flags, "--positive_class=apple").out.split()[1].split(",")[1]) > 0.5


def test_one_scale_keeps_brightness_and_a_hot_pixel_changes_nothing(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(60):  # four times brighter is the same picture, if each is scaled alone
        image = rng.uniform(0.3, 1, (SIDE, SIDE)) * (1000, 4000)[number % 2]
        save(tmp_path / f"data/{number % 2}/{number}.png", image.astype(np.uint16))
    run = engine.train(tiny(tmp_path / "data", tmp_path / "run", contrast=0))
    assert (run.config.bit_depth, run.metrics["auc"]) == (12, 1)
    hot = image.astype(np.uint16)
    hot[3, 3] = 65535
    scores = engine.load(run.path).predict([image.astype(np.uint16), hot])["p_1"]
    assert scores[1] == pytest.approx(scores[0], abs=0.02)
