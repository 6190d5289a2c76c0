"""Scores of many runs or folds as one table."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from engine import storage
from engine.evaluation.scored import Scored

SCORES = ("auc", "accuracy", "sensitivity", "specificity", "precision", "f1")
OVERLAPS = ["trained_on", "in_trained_groups"]


def by_run(settings: Sequence[dict[str, Any]], scores: Sequence[dict[str, Any]]) -> pd.DataFrame:
    measured = pd.DataFrame(scores, columns=[*SCORES, "majority_accuracy"], dtype=float)
    return pd.DataFrame(settings).join(measured).join(pd.DataFrame(scores, columns=OVERLAPS))


def by_setting(runs: pd.DataFrame, varied: Sequence[str]) -> pd.DataFrame:
    """Mean and standard deviation over each setting's runs, the best mean AUC first."""
    groups = runs.groupby(list(varied) or (lambda _: 0), sort=False)
    columns = {"runs": groups.size()}
    for name in SCORES:
        columns |= {name: groups[name].mean(), f"{name}_sd": groups[name].std()}
    table = pd.DataFrame(columns | {"majority_accuracy": groups["majority_accuracy"].mean()})
    table = table.join(groups[OVERLAPS].sum()).reset_index(drop=not varied)
    return table.sort_values(["auc", "accuracy"], ascending=False, kind="stable", ignore_index=True)


def runs_of(runs: pd.DataFrame, setting: pd.Series) -> pd.Index:
    return runs.index[(runs[setting.index] == setting).all(axis=1)]


def write(
    folder: Path, runs: pd.DataFrame, table: pd.DataFrame, parts: Iterable[tuple[Scored, Any]]
) -> None:
    """`parts` has each run's predictions, and the settings that tell it from the others."""
    predictions = pd.concat(scored.table.assign(**settings) for scored, settings in parts)
    for name, content in (("runs", runs), ("predictions", predictions), ("results", table)):
        storage.write_csv(folder / f"{name}.csv", content)
