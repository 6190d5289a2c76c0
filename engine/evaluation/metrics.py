"""Scores. Each is a share of some examples, which gives both its value and its interval."""

import functools
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from engine.errors import some
from engine.evaluation import curves
from engine.evaluation.intervals import Estimate, Share, around, between, p_value, units_of
from engine.evaluation.predictions import Decision, Measured

_OF_A_CLASS = ("auc", "sensitivity", "specificity", "precision", "f1", "npv", "average_precision")


def quick(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float | None]:
    """Loss, accuracy and AUC, for learning curves."""
    present = np.unique(labels)
    columns = ((probabilities[:, n], labels == n) for n in present if len(present) > 1)
    aucs = [_beaten(scores[~own], scores[own]).mean() for scores, own in columns]
    return {
        "loss": _loss(labels, probabilities),
        "accuracy": float(np.mean(probabilities.argmax(1) == labels)),
        "auc": float(np.mean(aucs)) if aucs else None,
    }


def means(scores: Sequence[dict[str, Any]], names: Sequence[str]) -> dict[str, float | None]:
    known = {name: [own[name] for own in scores if own[name] is not None] for name in names}
    return {name: fmean(values) if values else None for name, values in known.items()}


def score(table: pd.DataFrame, decision: Decision, intervals: bool = True) -> dict[str, Any]:
    """Scores are of the positive class, or without one, means over the classes that occur."""
    scores, estimates = decision.measured(table, functools.partial(_measured, intervals=intervals))
    bounds = {name: around(estimate) for name, estimate in estimates.items()}
    lacking = [name for name in bounds if not bounds[name]]
    return scores | {
        "calibration": decision.calibration.described(),
        "intervals": bounds,
        "no_interval": _why_none(lacking, [table], [decision]),
        "resampled_by": "group" if (table["group"] != "").any() else "example",
    }


def _measured(table: pd.DataFrame, decision: Decision, intervals: bool = True) -> Measured:
    """Of one question."""
    labels, predicted, probabilities = arrays = _arrays(table, decision)
    positive, count = _positive(decision), len(decision.classes)
    units = units_of(table["group"]) if intervals else None
    by_class, estimates = _measure(*arrays, positive, units)
    confusion = np.bincount(labels * count + predicted, minlength=count**2).reshape(count, count)
    scores = {
        "examples": len(table),
        **_headline(*arrays, by_class, positive),
        "ece": calibration_error(*confidences(table, decision)),
        "loss": _loss(labels, probabilities),
        "majority_accuracy": float(confusion.sum(1).max() / len(table)),
        "positive_class": decision.positive or None,
        "threshold": decision.cut,
        "macro": _macro(by_class),
        "per_class": {
            name: {"examples": int(confusion[i].sum())}
            | {k: _plain(v[i]) for k, v in by_class.items()}
            for i, name in enumerate(decision.classes)
        },
        "confusion": confusion.tolist(),
    }
    return Measured(scores, estimates)


def compare(tables: list[pd.DataFrame], decisions: list[Decision]) -> dict[str, Any]:
    """First minus second, on the same examples in the same order, with paired intervals."""
    answers = (table[["prediction", *decisions[0].columns]].to_numpy() for table in tables)
    same = np.array_equal(*answers)
    measured = [d.measured(table, _measured) for table, d in zip(tables, decisions, strict=True)]
    values, estimates = zip(*measured, strict=True)
    compared = {}
    for name in estimates[0]:
        ours, theirs = (scores[name] for scores in values)
        pair = [estimated[name] for estimated in estimates]
        interval = between(*pair)
        compared[name] = {
            "difference": None if ours is None or theirs is None else ours - theirs,
            "interval": [0.0, 0.0] if same and interval else interval,
            "p_value": p_value(*pair),
            "no_interval": _why_none([] if interval else [name], tables, decisions),
        }
    return compared


def confidences(table: pd.DataFrame, decision: Decision) -> tuple[np.ndarray, np.ndarray]:
    """Whether a class is right, and its probability: the positive, second of two, or likeliest."""
    labels, probabilities = decision.numbers(table["label"]), table[decision.columns].to_numpy()
    positive = _positive(decision)
    if positive is None and probabilities.shape[1] > 2:
        return labels == probabilities.argmax(1), probabilities.max(1)
    shown = 1 if positive is None else positive
    return labels == shown, probabilities[:, shown]


def calibration_error(actual: np.ndarray, scores: np.ndarray) -> float:
    """It has no interval: chance alone lifts it above 0, by more the fewer examples there are."""
    predicted, observed, counts = curves.reliability(actual, scores)
    return float(np.average(abs(predicted - observed), weights=counts))


