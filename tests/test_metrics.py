import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import softmax
from sklearn import calibration
from sklearn import metrics as reference

from engine.evaluation import curves, metrics, thresholds
from engine.evaluation.predictions import Decision


def scored(classes, count=400, positive="", skill=1.5, seed=0):
    rng, decision = np.random.default_rng(seed), Decision(classes, positive)
    labels = np.random.default_rng(0).integers(len(classes), size=count)
    logits = rng.normal(size=(count, len(classes))) + skill * np.eye(len(classes))[labels]
    examples = pd.DataFrame({"id": range(count), "label": np.array(classes)[labels], "group": ""})
    return decision.table(examples, softmax(logits.round(), axis=1)), decision  # with many ties


def calibration_error(truth, scores):
    observed, predicted = calibration.calibration_curve(truth, scores, n_bins=10)
    counts = pd.cut(scores, np.linspace(0, 1, 11), include_lowest=True).value_counts(sort=False)
    return np.average(abs(observed - predicted), weights=counts[counts > 0])


def test_binary_scores_equal_scikit_learns():
    table, decision = scored(("ill", "well"), positive="ill")
    truth, called = table["label"] == "ill", table["prediction"] == "ill"
    wanted = {
        "accuracy": reference.accuracy_score(truth, called),
        "auc": reference.roc_auc_score(truth, table["p_ill"]),
        "sensitivity": reference.recall_score(truth, called),
        "specificity": reference.recall_score(~truth, ~called),
        "precision": reference.precision_score(truth, called),
        "f1": reference.f1_score(truth, called),
        "npv": reference.precision_score(~truth, ~called),
        "average_precision": reference.average_precision_score(truth, table["p_ill"]),
        "brier": reference.brier_score_loss(truth, table["p_ill"]),
        "ece": calibration_error(truth, table["p_ill"]),
        "loss": reference.log_loss(truth, table["p_ill"]),
    }
    got = metrics.score(table, decision)
    assert {name: got[name] for name in wanted} == pytest.approx(wanted)


def test_multi_class_scores_equal_scikit_learns():
    table, decision = scored(("a", "b", "c", "d"))
    truth, called, got = table["label"], table["prediction"], metrics.score(table, decision)
    wanted = reference.precision_recall_fscore_support(truth, called, average="macro")[:3]
    assert [got["precision"], got["sensitivity"], got["f1"]] == pytest.approx(wanted)
    auc = reference.roc_auc_score(truth, table[decision.columns], multi_class="ovr")
    assert got["auc"] == pytest.approx(auc)
    given, hot = table[decision.columns], pd.get_dummies(truth)
    assert got["average_precision"] == pytest.approx(reference.average_precision_score(hot, given))
    assert got["npv"] == pytest.approx(
        reference.precision_score(~hot, ~pd.get_dummies(called), average="macro")
    )
    assert got["brier"] == pytest.approx(reference.brier_score_loss(truth, given))
    assert got["intervals"]["brier"][0] < got["brier"] < got["intervals"]["brier"][1]
    assert got["ece"] == pytest.approx(calibration_error(truth == called, given.max(axis=1)))
    assert got["confusion"] == reference.confusion_matrix(truth, called).tolist()


def test_curves_equal_scikit_learns():
    table, _ = scored(("a", "b"))
    truth, scores = (table["label"] == "b").to_numpy(), table["p_b"].to_numpy() * 0.999
    roc = reference.roc_curve(truth, scores, drop_intermediate=False)[:2]
    np.testing.assert_allclose(curves.roc(truth, scores), roc)
    precision, recall, _ = reference.precision_recall_curve(truth, scores)
    np.testing.assert_allclose(
        curves.precision_recall(truth, scores), (recall[-2::-1], precision[-2::-1])
    )
    wanted = calibration.calibration_curve(truth, scores, n_bins=10)[::-1]
    np.testing.assert_allclose(curves.reliability(truth, scores)[:2], wanted)


@pytest.mark.parametrize(
    ("name", "measure"),
    [
        ("auc", reference.roc_auc_score),
        ("average_precision", reference.average_precision_score),
        ("brier", reference.brier_score_loss),
    ],
)
def test_an_interval_agrees_with_a_plain_bootstrap(name, measure):
    table, decision = scored(("a", "b"), positive="b")
    truth, scores = (table["label"] == "b").to_numpy(), table["p_b"].to_numpy()
    draws = np.random.default_rng(1).integers(len(table), size=(600, len(table)))
    values = [measure(truth[rows], scores[rows]) for rows in draws]
    got = metrics.score(table, decision)["intervals"][name]
    assert got == pytest.approx(np.percentile(values, [2.5, 97.5]), abs=0.008)


