import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from engine import UserError
from engine.evaluation.predictions import Decision
from engine.evaluation.scored import Scored, settled
from engine.evaluation.verdicts import RULES, verdicts

TWO = Decision(("normal", "tumour"), "tumour")
THREE = Decision(("a", "b", "c"))


def tiled(slides):
    scores = np.concatenate(slides)
    owners = np.repeat(np.arange(len(slides)), [len(slide) for slide in slides])
    return np.stack([1 - scores, scores], 1), owners


def choose(tiles, owners, labels, rules=RULES):
    rows = pd.DataFrame({"id": range(len(labels)), "label": np.array(TWO.classes)[labels]})
    tables = {rule: TWO.table(rows, verdicts(tiles, owners, rule, TWO)) for rule in rules}
    by_rule = {rule: Scored(table, TWO, None, "", "", "", 0) for rule, table in tables.items()}
    rule, decision = settled([by_rule], 0, True)
    return rule, decision.threshold


@pytest.mark.parametrize(("rule", "taken"), [("mean", 200), ("top", 10), ("max", 1)])
def test_a_rule_averages_the_most_suspicious_tiles(rule, taken):
    large = np.random.default_rng(0).random(200)
    found = verdicts(*tiled([[0.3], large, [0.6, 0.6]]), rule, TWO)
    assert found[:, 1] == pytest.approx([0.3, np.sort(large)[-taken:].mean(), 0.6])
    assert found.sum(1) == pytest.approx(1)


@pytest.mark.parametrize("rule", ["max", "top"])
def test_without_a_positive_class_no_tile_is_the_most_suspicious(rule):
    tiles, owners = np.eye(3), np.array([0, 0, 1])
    with pytest.raises(UserError, match="--positive_class"):
        verdicts(tiles, owners, rule, THREE)


def test_small_lesions_among_false_alarms_are_found_by_the_top_tiles():
    rng, labels = np.random.default_rng(0), np.arange(20) % 2
    slides = [rng.uniform(0, rng.uniform(0.1, 0.6), 400) for _ in labels]
    for slide, label in zip(slides, labels, strict=True):
        slide[: 20 * label], slide[-1] = 0.9, rng.uniform(0.95, 1)
    rule, threshold = choose(*tiled(slides), labels)
    assert rule == "top"
    assert ((verdicts(*tiled(slides), rule, TWO)[:, 1] >= threshold) == labels).all()


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_has_the_best_auc_and_balanced_accuracy(seed):
    rng, labels = np.random.default_rng(seed), np.arange(15) % 3 // 2
    tiles, owners = tiled([rng.beta(2 + label / 4, 3, 50).round(1) for label in labels])
    scores = {name: verdicts(tiles, owners, name, TWO)[:, 1] for name in RULES}
    rule, threshold = choose(tiles, owners, labels)
    aucs = {name: roc_auc_score(labels, scores[name]) for name in RULES}
    assert aucs[rule] == pytest.approx(max(aucs.values()))
    best = max(balanced_accuracy_score(labels, scores[rule] >= cut) for cut in scores[rule])
    assert balanced_accuracy_score(labels, scores[rule] >= threshold) == pytest.approx(best)


@pytest.mark.parametrize(
    ("scores", "labels", "threshold"),
    [
        ([0.6, 0.9], [0, 1], 0.75),
        ([0.1, 0.15, 0.2, 0.8], [0, 1, 0, 1], 0.5),
        ([0.9, 0.6], [0, 1], None),
        ([0.5, 0.5], [0, 1], None),
        ([0.2, 0.7], [1, 1], None),
    ],
)
def test_few_slides_give_the_mean_and_the_middle_of_the_widest_gap(scores, labels, threshold):
    tiles, owners = tiled([[score] * 3 for score in scores])
    labels = np.array(labels)
    assert choose(tiles, owners, labels) == ("mean", pytest.approx(threshold))
    assert choose(tiles, owners, labels, ["max"])[0] == "max"
