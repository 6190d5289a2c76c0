"""ROC, precision-recall and reliability curves of one class against the rest, as (x, y)."""

import numpy as np

Curve = tuple[np.ndarray, np.ndarray]


def _hits_and_calls(actual: np.ndarray, scores: np.ndarray) -> Curve:
    """At each distinct threshold, from the highest down."""
    order = np.argsort(-scores, kind="stable")
    last_of_tie = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    return np.cumsum(actual[order])[last_of_tie], last_of_tie + 1


def roc(actual: np.ndarray, scores: np.ndarray) -> Curve:
    hits, calls = (np.append(0, counts) for counts in _hits_and_calls(actual, scores))
    return (calls - hits) / (~actual).sum(), hits / actual.sum()


def precision_recall(actual: np.ndarray, scores: np.ndarray) -> Curve:
    hits, calls = _hits_and_calls(actual, scores)
    return hits / actual.sum(), hits / calls


def reliability(actual: np.ndarray, scores: np.ndarray, bins: int = 10) -> tuple[np.ndarray, ...]:
    """The mean score, the observed share and the size of each bin that has any examples."""
    places = np.searchsorted(np.linspace(0, 1, bins + 1)[1:-1], scores)
    counts = np.bincount(places)
    sums = np.array([np.bincount(places, values) for values in (scores, actual)])
    predicted, observed = sums[:, counts > 0] / counts[counts > 0]
    return predicted, observed, counts[counts > 0]
