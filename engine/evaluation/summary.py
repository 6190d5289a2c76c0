"""Scores of many runs or folds as one table."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from engine.evaluation.predictions import Decision

SCORES = ("auc", "accuracy", "sensitivity", "specificity", "precision", "f1")


def by_run(settings: Sequence[dict[str, Any]], scores: Sequence[dict[str, Any]]) -> pd.DataFrame:
    measured = pd.DataFrame(scores, columns=[*SCORES, "majority_accuracy"], dtype=float)
    return pd.DataFrame(settings).join(measured)


def by_setting(runs: pd.DataFrame, varied: Sequence[str]) -> pd.DataFrame:
    """Mean and standard deviation over each setting's runs, the best mean AUC first."""
    groups = runs.groupby(list(varied) or (lambda _: 0), sort=False)
    columns = {"runs": groups.size()}
    for name in SCORES:
        columns |= {name: groups[name].mean(), f"{name}_sd": groups[name].std()}
    table = pd.DataFrame(columns | {"majority_accuracy": groups["majority_accuracy"].mean()})
    table = table.reset_index(drop=not varied)
    return table.sort_values(["auc", "accuracy"], ascending=False, kind="stable", ignore_index=True)


def held_out(tables: Sequence[pd.DataFrame], decision: Decision) -> pd.DataFrame:
    """One row per example, averaged over the runs that held it out."""
    by_id = pd.concat(tables).groupby("id", sort=False)
    described = by_id[["label", "group", "split"]].first().reset_index()
    return decision.table(described, by_id[decision.columns].mean().to_numpy())


def runs_of(runs: pd.DataFrame, setting: pd.Series) -> pd.Index:
    return runs.index[(runs[setting.index] == setting).all(axis=1)]
