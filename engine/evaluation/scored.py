"""Predictions with their provenance: the one value that every job's scores come from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from engine.errors import some
from engine.evaluation import familiarity, metrics, subgroups, thresholds
from engine.evaluation.calibration import Calibration
from engine.evaluation.exposure import SHARED_GROUP, TRAINED_ON, Exposure
from engine.evaluation.predictions import Decision

DESCRIPTION = ["id", "label", "group", "split"]
THRESHOLD, CALIBRATION = "the threshold", "the calibration"


@dataclass(frozen=True)
class Scored:
    table: pd.DataFrame  # DESCRIPTION, prediction and p_<class>
    decision: Decision
    marks: pd.DataFrame  # of `Exposure`, by row of the table
    split: str
    split_method: str
    labels_from: str
    skipped: int

    @classmethod
    def of(
        cls,
        examples: pd.DataFrame,
        probabilities: np.ndarray,
        decision: Decision,
        seen: Exposure,
        split: str,
        method: str,
        skipped: int = 0,
    ) -> "Scored":
        table, marks = decision.table(examples[DESCRIPTION], probabilities), seen.marks(examples)
        return cls(table, decision, marks, split, method, origin(examples, "label"), skipped)

    def provenance(self) -> dict[str, Any]:
        counts = {name: int(count) for name, count in self.marks.sum().items()}
        return {
            "split": self.split,
            "split_method": self.split_method,
            "labels_from": self.labels_from,
            "skipped": self.skipped,
            TRAINED_ON: counts.pop(TRAINED_ON),
            SHARED_GROUP: counts.pop(SHARED_GROUP),
            "chosen_on_this_split": [choice for choice, count in counts.items() if count],
        }

    def scores(self, intervals: bool = True) -> dict[str, Any]:
        scores = metrics.score(self.table, self.decision, intervals) | self.provenance()
        patients = intervals and subgroups.by_patient(self.table, self.decision)
        return scores | {"patient_level": patients or None}

    @property
    def probabilities(self) -> np.ndarray:
        return self.table[self.decision.columns].to_numpy()

    def having_chosen(self, choices: Sequence[str]) -> "Scored":
        """After all of these examples have had a say in `choices`."""
        return replace(self, marks=self.marks.assign(**dict.fromkeys(choices, True)))

    def under(self, decision: Decision) -> "Scored":
        return self._with(decision, self.probabilities)

    def calibrated(self, decision: Decision) -> "Scored":
        """As `under`, for probabilities that are still as the model gave them."""
        return self._with(decision, decision.calibration(self.probabilities))

    def _with(self, decision: Decision, probabilities: np.ndarray) -> "Scored":
        table = decision.table(self.table[DESCRIPTION], probabilities)
        return replace(self, table=table, decision=decision)


def origin(examples: pd.DataFrame, role: str) -> str:
    """Where the labels or the groups came from."""
    return some(filter(None, examples[f"{role}_source"].unique()))


def pooled(parts: Sequence[Scored]) -> Scored:
    """One row per example, averaged over the parts that have it."""
    first = parts[0]
    if len(parts) == 1:
        return first
    rows = pd.concat([part.table for part in parts], ignore_index=True)
    marks = pd.concat([part.marks for part in parts], ignore_index=True).eq(True)
    by_id = rows.groupby("id", sort=False)
    table = by_id[DESCRIPTION[1:]].first().join(by_id[first.decision.columns].mean()).reset_index()
    return replace(
        first,
        table=table,
        marks=marks.groupby(rows["id"], sort=False).any().reset_index(drop=True),
        split_method=f"held out in {len(parts)} runs, the first being {first.split_method}",
    ).under(first.decision)


def settled(
    folds: Sequence[dict[str, Scored]],
    recall: float,
    tiled: bool,
    calibrate: bool = False,
    weighted: bool = False,
) -> tuple[str, Decision]:
    """The rule over tiles, calibration and threshold that suit all these held-out predictions.

    Only where classes were `weighted` in training, or by a rule, does calibration shift them: the
    share of a class in one validation split says little about the next hospital's.
    """
    by_rule = {rule: pooled([fold[rule] for fold in folds]) for rule in folds[0]}
    rule, first = next(iter(by_rule.items()))
    decision = replace(first.decision, threshold=None, calibration=Calibration())
    if needed := decision.needs_threshold(recall, tiled):
        if len(by_rule) > 1:
            column, actual = f"p_{decision.positive}", first.table["label"] == decision.positive
            scores = {name: scored.table[column].to_numpy() for name, scored in by_rule.items()}
            rule = thresholds.best_ranking(scores, actual.to_numpy())
        decision = decision.fitted(by_rule[rule].table, recall)
    if calibrate:
        decision = decision.calibrated_on(by_rule[rule].table, weighted or tiled)
        if needed and (recall or decision.threshold is None):  # rounding must not lose a case
            decision = decision.fitted(by_rule[rule].calibrated(decision).table, recall)
    return rule, decision


def cautions(scores: dict[str, Any]) -> list[str]:
    """What flatters these scores, as sentences."""
    trained, shared = scores.get(TRAINED_ON, 0), scores.get(SHARED_GROUP, 0)
    chosen = [choice for choice in scores["chosen_on_this_split"] if choice != CALIBRATION]
    calibrated = CALIBRATION in scores["chosen_on_this_split"]
    sentences = {
        f"{trained:,} of these examples were trained on, which flatters the scores.": trained,
        f"{shared:,} of these examples are of a group whose name is in the training data.": shared,
        f"These examples chose {' and '.join(chosen)}, so new data may score lower.": chosen,
        "Probabilities were calibrated on these examples, so new data may fit less.": calibrated,
    }
    moved = familiarity.caution(scores.get(familiarity.COLUMN, 0), scores.get("examples", 0))
    return [sentence for sentence, applies in sentences.items() if applies] + moved
