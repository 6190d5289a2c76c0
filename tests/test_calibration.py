import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.calibration import _sigmoid_calibration
from sklearn.metrics import brier_score_loss, roc_auc_score

import engine
from engine import UserError, storage
from engine.evaluation import calibration, metrics
from engine.evaluation.calibration import Calibration
from engine.evaluation.predictions import Decision

ROWS = {"epochs": 6, "drop_features": 26, "label_smoothing": 0.3, "report": False}


def both(logits):
    return np.stack([expit(-logits), expit(logits)], 1)


def test_two_classes_get_platts_fit():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=4000)
    labels = (rng.random(4000) < expit(2.5 * logits - 1)).astype(int)
    fit = calibration.fitted_to(labels, both(logits), True)
    slope, intercept = _sigmoid_calibration(logits, labels)
    assert (fit.slope, np.diff(fit.offsets)[0]) == pytest.approx((-slope, -intercept), abs=0.01)


def test_smoothing_and_weights_are_undone_and_no_decision_changes():
    rng, classes = np.random.default_rng(0), tuple("abcd")
    logits = 2 * rng.normal(size=(8000, 4))
    labels, raw = (
        (logits + rng.gumbel(size=(8000, 4))).argmax(1),
        softmax(logits / 2 + [1, 0, 0, -1], 1),
    )
    fit = calibration.fitted_to(labels[:4000], raw[:4000], True)
    assert abs(fit(raw) - softmax(logits, 1)).mean() < 0.01
    np.testing.assert_array_equal(
        Decision(classes, calibration=fit).choose(fit(raw)), raw.argmax(1)
    )
    examples = pd.DataFrame({"label": np.array(classes)[labels], "group": ""})[4000:]
    before, after = (
        metrics.score(Decision(classes).table(examples, given[4000:]), Decision(classes), False)
        for given in (raw, fit(raw))
    )
    assert after["ece"] < 0.025 < before["ece"]
    np.testing.assert_allclose(jax.jit(fit)(raw), fit(raw), atol=1e-5)


@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize(
    "logits", [[-3, 3], [-1e-9, 1e-9], [0, 0], [3, -3], [-200, 200], [-1] * 20 + [1] * 20]
)
def test_a_tiny_or_separated_split_makes_nothing_certain_and_turns_nothing_over(logits, offsets):
    labels = np.arange(len(logits)) * 2 // len(logits)
    fit = calibration.fitted_to(labels, both(np.float64(logits)), offsets)
    assert fit(both(np.float64(logits))).max() < 0.99
    assert (np.diff(fit(both(np.linspace(-30, 30, 200)))[:, 1]) > 0).all()


def test_a_steep_slope_ties_no_sure_answers():
    assert (np.diff(Calibration(20.0)(both(np.linspace(-34, 34, 500)))[:, 1]) > 0).all()


@pytest.mark.parametrize(
    "weights",
    [{}, {"miss_cost": 6}, {"balance_classes": True, "keep_balance": True}, {"target_recall": 0.9}],
)
def test_a_run_decides_and_ranks_as_without_calibration(tmp_path, weights):
    plain, fitted = (
        engine.train(
            engine.configure("wdbc", workdir=tmp_path / str(on), calibrate=on, **ROWS | weights)
        )
        for on in (False, True)
    )
    rows = np.random.default_rng(0).uniform(0, 0.4, (500, 30))
    before, after = (engine.load(run.path).predict(rows) for run in (plain, fitted))
    assert before["prediction"].nunique() == 2
    assert after["prediction"].equals(before["prediction"])
    assert after["p_M"].rank().equals(before["p_M"].rank())
    assert (after["p_M"] >= (fitted.metrics["threshold"] or 0.5)).equals(after["prediction"] == "M")
    assert bool(fitted.metrics["calibration"]["offsets"]) == ("miss_cost" in weights)
    assert fitted.metrics["brier"] < plain.metrics["brier"]
    assert "the calibration" in fitted.metrics["chosen_on_this_split"]
    assert "the calibration" not in plain.metrics["chosen_on_this_split"]
    again = engine.evaluate(fitted.path, report=False)
    assert again["brier"] == pytest.approx(fitted.metrics["brier"], abs=1e-6)
    if "target_recall" in weights:
        with pytest.raises(UserError, match="threshold is for calibrated"):
            engine.load(fitted.path, calibrate=False)
    else:
        pd.testing.assert_frame_equal(
            engine.load(fitted.path, calibrate=False).predict(rows), before
        )
        assert engine.load(fitted.path, positive_class="B").predict(rows).equals(after)


def test_a_sweep_has_one_calibration_for_the_mean_of_its_runs(tmp_path):
    engine.sweep("wdbc", {"split_seed": [0, 1]}, workdir=tmp_path, folds=2, **ROWS)
    tables, scores = [], []
    for on in (False, True):
        scores.append(
            engine.evaluate(tmp_path, calibrate=on, output=tmp_path / "out", report=False)
        )
        tables.append(storage.read_csv(tmp_path / "out/predictions.csv"))
    truth = tables[0]["label"] == "M"
    assert tables[0]["prediction"].equals(tables[1]["prediction"])
    assert scores[1]["auc"] == pytest.approx(roc_auc_score(truth, tables[0]["p_M"]))
    assert scores[1]["brier"] < brier_score_loss(truth, tables[0]["p_M"])
    stored = pd.read_json(tmp_path / "metrics.json", typ="series")
    assert scores[1]["brier"] == pytest.approx(stored["brier"], abs=1e-6)
    assert [own["chosen_on_this_split"] for own in scores] == [[], ["the calibration"]]