def _half_squares(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Half of each example's squared error over all classes, which is from 0 to 1."""
    chosen = probabilities[np.arange(len(labels)), labels]
    squares = np.einsum("nc,nc->n", probabilities, probabilities)
    return ((squares - chosen**2).clip(0) + (1 - chosen) ** 2) / 2


def _brier_scale(classes: int) -> int:
    """By convention, the score is halved for two classes only."""
    return 1 if classes == 2 else 2


def _arrays(table: pd.DataFrame, decision: Decision) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    labels, predicted = (decision.numbers(table[name]) for name in ("label", "prediction"))
    return labels, predicted, table[decision.columns].to_numpy()


def _positive(decision: Decision) -> int | None:
    return decision.classes.index(decision.positive) if decision.positive else None


def _loss(labels: np.ndarray, probabilities: np.ndarray) -> float:
    chosen = probabilities[np.arange(len(labels)), labels].astype(np.float64)
    return float(-np.log(np.maximum(chosen, 1e-12)).mean())


def _measure(
    labels: np.ndarray,
    predicted: np.ndarray,
    probabilities: np.ndarray,
    positive: int | None,
    units: np.ndarray | None,
) -> tuple[dict[str, np.ndarray], dict[str, Estimate]]:
    """Each score by class, and given `units`, what its interval needs. Memory is O(examples)."""
    count = probabilities.shape[1]
    by_class, estimates = {name: np.full(count, np.nan) for name in _OF_A_CLASS}, {}
    if units is not None:
        overall = {"accuracy": labels == predicted, "brier": _half_squares(labels, probabilities)}
        for name, outcomes in overall.items():
            estimates[name] = Estimate(units, 1, _brier_scale(count) if name == "brier" else 1)
            estimates[name].add([_share(labels >= 0, outcomes)])
        estimates |= {name: Estimate(units, count if positive is None else 1) for name in by_class}
    for number in range(count):
        own, called = labels == number, predicted == number
        if not own.any() and number != positive:
            continue  # never calling a class that is not there is no achievement
        for name, shares in _shares(own, called, probabilities[:, number]).items():
            by_class[name][number] = shares[0].value if shares else 0
            if estimates and positive in (None, number):
                estimates[name].add(shares)
    return by_class, estimates


def _shares(own: np.ndarray, called: np.ndarray, scores: np.ndarray) -> dict[str, list[Share]]:
    """One class against the rest. With only one of the two, most scores mean nothing."""
    sides = {"sensitivity": own, "specificity": ~own}
    right = own == called
    shares = {name: [_share(rows, right)] for name, rows in sides.items() if rows.any()}
    if len(shares) < 2:
        return shares
    ours, theirs = scores[own], scores[~own]
    placements = np.empty(len(own))  # DeLong's: the share of the other side ranked correctly
    placements[own], placements[~own] = _beaten(theirs, ours), 1 - _beaten(ours, theirs)
    return shares | {
        "auc": [_share(own, placements), _share(~own, placements)],
        "precision": [_share(called, right)] if called.any() else [],
        "f1": [_share(own | called, right, hits_count=2)],
        **({} if called.all() else {"npv": [_share(~called, right)]}),
        "average_precision": _average_precision(own, scores),
    }


def _average_precision(own: np.ndarray, scores: np.ndarray) -> list[Share]:
    """The mean precision at each positive. An example moves it at all those that it outranks."""
    level = np.unique(-scores, return_inverse=True)[1]  # from the highest down
    hits, calls = np.bincount(level, own), np.bincount(level).cumsum()
    precision = hits.cumsum() / calls
    value = float(precision @ hits / hits.sum())
    gain, loss = (
        (hits * v / calls)[::-1].cumsum()[::-1][level] for v in (1 - precision, precision)
    )
    moved = np.where(own, precision[level] - value + gain, -loss * (~own).sum() / own.sum())
    return [_share(side, value + moved)._replace(value=value) for side in (own, ~own)]


def _share(among: np.ndarray, outcomes: np.ndarray, hits_count: int = 1) -> Share:
    rows = np.flatnonzero(among)
    outcomes = outcomes[rows].astype(float)
    weights = 1 + (hits_count - 1) * outcomes
    return Share(rows, outcomes, weights / weights.sum(), np.average(outcomes, weights=weights))


def _beaten(rivals: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The share of `rivals` below each score, with ties as halves."""
    rivals = np.sort(rivals)
    below = np.searchsorted(rivals, scores)
    tied = np.flatnonzero(rivals.take(below, mode="clip") == scores)
    halves = 2 * below
    halves[tied] = below[tied] + np.searchsorted(rivals, scores[tied], "right")
    return halves / (2 * len(rivals))


def _headline(
    labels: np.ndarray,
    predicted: np.ndarray,
    probabilities: np.ndarray,
    by_class: dict[str, np.ndarray],
    positive: int | None,
) -> dict[str, float | None]:
    own = _macro(by_class)
    if positive is not None:
        own = {name: _plain(values[positive]) for name, values in by_class.items()}
    brier = _brier_scale(probabilities.shape[1]) * _half_squares(labels, probabilities).mean()
    return {"accuracy": float(np.mean(labels == predicted)), **own, "brier": float(brier)}


def _macro(by_class: dict[str, np.ndarray]) -> dict[str, float | None]:
    """A mean over one class would pass its score off as the model's."""
    return {
        name: float(np.nanmean(values)) if np.isfinite(values).sum() > 1 else None
        for name, values in by_class.items()
    }


def _why_none(names: list[str], tables: list[pd.DataFrame], decisions: list[Decision]) -> str:
    if not names:
        return ""
    asked = [q for table, d in zip(tables, decisions, strict=True) for q in d.questions(table)]
    units = pd.Series(units_of(tables[0]["group"]))
    kind = "groups" if (tables[0]["group"] != "").any() else "examples"
    causes = []
    for column, verb in (("label", "have the class"), ("prediction", "are predicted as")):
        scarce: dict[str, None] = {}
        for table, decision, rows in asked:
            counts = units.iloc[rows].groupby(table[column].to_numpy()).nunique()
            scarce |= dict.fromkeys(c for c in decision.classes if counts.get(c, 0) < 2)
        if scarce:
            causes.append(f"fewer than two {kind} {verb} {some(scarce)}")
    return f"No interval for {', '.join(names)}: {causes[0]}, too few to show how scores vary."


def _plain(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None
