"""Scores as short tables and sentences, for a terminal or a page."""

from typing import Any

import pandas as pd

from engine.evaluation.scored import cautions
from engine.evaluation.subgroups import FEWEST

NAMES = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision": "Precision",
    "npv": "NPV",
    "f1": "F1",
    "average_precision": "Average precision",
    "brier": "Brier score",
    "ece": "Calibration error",
}
_CHIEF = ("auc", "accuracy", "sensitivity", "specificity")
_SPLITS = {"valid": "Validation", "train": "Training", "test": "Test", "all": "Scored"}
Scores = dict[str, Any]


def _ranged(value: float | None, interval: list[float] | None, sign: str = "") -> str:
    if value is None:
        return "undefined"
    ends = " to ".join(f"{end:{sign}.3f}" for end in interval or ())
    return f"{value:{sign}.3f}" + f" ({ends})" * bool(ends)


def _score(scores: Scores, key: str) -> str:
    return _ranged(scores[key], scores["intervals"].get(key))


def side_by_side(title: str, by_name: dict[str, Scores]) -> pd.DataFrame:
    rows = [
        [name + " *" * own.get("too_small", False), own["examples"]]
        + [_score(own, key) for key in _CHIEF]
        for name, own in by_name.items()
    ]
    title = f"{title} " if title in ("Number", *NAMES.values()) else title
    return pd.DataFrame(rows, columns=[title, "Number", *map(NAMES.get, _CHIEF)])


def about_small(scores: Scores) -> str:
    parts = (own for by_value in scores.get("by", {}).values() for own in by_value.values())
    said = f"* Too small to judge: fewer than {FEWEST} patients with a class, or without it."
    return said * any(own["too_small"] for own in parts)


def levels(scores: Scores) -> pd.DataFrame:
    patients = scores.get("patient_level")
    return side_by_side("Of", {"examples": scores, "patients": patients} if patients else {})


def differences(scores: Scores) -> pd.DataFrame:
    compared = scores.get("compared") or {}
    rows = [
        (name, _ranged(own["difference"], own["interval"], "+"), _p_value(own["p_value"]))
        for key, name in NAMES.items()
        if (own := compared.get(key))
    ]
    return pd.DataFrame(rows, columns=["Score", "Difference", "p"])


def _p_value(value: float | None) -> str:
    return "undefined" if value is None else "< 0.001" if value < 0.001 else f"{value:.3f}"


def all_cautions(scores: Scores) -> list[str]:
    other = scores.get("compared")
    theirs = [f"For {other['with']}: {said}" for said in cautions(other)] if other else []
    return cautions(scores) + theirs


def summary(scores: Scores) -> str:
    """Also of a run that an earlier release scored, which has fewer keys."""
    positive, threshold = scores["positive_class"], scores["threshold"]
    means = "findings" if "undefined" in scores else "classes"
    about = f"Positive class {positive}" if positive else f"Means over {means}"
    about += f", called from {threshold:.4g}" if isinstance(threshold, float) else ""
    about += f"; epoch {scores['epoch']}" if "epoch" in scores else ""
    split = _SPLITS[scores.get("split", "valid")]
    lines = [f"{split}: {scores['examples']:,} examples, {scores['split_method']}."]
    lines.append(f"{about}. Ranges are 95% intervals.")
    columns = {"": scores}
    if patients := scores.get("patient_level"):
        columns = {"By example": scores, f"By patient ({patients['examples']:,})": patients}
    rows = [
        [name, *(_score(own, key) for own in columns.values())]
        for key, name in NAMES.items()
        if key in scores
    ]
    rows.append(["Majority class", *(f"{s['majority_accuracy']:.3f}" for s in columns.values())])
    lines += _aligned(pd.DataFrame(rows, columns=["", *columns]))
    if scores.get("compared"):
        lines += [f"Minus {scores['compared']['with']}:", *_aligned(differences(scores))]
    for column, by_value in scores.get("by", {}).items():
        lines += ["", *_aligned(side_by_side(column, by_value).drop(columns="Accuracy"))]
    if undefined := scores.get("undefined"):
        lines.append(f"Undefined here, and in no mean: {', '.join(undefined)}.")
    lines += filter(None, [about_small(scores), scores.get("no_interval"), *all_cautions(scores)])
    if scores["skipped"]:
        lines.append(f"Files left out: {scores['skipped']:,}; see skipped.csv.")
    return "\n".join(lines)


def _aligned(table: pd.DataFrame) -> list[str]:
    rows = [list(table), *table.astype(str).to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in rows)
    return list(filter(None, lines))
