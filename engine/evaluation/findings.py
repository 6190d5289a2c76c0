"""The decision over findings: a question of yes or no for each, and means over their scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
import scipy  # which loads its parts on use

from engine.data.labels import findings
from engine.data.labels.findings import ABSENT, PRESENT, UNKNOWN
from engine.data.labels.names import folded
from engine.data.labels.strata import ByFinding
from engine.errors import UserError
from engine.evaluation import intervals, metrics
from engine.evaluation.calibration import Calibration, EachAlone
from engine.evaluation.predictions import Decision, Measure, Measured, Question
from engine.evaluation.thresholds import reached

_UNFITTED = 0.5  # the threshold of a finding for which validation gives none


@dataclass(frozen=True)
class EachFinding(Decision):
    """`threshold` is one for all findings, or a dict with one for each."""

    @property
    def thresholds(self) -> dict[str, float]:
        if isinstance(self.threshold, dict):
            return self.threshold
        return dict.fromkeys(self.classes, _UNFITTED if self.threshold is None else self.threshold)

    @property
    def strata(self) -> ByFinding:
        return ByFinding(self.classes)

    def about(self, chosen: str) -> Self:
        return self.as_one_class("--positive_class") if chosen else self

    def described(self) -> str:
        return f"the cases of {len(self.classes):,} findings"

    def counts(self, examples: pd.DataFrame) -> pd.DataFrame:
        cells = pd.DataFrame(self.numbers(examples["label"]), examples["split"], self.classes)
        counts = (cells == PRESENT).groupby("split").sum().T.filter(["train", "valid", "test"])
        unknown = (cells == UNKNOWN).sum()
        return counts.assign(unknown=unknown) if unknown.any() else counts

    def adopted(self, found: pd.DataFrame) -> pd.DataFrame:
        """A finding that the data never speaks of is unknown there, not absent."""
        spoken = findings.of(found) or findings.mentioned(found["label"])
        theirs, ours = {folded(name): name for name in spoken}, list(map(folded, self.classes))
        if others := [name for key, name in theirs.items() if key not in ours]:
            raise self._unknown(others)
        known = np.outer(found["label"] != "", [key in theirs for key in ours])
        cells = np.where(known, self.numbers(found["label"]), UNKNOWN)
        return found.assign(label=findings.texts(cells, self.classes))

    def numbers(self, labels: pd.Series) -> np.ndarray:
        return findings.cells(labels, self.classes)

    def choose(self, probabilities: np.ndarray) -> np.ndarray:
        """The finding that is furthest above its threshold, or nearest to it."""
        limits = np.clip([self.thresholds[name] for name in self.classes], 1e-9, 1 - 1e-9)
        return (scipy.special.logit(probabilities) - scipy.special.logit(limits)).argmax(1)

    def names(self, probabilities: np.ndarray) -> np.ndarray:
        called = reached(probabilities, [self.thresholds[name] for name in self.classes])
        return findings.texts(called.astype(np.int8), self.classes)

    def in_float64(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.astype(np.float64)

    def from_logits(self, logits: np.ndarray) -> np.ndarray:
        return scipy.special.expit(logits)

    def as_one_class(self, what: str) -> NoReturn:
        raise UserError(f"{what} is for one class per example, and these labels are findings.")

    def pairs(self, labels: np.ndarray, probabilities: np.ndarray) -> list[tuple[Any, Any]]:
        return [
            (own[own != UNKNOWN], np.stack([1 - scores, scores], 1)[own != UNKNOWN])
            for own, scores in zip(labels.T, probabilities.T, strict=True)
            if PRESENT in own and ABSENT in own
        ]

    def questions(self, table: pd.DataFrame) -> list[Question]:
        """A finding's question is of the examples in which it is known, if there are any."""
        cells, asked = self.numbers(table["label"]), []
        for name, own in zip(self.classes, cells.T, strict=True):
            if len(rows := np.flatnonzero(own != UNKNOWN)):
                decision = Decision((f"no {name}", name), name, self.thresholds[name])
                labels = np.array(decision.classes, object)[own[rows]]
                examples = table.filter(["id", "group", "split"]).iloc[rows].assign(label=labels)
                scores = table[f"p_{name}"].to_numpy()[rows]
                answers = decision.table(examples, np.stack([1 - scores, scores], 1))
                asked.append(Question(answers, decision, rows))
        return asked

    def needs_threshold(self, recall: float, tiled: bool) -> bool:
        """A rare finding seldom reaches a probability of a half."""
        return True

    def fitted(self, table: pd.DataFrame, recall: float) -> Self:
        chosen = dict.fromkeys(self.classes, _UNFITTED)
        for asked, decision, _ in self.questions(table):
            if asked["label"].nunique() == 2:
                threshold = decision.fitted(asked, recall).threshold
                chosen[decision.positive] = _UNFITTED if threshold is None else threshold
        return replace(self, threshold=chosen)

    def calibrated_on(self, table: pd.DataFrame, offsets: bool) -> Self:
        """A finding that is always or never there stays as it is."""
        each, limits = dict.fromkeys(self.classes, Calibration()), dict(self.thresholds)
        for asked, decision, _ in self.questions(table):
            if asked["label"].nunique() == 2:
                own = decision.calibrated_on(asked, offsets)
                each[own.positive], limits[own.positive] = own.calibration, own.threshold
        return replace(self, threshold=limits, calibration=EachAlone(each=tuple(each.values())))

    def among(self, decisions: Sequence[Decision]) -> Self:
        limits = {name: fmean(own.thresholds[name] for own in decisions) for name in self.classes}
        return replace(self, threshold=limits, calibration=Calibration())

    def measured(self, table: pd.DataFrame, measure: Measure) -> Measured:
        """Means are over the findings that are both present and absent in these examples."""
        asked = {question.decision.positive: question for question in self.questions(table)}
        each = {name: measure(q.table, q.decision) for name, q in asked.items()}
        defined = [name for name, own in each.items() if own.scores["auc"] is not None]
        first, units = next(iter(each.values())), intervals.units_of(table["group"])
        averaged = [k for k, v in first.scores.items() if isinstance(v, float | None)]
        averaged.remove("threshold")
        means = metrics.means([each[name].scores for name in defined], averaged)
        estimates = {
            key: intervals.mean(units, [(asked[n].rows, each[n].estimates[key]) for n in defined])
            for key in first.estimates
        }

        def of_finding(name: str) -> dict[str, Any]:
            own: Any = each[name].scores if name in each else {"confusion": [[0, 0], [0, 0]]}
            known = own.get("examples", 0)
            return {
                "examples": sum(own["confusion"][1]),
                "unknown": len(table) - known,
                **{key: own.get(key) for key in averaged},
                "threshold": self.thresholds[name],
                "intervals": _bounds(each.get(name)),
                "confusion": own["confusion"],
            }

        scores = {
            "examples": len(table),
            **means,
            "positive_class": None,
            "threshold": self.thresholds,
            "undefined": [name for name in self.classes if name not in defined],
            "macro": {key: means[key] for key in first.scores["macro"]},
            "per_class": {name: of_finding(name) for name in self.classes},
            "confusion": None,
        }
        return Measured(scores, estimates)


def _bounds(measured: Measured | None) -> dict[str, intervals.Interval]:
    return {k: intervals.around(v) for k, v in measured.estimates.items()} if measured else {}
