import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import softmax

from engine.evaluation import metrics
from engine.evaluation.intervals import around, between, p_value
from engine.evaluation.predictions import Decision
from engine.evaluation.scored import Scored
from engine.reports import pages, scores
from engine.reports.pictures import Gallery


def sample(rng, groups, size=12, classes=2, patients=False, uneven=0.0, effect=1.0, skill=1.5):
    """Labels, groups, and the probabilities of two related models."""
    sizes = np.ceil(size * rng.lognormal(0, uneven, groups)).astype(int)
    units = np.repeat(np.arange(groups), sizes)
    labels = rng.integers(classes, size=len(units))
    labels = labels[units] if patients else labels
    shifts, noises = (
        rng.normal(size=(2, groups, classes)),
        rng.normal(size=(2, len(units), classes)),
    )
    first = skill * np.eye(classes)[labels] + effect * shifts[0, units] + noises[0]
    second = first + (effect * shifts[1, units] + noises[1]) / 2
    return labels, units, softmax(first, 1), softmax(second, 1)


def estimates(drawn, positive):
    labels, units, *models = drawn
    return [metrics._measure(labels, p.argmax(1), p, positive, units)[1] for p in models]


def table_of(drawn, positive=""):
    labels, units, probabilities, _ = drawn
    decision = Decision(tuple(map(str, range(probabilities.shape[1]))), positive)
    examples = pd.DataFrame({"id": "x", "label": labels.astype(str), "group": units.astype(str)})
    return decision.table(examples, probabilities), decision


@pytest.mark.parametrize(
    ("groups", "positive", "world"),
    [
        (3, 1, {}),
        (5, None, {"classes": 3}),
        (10, 1, {"patients": True, "uneven": 1}),
        (10, None, {"skill": 4}),
        (20, 1, {"patients": True, "skill": 4, "effect": 1.5}),
        (25, None, {"size": 1, "classes": 3, "skill": 3.5, "effect": 0}),
    ],
)
def test_intervals_cover_the_truth(groups, positive, world):
    rng, covered = np.random.default_rng(0), []
    ours, theirs = (
        {name: score.scale * score.value / score.known for name, score in model.items()}
        for model in estimates(sample(rng, 40_000, **world | {"size": 2}), positive)
    )
    for _ in range(200):
        first, second = estimates(sample(rng, groups, **world), positive)
        for name, truth in ours.items():
            if ends := around(first[name]):
                covered.append((name, ends[0] <= truth <= ends[1]))
            if ends := between(first[name], second[name]):
                covered.append((f"{name} gain", ends[0] <= truth - theirs[name] <= ends[1]))
                assert (p_value(first[name], second[name]) < 0.05) == (ends[0] * ends[1] > 0)
    by_score = pd.DataFrame(covered).groupby(0)[1]
    assert by_score.size().min() > 160
    assert by_score.mean().min() >= 0.93


def test_without_groups_a_share_has_wilsons_interval():
    table, decision = table_of(sample(np.random.default_rng(0), 500, size=1), "1")
    right = int((table["label"] == table["prediction"]).sum())
    wanted = stats.binomtest(right, 500).proportion_ci(method="wilson")
    got = metrics.score(table.assign(group=""), decision)
    assert got["intervals"]["accuracy"] == pytest.approx(wanted, abs=0.002)
    assert got["no_interval"] == ""


def test_many_groups_give_the_width_of_a_cluster_bootstrap():
    rng = np.random.default_rng(0)
    table, decision = table_of(sample(rng, 100), "1")
    means = (table["label"] == table["prediction"]).groupby(table["group"]).mean()
    wanted = np.ptp(np.percentile(rng.choice(means, (4000, 100)).mean(1), [2.5, 97.5]))
    got = np.ptp(metrics.score(table, decision)["intervals"]["accuracy"])
    assert got == pytest.approx(wanted, rel=0.12)


def test_one_group_has_no_interval_and_the_page_says_why(tmp_path):
    table, decision = table_of(sample(np.random.default_rng(0), 1, size=40))
    got = metrics.score(table, decision)
    compared = metrics.compare([table] * 2, [decision] * 2)
    assert set(got["intervals"].values()) == {compared["auc"]["interval"]} == {None}
    got |= {"split_method": "", "chosen_on_this_split": [], "skipped": 0}
    got["compared"] = compared | {"with": "other", "chosen_on_this_split": []}
    scored = Scored(table, decision, pd.DataFrame(), "valid", "", "", 0)
    sections = scores.sections(scored, got, Gallery(lambda ids: [""] * len(ids)))
    pages.write(tmp_path / "page.html", "scores.html", **sections)
    page = (tmp_path / "page.html").read_text()
    assert "fewer than two groups" in page
    assert "means over both" in page


def test_an_absent_class_has_no_scores():
    table, decision = table_of(sample(np.random.default_rng(0), 30, classes=3))
    got = metrics.score(table[table["label"] != "2"], decision)
    assert set(got["per_class"]["2"].values()) == {0, None}
    assert got["intervals"]["f1"] is None
    assert "have the class 2" in got["no_interval"]
    alone = table[table["label"] == "1"]
    assert metrics.score(alone, decision)["sensitivity"] is None
    got = metrics.score(alone, Decision(decision.classes, "1"))
    assert got["precision"] is got["f1"] is got["specificity"] is None


def test_many_classes_take_less_memory_than_two_copies_of_the_probabilities():
    drawn = sample(np.random.default_rng(0), 4000, size=1, classes=200, skill=4)
    table, decision = table_of(drawn)
    tracemalloc.start()
    got = metrics.score(table, decision)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * drawn[2].nbytes
    assert got["auc"] == pytest.approx(metrics.quick(drawn[0], drawn[2])["auc"])
    assert got["intervals"]["f1"][0] < got["f1"] < got["intervals"]["f1"][1]