def test_copies_within_a_group_do_not_narrow_an_interval():
    table, decision = scored(("a", "b"), 300, "b", skill=0.7)
    copies = pd.concat([table.assign(group=table["id"].astype(str))] * 9, ignore_index=True)
    once, grouped, ungrouped = (
        np.ptp(metrics.score(t, decision)["intervals"]["auc"])
        for t in (table, copies, copies.assign(group=""))
    )
    assert grouped == pytest.approx(once, rel=0.15)
    assert ungrouped == pytest.approx(once / 3, rel=0.15)


def test_a_perfect_score_on_few_examples_is_not_certain():
    intervals = metrics.score(*scored(("a", "b"), 20, "b", skill=50))["intervals"]
    assert intervals["accuracy"] == pytest.approx([0.839, 1], abs=1e-3)  # Wilson's
    assert intervals["auc"][0] < 0.95
    assert intervals["f1"][0] < 0.95


def test_one_class_has_no_auc():
    table, decision = scored(("a", "b"), positive="b")
    assert metrics.score(table[table["label"] == "a"], decision)["auc"] is None


def test_a_comparison_tells_a_real_difference_from_none():
    (good, decision), (poor, _) = (scored(("a", "b"), 400, "b", s, s) for s in (3, 1))
    assert metrics.compare([good, poor], [decision] * 2)["auc"]["interval"][0] > 0
    assert metrics.compare([good, good], [decision] * 2)["auc"]["interval"] == [0, 0]


def test_the_p_value_of_an_auc_is_delongs():
    (good, decision), (poor, _) = (
        scored(("a", "b"), 2000, "b", s, int(10 * s)) for s in (1.6, 1.5)
    )
    truth, placed = (good["label"] == "b").to_numpy(), []
    for scores in (good["p_b"].to_numpy(), poor["p_b"].to_numpy()):
        placed.append((1 + np.sign(scores[truth, None] - scores[~truth])) / 2)
    gain = placed[0] - placed[1]
    error = np.hypot(*(stats.sem(gain.mean(axis)) for axis in (0, 1)))
    got = metrics.compare([good, poor], [decision] * 2)["auc"]["p_value"]
    assert stats.norm.isf(got / 2) == pytest.approx(abs(gain.mean()) / error, rel=0.02)


def test_the_p_value_counts_groups_and_not_their_examples():
    (good, decision), (poor, _) = (scored(("a", "b"), 400, "b", s, int(10 * s)) for s in (1.7, 1.4))
    paired = stats.ttest_rel(*(1.0 * (t["label"] == t["prediction"]) for t in (good, poor)))
    copies = [pd.concat([t.assign(group=t["id"].astype(str))] * 9) for t in (good, poor)]
    grouped, ungrouped = (
        metrics.compare(tables, [decision] * 2)["accuracy"]["p_value"]
        for tables in (copies, [table.assign(group="") for table in copies])
    )
    assert stats.t.isf(grouped / 2, 399) == pytest.approx(abs(paired.statistic), rel=0.05)
    assert ungrouped < grouped / 100
    assert metrics.compare([good, good], [decision] * 2)["auc"]["p_value"] == 1


@pytest.mark.parametrize(("recall", "threshold"), [(0.5, 0.5), (0.9, 0.1), (0.91, 0), (0.01, 0.9)])
def test_the_threshold_is_the_highest_that_reaches_the_recall(recall, threshold):
    assert thresholds.for_recall(np.arange(11) / 10, np.arange(11) < 10, recall) == threshold


def test_sure_answers_keep_their_order():
    rounded = softmax(np.float32([[0, 20], [0, 25]]), axis=1)
    first, second = Decision(("a", "b")).in_float64(rounded)[:, 1]
    assert first < second < rounded[0, 1] == rounded[1, 1]


def test_npv_is_undefined_where_nothing_is_called_negative():
    table, decision = scored(("ill", "well"), positive="ill")
    got = metrics.score(table.assign(prediction="ill"), decision)
    assert got["npv"] is got["intervals"]["npv"] is None
    assert "npv" in got["no_interval"]


def test_rounding_does_not_cost_the_recall_that_a_threshold_was_chosen_for():
    scores, actual = np.array([0.2, 0.4, 0.4001, 0.9]), np.array([False, False, True, True])
    limit = thresholds.for_recall(scores, actual, 1)
    assert (thresholds.reached(scores - 3e-7, limit) == actual).all()
