"""Images that lie far from the training data are marked, and others seldom are."""

import shutil

import numpy as np
import pandas as pd
import pytest
from samples import SIDE, class_folders, picture, save, tiny
from scipy.spatial import distance

import engine
from engine import UserError, storage
from engine.evaluation import familiarity


def marked(points, centre, matrix):
    return np.linalg.norm((points - centre) @ matrix, axis=1) > 1


@pytest.fixture
def moved(tmp_path):
    """Twenty images like the training data's, and six smooth grey ones."""
    root = class_folders(tmp_path / "moved", {"normal": 10, "tumour": 10}, seed=5)
    for n in range(6):
        ramp = np.linspace(20 * n, 250, SIDE * SIDE).reshape(SIDE, SIDE)
        save(root / "tumour" / f"grey{n}.png", ramp.astype(np.uint8))
    return root


def test_the_distance_is_that_of_mahalanobis():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(2000, 3)) @ [[1, 1, 0], [0, 2, 1], [0, 0, 5]] + 7
    centre, matrix = familiarity.ellipsoid(points[:1000], points[1000:], 0.01)
    inverse = np.linalg.inv(np.cov(points[:1000].T))
    expected = distance.cdist(points, [points[:1000].mean(0)], "mahalanobis", VI=inverse)[:, 0]
    ratios = np.linalg.norm((points - centre) @ matrix, axis=1) / expected
    assert ratios.std() < 0.01 * ratios.mean()
    assert 0.002 < marked(points[1000:], centre, matrix).mean() <= 0.01


def test_fewer_examples_than_features_do_not_make_all_new_ones_unfamiliar():
    points = np.random.default_rng(0).normal(size=(1060, 300))
    fitted = familiarity.ellipsoid(points[:60], points[:1], 0.01)  # validation is of no help here
    assert marked(points[60:], *fitted).mean() < 0.05
    assert marked(points[60:] + 1, *fitted).all()


def test_either_space_marks_a_picture():
    rng = np.random.default_rng(0)
    pixels, features = np.stack([picture(rng, 0) for _ in range(200)]), rng.normal(size=(200, 4))
    spaces = (familiarity.ellipsoid(x, x, 0.01) for x in (familiarity.looks(pixels), features))
    distances = familiarity.Familiar(*next(spaces), *next(spaces)).distances
    assert np.median(distances(pixels, features)) < 1
    assert distances(pixels, features + 9).min() > 1
    assert distances(pixels[:, ::2].repeat(2, 1), features).min() > 1  # half the resolution


def test_predict_marks_rows_each_on_its_own_and_says_so(run, moved, cli, tmp_path):
    flags = f"--workdir={run.path}", f"--data={moved}", f"--output={tmp_path}/a.csv"
    for _ in range(2):  # it may replace its own file
        said = cli("predict", *flags).err
    table = storage.read_csv(tmp_path / "a.csv")
    grey = table["id"].str.contains("grey")
    assert table["unfamiliar"][grey].all() and table["unfamiliar"][~grey].sum() <= 2
    assert f"{table['unfamiliar'].sum()} of 26 images lie far" in said
    alone = engine.load(run.path).predict([moved / name for name in table["id"][grey]])
    assert alone["unfamiliar"].all()
    assert cli("predict", *flags[:2], "--format=kaggle").out.startswith("id,label\n")
    both = engine.load([run.path, run.path]).predict(moved)
    assert both["unfamiliar"].equals(table["unfamiliar"])


def test_evaluate_counts_them_and_is_silent_on_the_validation_split(run, moved, tmp_path):
    said = []
    own = engine.evaluate(run.path, output=tmp_path / "own", progress=said.append, report=False)
    assert own["unfamiliar"] == 0 and "lie far" not in str(said)
    new = engine.evaluate(run.path, data=moved, output=tmp_path, progress=said.append, report=False)
    marks = pd.read_csv(tmp_path / "predictions.csv").set_index("id")["unfamiliar"]
    assert marks.filter(like="grey").all() and marks.sum() == new["unfamiliar"]
    assert f"{marks.sum()} of 26 images lie far" in str(said)


def test_a_run_without_the_file_has_no_column_and_a_damaged_one_is_named(images, moved, tmp_path):
    run = engine.train(tiny(images, tmp_path / "run", epochs=1)).path
    with np.load(run / "familiar.npz") as stored:
        assert stored["features_matrix"].shape == (128, 128)  # the last hidden layer
    shutil.copy(run / "split.csv", run / "familiar.npz")
    with pytest.raises(UserError, match=r"familiar\.npz is damaged"):
        engine.load(run)
    (run / "familiar.npz").unlink()
    assert "unfamiliar" not in engine.load(run).predict(moved)
    assert "unfamiliar" not in engine.evaluate(run, report=False)
