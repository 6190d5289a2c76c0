import numpy as np
import pytest
from samples import save
from skimage import feature
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import engine
from engine import storage
from engine.classical import features
from engine.commands.baseline import CLASSIFIERS, REDUCTIONS
from engine.workflows.baseline import baseline


def configured(data, workdir, **settings):
    return engine.configure("images", data=data, workdir=workdir, image_size=16, **settings)


def test_every_reduction_and_classifier_learns_on_the_networks_split(run, images, tmp_path):
    config = configured(images, tmp_path, report=False)
    table = baseline(config, features=["histogram"], reductions=REDUCTIONS, classifiers=CLASSIFIERS)
    assert len(table) == 56
    assert table["auc"].min() > 0.8
    held_out = storage.read_csv(tmp_path / "predictions.csv")["id"]
    assert set(held_out) == set(run.predictions()["id"])


def test_families_are_added_one_at_a_time(images, tmp_path):
    names = list(features.FAMILIES)[::-1]
    config = configured(images, tmp_path, folds=2, normalise_stain=True, report=False)
    table = baseline(config, features=names, cumulative=True)
    assert table["features"].tolist() == ["+".join(names[: n + 1]) for n in range(len(names))]


def test_a_fold_equals_scikit_learn_fitted_on_its_training_rows(tmp_path):
    baseline(engine.configure("wdbc", workdir=tmp_path, report=False), classifiers=["logistic"])
    held_out = storage.read_csv(tmp_path / "predictions.csv")
    rows, (x, benign) = held_out["id"].astype(int), load_breast_cancer(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(C=0.1))
    pipeline.fit(np.delete(x, rows, 0), np.delete(benign, rows))
    np.testing.assert_allclose(held_out["p_M"], pipeline.predict_proba(x[rows])[:, 0], atol=2e-3)


def test_haralick_contrast_equals_scikit_images():
    grey = np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)
    counts = feature.graycomatrix(grey // 16, [1], np.arange(4) * np.pi / 4, 16, symmetric=True)
    wanted = feature.graycoprops(counts, "contrast").mean()
    assert features.haralick(grey[..., None])[0] == pytest.approx(wanted, rel=1e-3)


def test_colour_features_on_grey_images_are_refused(tmp_path):
    for number, image in enumerate(np.random.default_rng(0).integers(256, size=(10, 16, 16))):
        save(tmp_path / "data" / "ab"[number % 2] / f"{number}.png", image.astype(np.uint8))
    with pytest.raises(engine.UserError, match="blue_shift needs colour"):
        baseline(configured(tmp_path / "data", tmp_path / "out"), features=["blue_shift"])
