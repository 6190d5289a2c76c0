"""Scores, and their 95% intervals.

Every score is a function of a few sums over examples. A bootstrap resample of whole groups is then
one weighted sum, and a thousand of them are one matrix product.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from engine.evaluation.predictions import Decision

_RESAMPLES = 1000
_Z = 1.959964


def quick(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float | None]:
    """Loss, accuracy and AUC, for learning curves."""
    terms = _terms(labels, probabilities.argmax(1), probabilities)
    scores = _scores(terms.sum(0), terms.sum(0), None)
    return {"loss": _loss(labels, probabilities)} | {
        n: _plain(scores[n]) for n in ("accuracy", "auc")
    }


def score(table: pd.DataFrame, decision: Decision, intervals: bool = True) -> dict[str, Any]:
    """Scores are of the positive class, or without one, means over the classes."""
    labels, predicted, probabilities = _arrays(table, decision)
    terms, positive = _terms(labels, predicted, probabilities), _positive(decision)
    totals, count = terms.sum(0), len(decision.classes)
    scores = _scores(totals, totals, positive)
    by_class = _by_class(totals, totals)
    confusion = np.bincount(labels * count + predicted, minlength=count**2).reshape(count, count)
    return {
        "examples": len(table),
        **{name: _plain(value) for name, value in scores.items()},
        "loss": _loss(labels, probabilities),
        "majority_accuracy": float(confusion.sum(1).max() / len(table)),
        "positive_class": decision.positive or None,
        "threshold": decision.threshold,
        "intervals": _intervals(terms, table["group"], positive) if intervals else {},
        "resampled_by": "group" if (table["group"] != "").any() else "example",
        "macro": {name: _plain(_mean(values)) for name, values in by_class.items()},
        "per_class": {
            name: {"examples": int(confusion[i].sum())}
            | {k: _plain(v[i]) for k, v in by_class.items()}
            for i, name in enumerate(decision.classes)
        },
        "confusion": confusion.tolist(),
    }


def compare(tables: list[pd.DataFrame], decisions: list[Decision]) -> dict[str, Any]:
    """First minus second, on the same examples in the same order, resampled in pairs."""
    results = []
    for table, decision in zip(tables, decisions, strict=True):
        terms = _terms(*_arrays(table, decision))
        sums = np.concatenate([terms.sum(0)[None], _resampled(terms, tables[0]["group"])])
        results.append(_scores(sums, sums[0], _positive(decisions[0])))
    differences = {name: results[0][name] - results[1][name] for name in results[0]}
    return {
        name: {"difference": _plain(values[0]), "interval": _interval(values[1:], lowest=-1)}
        for name, values in differences.items()
    }


def _arrays(table: pd.DataFrame, decision: Decision) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    labels, predicted = (decision.numbers(table[name]) for name in ("label", "prediction"))
    return labels, predicted, table[decision.columns].to_numpy()


def _positive(decision: Decision) -> int | None:
    return decision.classes.index(decision.positive) if decision.positive else None


def _loss(labels: np.ndarray, probabilities: np.ndarray) -> float:
    chosen = probabilities[np.arange(len(labels)), labels].astype(np.float64)
    return float(-np.log(np.maximum(chosen, 1e-12)).mean())


def _terms(labels: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """[N, 5, classes]: is, is called, both, and DeLong's placements as a positive and a negative.

    A placement is the share of the other side that an example is ranked correctly against.
    """
    terms = np.zeros((probabilities.shape[1], 5, len(labels)))
    for number, (actual, called, both, *placements) in enumerate(terms):
        own = labels == number
        actual[:], called[:] = own, predicted == number
        both[:] = actual * called
        scores = probabilities[:, number]
        for placed, side, signed in zip(placements, (own, ~own), (scores, -scores), strict=True):
            others = np.sort(signed[~side])
            below = sum(np.searchsorted(others, signed[side], end) for end in ("left", "right"))
            placed[side] = below / max(2 * len(others), 1)
    return terms.T


def _by_class(sums: np.ndarray, totals: np.ndarray) -> dict[str, np.ndarray]:
    """From sums [..., 5, classes] of a resample, and `totals` [5, classes] of the data itself."""
    actual, called, both, as_positive, as_negative = np.moveaxis(sums, -2, 0)
    others = actual.sum(-1, keepdims=True) - actual
    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            # Both means equal the AUC on the data itself; a resample moves it by both changes.
            "auc": as_positive / actual + as_negative / others - totals[3] / totals[0],
            "sensitivity": both / actual,
            "specificity": 1 - (called - both) / others,
            "precision": np.where((called == 0) & (actual > 0), 0, both / called),
            "f1": 2 * both / (actual + called),
        }


def _scores(sums: np.ndarray, totals: np.ndarray, positive: int | None) -> dict[str, np.ndarray]:
    accuracy = sums[..., 2, :].sum(-1) / sums[..., 0, :].sum(-1)
    return {"accuracy": accuracy} | {
        name: _mean(values) if positive is None else values[..., positive]
        for name, values in _by_class(sums, totals).items()
    }


def _mean(by_class: np.ndarray) -> np.ndarray:
    """Over the classes for which a score is defined."""
    with np.errstate(invalid="ignore"):
        return np.nansum(by_class, -1) / (~np.isnan(by_class)).sum(-1)


def _resampled(terms: np.ndarray, groups: pd.Series) -> np.ndarray:
    """[resamples, 5, classes]. An example without a group is a group of its own."""
    sums = terms.reshape(len(terms), -1)
    if (grouped := (groups != "").to_numpy()).any():
        sums = np.concatenate(
            [pd.DataFrame(sums[grouped]).groupby(groups[grouped].to_numpy()).sum(), sums[~grouped]]
        )
    return np.concatenate([weights @ sums for weights in _draws(len(sums))]).reshape(
        -1, *terms.shape[1:]
    )


def _draws(units: int) -> Iterator[np.ndarray]:
    """How often each unit is drawn, for a few resamples at a time."""
    rng, together = np.random.default_rng(0), 50
    for _ in range(_RESAMPLES // together):
        drawn = rng.integers(units, size=(together, units), dtype=np.int32)
        yield np.array([np.bincount(row, minlength=units) for row in drawn], np.float64)


def _intervals(terms: np.ndarray, groups: pd.Series, positive: int | None) -> dict[str, Any]:
    totals = terms.sum(0)
    resampled = _scores(_resampled(terms, groups), totals, positive)
    intervals = {name: _interval(values) for name, values in resampled.items()}
    for name, (low, high) in _score_intervals(totals, positive).items():
        if interval := intervals[name]:  # resampling alone is too sure when nearly all are right
            intervals[name] = [float(min(low, interval[0])), float(max(high, interval[1]))]
    return intervals


def _interval(values: np.ndarray, lowest: float = 0) -> list[float] | None:
    values = values[np.isfinite(values)]
    return np.clip(np.percentile(values, [2.5, 97.5]), lowest, 1).tolist() if len(values) else None


def _score_intervals(totals: np.ndarray, positive: int | None) -> dict[str, np.ndarray]:
    """Wilson's intervals, which take the examples to be independent."""
    scores, count = _scores(totals, totals, positive), totals[0].sum()
    if positive is None:
        return {"accuracy": _wilson(scores["accuracy"], count)}
    (actual, called, both), auc = totals[:3, positive], scores["auc"]
    # Pairs share examples, so they count for less (Hanley and McNeil's variance).
    sharing = (actual - 1) * (1 - auc) / (2 - auc) + (count - actual - 1) * auc / (1 + auc)
    trials = {
        "accuracy": count,
        "sensitivity": actual,
        "specificity": count - actual,
        "precision": called,
        "auc": actual * (count - actual) / (1 + sharing),
    }
    intervals = {name: _wilson(scores[name], n) for name, n in trials.items() if n > 0}
    if either := actual + called - both:
        overlap = _wilson(both / either, either)
        intervals["f1"] = 2 * overlap / (1 + overlap)
    return intervals


def _wilson(share: np.ndarray, trials: float) -> np.ndarray:
    share = np.clip(share, 0, 1)
    centre = share + _Z**2 / (2 * trials)
    spread = _Z * (share * (1 - share) / trials + _Z**2 / (4 * trials**2)) ** 0.5
    return np.clip((centre + np.array([-spread, spread])) / (1 + _Z**2 / trials), 0, 1)


def _plain(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None
