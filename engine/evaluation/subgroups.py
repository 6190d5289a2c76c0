"""The same scores for parts of the examples, and for patients instead of their images."""

from typing import Any

import numpy as np
import pandas as pd

from engine.evaluation import metrics
from engine.evaluation.intervals import units_of
from engine.evaluation.predictions import Decision

FEWEST = 10  # patients with a class, and without it, for a subgroup to be judged


def by_value(table: pd.DataFrame, decision: Decision, values: pd.Categorical) -> dict[str, Any]:
    parts = {name: table[values == name].reset_index(drop=True) for name in values.categories}
    return {name: _of_subgroup(part, decision) for name, part in parts.items()}


def _of_subgroup(table: pd.DataFrame, decision: Decision) -> dict[str, Any]:
    """Among findings, one must have enough patients, and their mean an interval."""
    scores, units, judged = metrics.score(table, decision), units_of(table["group"]), False
    for asked, own, rows in decision.questions(table):
        labels = asked["label"].to_numpy()
        names = [own.positive] if own.positive else pd.unique(labels)
        sides = (side for name in names for side in (labels == name, labels != name))
        judged |= all(len(np.unique(units[rows][side])) >= FEWEST for side in sides)
    too_small = not (judged and scores["intervals"]["auc"])
    return scores | {"groups": int(units.max()) + 1, "too_small": too_small}


def by_patient(table: pd.DataFrame, decision: Decision) -> dict[str, Any] | None:
    """Of each group's mean probabilities, if some have several images and each has one label."""
    groups = table.groupby(units_of(table["group"]))
    if groups.ngroups == len(table) or groups["label"].nunique().max() > 1:
        return None
    patients = groups[["label", "group"]].first()
    return metrics.score(decision.table(patients, groups[decision.columns].mean().values), decision)
