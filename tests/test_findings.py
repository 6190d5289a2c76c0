import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn import metrics as reference

from engine.data.labels import findings
from engine.evaluation import metrics, subgroups
from engine.evaluation.calibration import Calibration
from engine.evaluation.findings import EachFinding
from engine.evaluation.predictions import blended

NAMES = ("Edema", "Pleural Effusion", "Mass")


def scored(count=300, shares=(0.4, 0.2, 0.1), skill=1.5, seed=0, noise=0):
    """A tenth of the last two findings' cells are unknown. Patients have three like images."""
    rng = np.random.default_rng(seed)
    cells = (rng.random((count // 3, 3)) < shares).repeat(3, 0).astype(np.int8)
    logits = skill * cells - 1 + rng.normal(size=(count // 3, 3)).repeat(3, 0) * 0.8
    cells[:, 1:][rng.random((count, 2)) < 0.1] = -1
    logits += np.random.default_rng([seed, noise + 1]).normal(size=(count, 3)) * 0.6
    examples = pd.DataFrame({"label": findings.texts(cells, NAMES), "id": range(count)})
    decision = EachFinding(NAMES, "", dict(zip(NAMES, (0.5, 0.4, 0.6), strict=True)))
    examples["group"] = (examples["id"] // 3).astype(str)
    return decision.table(examples, expit(logits)), decision, cells


def test_each_findings_scores_equal_scikit_learns_on_its_known_cells():
    table, decision, cells = scored()
    got, each = metrics.score(table, decision), []
    for name, own in zip(NAMES, cells.T, strict=True):
        truth, p = own[own >= 0], table[f"p_{name}"][own >= 0]
        called = p >= decision.threshold[name]
        assert (called == table["prediction"][own >= 0].str.contains(name)).all()
        wanted = {
            "auc": reference.roc_auc_score(truth, p),
            "accuracy": reference.accuracy_score(truth, called),
            "sensitivity": reference.recall_score(truth, called),
            "specificity": reference.recall_score(truth, called, pos_label=0),
            "precision": reference.precision_score(truth, called),
            "f1": reference.f1_score(truth, called),
            "npv": reference.precision_score(truth, called, pos_label=0),
            "average_precision": reference.average_precision_score(truth, p),
            "brier": reference.brier_score_loss(truth, p),
            "loss": reference.log_loss(truth, p),
        }
        ours = got["per_class"][name]
        assert {key: ours[key] for key in wanted} == pytest.approx(wanted)
        assert ours["confusion"] == reference.confusion_matrix(truth, called).tolist()
        assert (ours["examples"], ours["unknown"]) == (truth.sum(), (own < 0).sum())
        assert ours["intervals"]["auc"][0] < ours["auc"] < ours["intervals"]["auc"][1]
        each.append(wanted)
    assert {key: got[key] for key in wanted} == pytest.approx(dict(pd.DataFrame(each).mean()))


def test_a_finding_without_a_case_is_undefined_and_in_no_mean():
    table, decision, _ = scored(shares=(0.4, 0.2, 0))
    got = metrics.score(table, decision)
    without = metrics.score(table, EachFinding(NAMES[:2], "", decision.threshold))
    assert got["undefined"] == ["Mass"] and got["per_class"]["Mass"]["auc"] is None
    for key in ("auc", "specificity", "accuracy", "intervals"):
        assert got[key] == without[key]
    nothing = metrics.score(table.assign(label="?Edema"), decision)
    assert nothing["auc"] is None and nothing["undefined"] == list(NAMES) and nothing["no_interval"]


def test_the_interval_of_the_mean_covers_the_true_auc():
    from scipy.stats import norm

    bounds = [metrics.score(*scored(seed=n)[:2])["intervals"]["auc"] for n in range(40)]
    low, high = np.transpose(bounds)
    true = norm.cdf(1.5 / 2**0.5)
    assert ((low < true) & (true < high)).mean() >= 0.9 and np.mean(high - low) < 0.2


def test_two_models_of_findings_are_compared():
    (good, decision, _), (poor, *_) = scored(), scored(skill=0.3, noise=1)
    assert metrics.compare([good, poor], [decision] * 2)["auc"]["interval"][0] > 0
    assert metrics.compare([good, good], [decision] * 2)["auc"]["interval"] == [0, 0]


def test_each_finding_gets_the_threshold_of_its_own_recall():
    table, decision, cells = scored(shares=(0.4, 0.2, 0))
    chosen = decision.fitted(table, 0.9).threshold
    for name, own in zip(NAMES[:2], cells.T, strict=False):
        p = table[f"p_{name}"][own == 1]
        assert (p >= chosen[name]).mean() >= 0.9 > (p > chosen[name]).mean()
    assert chosen["Mass"] == 0.5


def test_each_finding_is_calibrated_alone_and_decided_as_before():
    table, decision, cells = scored(shares=(0.4, 0.2, 0), skill=3)
    raw, fit = table[decision.columns].to_numpy(), decision.calibrated_on(table, False)
    calibrated = Calibration.stored(fit.calibration.described())(raw)
    assert fit.names(calibrated).tolist() == table["prediction"].tolist()
    np.testing.assert_array_equal(calibrated.argsort(0), raw.argsort(0))
    np.testing.assert_array_equal(calibrated[:, 2], raw[:, 2])
    assert reference.log_loss(cells[:, 0], calibrated[:, 0]) < reference.log_loss(
        cells[:, 0], raw[:, 0]
    )
    assert blended([fit, decision]).threshold["Mass"] == 0.6


def test_subgroups_have_each_findings_scores():
    table, decision, cells = scored()
    sites = pd.Categorical(np.where(table.index < 12, "small", "large"))
    got = subgroups.by_value(table, decision, sites)
    wanted = reference.roc_auc_score(cells[12:, 0], table["p_Edema"][12:])
    assert got["large"]["per_class"]["Edema"]["auc"] == pytest.approx(wanted)
    assert (got["large"]["too_small"], got["small"]["too_small"]) == (False, True)
