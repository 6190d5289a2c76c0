import numpy as np
import pandas as pd
import pytest
from samples import TINY, contents, weights

import engine
from engine import UserError, recipes, storage
from engine.data.sources import tabular

SHORT = {"epochs": 4, "report": False}


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    vary = {"drop_features": [29, 0]}
    return folder, engine.sweep("wdbc", vary, workdir=folder, folds=3, **SHORT)


@pytest.fixture(scope="module")
def rows():
    index = recipes.find(engine.configure("wdbc"))
    names = tabular.features_of(index)
    return pd.DataFrame(tabular.values(index, names), columns=names)


def test_settings_are_ranked_with_their_spread_and_out_of_fold_predictions(folds):
    folder, table = folds
    assert table["drop_features"].tolist() == [0, 29]
    assert table["accuracy"][0] > 0.93 > 0.75 > table["accuracy"][1]
    assert table["majority_accuracy"][0] == pytest.approx(357 / 569, abs=1e-3)
    runs = storage.read_csv(folder / "runs.csv").query("drop_features == 0")
    assert table["auc_sd"][0] == pytest.approx(runs["auc"].std())
    held_out = storage.read_csv(folder / "predictions.csv")
    assert held_out.groupby("drop_features")["id"].agg(["size", "nunique"]).eq(569).all(axis=None)


def test_side_by_side_gives_the_model_of_a_lone_run(folds, tmp_path):
    engine.train(engine.configure("wdbc", workdir=tmp_path, folds=3, fold=1, **SHORT))
    together = weights(folds[0] / "runs/drop_features=0,fold=1")
    np.testing.assert_allclose(weights(tmp_path), together, atol=1e-4)


def test_a_sweep_predicts_as_the_ensemble_of_its_best_setting(folds, rows):
    *members, whole = (
        engine.load(path, calibrate=False).predict(rows)["p_M"]
        for path in (*folds[0].glob("runs/*s=0,*"), folds[0])
    )
    np.testing.assert_allclose(whole, sum(members) / 3, 1e-5)


def test_evaluating_folds_uses_only_models_that_held_the_example_out(folds):
    scores = engine.evaluate(folds[0], report=False)
    assert scores["examples"] == 569
    assert scores["accuracy"] == pytest.approx(folds[1]["accuracy"][0], abs=1e-3)


def test_features_are_matched_by_name(folds, rows):
    model = engine.load(folds[0])
    shuffled = rows[rows.columns[::-1]].rename(columns=str.upper).assign(note="x")
    pd.testing.assert_frame_equal(model.predict(shuffled), model.predict(rows))
    assert model.predict(rows.iloc[0])["prediction"].tolist() == ["M"]
    with pytest.raises(UserError, match="lacks the feature area_se"):
        model.predict(rows.drop(columns="area_se"))


def test_scaling_is_fitted_on_training_rows_alone(folds, rows):
    model = engine.load(folds[0] / "runs/drop_features=0,fold=0")
    training = rows[model.runs[0].examples()["split"] == "train"]
    np.testing.assert_allclose(
        model.scorer.members[0]["fitted"]["scaling"]["mean"], training.mean(), 1e-5
    )


def test_a_sweep_over_images_resumes_and_grows(images, tmp_path):
    settings = TINY | {"data": images, "workdir": tmp_path}
    engine.sweep("images", {"seed": [0]}, **settings)
    before = contents(tmp_path / "runs/seed=0")
    assert engine.sweep("images", {"seed": [0, 1]}, **settings)["runs"].tolist() == [2]
    assert contents(tmp_path / "runs/seed=0") == before
    assert (weights(tmp_path / "runs/seed=0") != weights(tmp_path / "runs/seed=1")).any()
