"""The table of predictions, from which every score, plot and submission is made."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import scipy  # which loads its parts on use

from engine.data.labels.classes import positive_of
from engine.data.labels.names import folded
from engine.data.labels.strata import ByClass, Strata
from engine.errors import UserError, some
from engine.evaluation import thresholds
from engine.evaluation.calibration import Calibration, fitted_to
from engine.evaluation.intervals import Estimate


class Question(NamedTuple):
    """Predictions in which each example has one class. All of a finding's are of two classes."""

    table: pd.DataFrame
    decision: "Decision"
    rows: np.ndarray  # of the table that it was taken from


class Measured(NamedTuple):
    scores: dict[str, Any]
    estimates: dict[str, Estimate]  # what their intervals need


Measure = Callable[[pd.DataFrame, "Decision"], Measured]


@dataclass(frozen=True)
class Decision:
    """How probabilities become one class. `EachFinding` answers the same for findings."""

    classes: tuple[str, ...]
    positive: str = ""
    threshold: Any = None  # on the positive class; None takes the likeliest class
    calibration: Calibration = field(default_factory=Calibration)  # that probabilities have had

    @property
    def cut(self) -> Any:
        """The threshold, or the probability to which calibration has moved that of one half."""
        moved = self.calibration.offsets and self.positive and len(self.classes) == 2
        return self.calibrated(0.5) if moved and self.threshold is None else self.threshold

    def calibrated(self, probability: float) -> float:
        """Of the positive one of two classes."""
        positive = np.array(self.classes) == self.positive
        return self.calibration(np.where(positive, probability, 1 - probability))[positive].item()

    @property
    def columns(self) -> list[str]:
        return [f"p_{name}" for name in self.classes]

    @property
    def thresholds(self) -> dict[str, float]:
        return {} if self.cut is None else {self.positive: self.cut}

    @property
    def strata(self) -> Strata:
        return ByClass(self.positive)

    def about(self, chosen: str) -> Self:
        """With the `chosen` class as the positive one, or else the one whose name says so."""
        return replace(self, positive=positive_of(self.classes, chosen))

    def described(self) -> str:
        rest = f"of which {self.positive} is the positive one" if self.positive else "scored alike"
        return f"{len(self.classes):,} classes, {rest}"

    def counts(self, examples: pd.DataFrame) -> pd.DataFrame:
        """Of each class's examples, by split."""
        counts = examples.groupby(["label", "split"]).size().unstack(fill_value=0)
        return counts.loc[list(self.classes)].filter(["train", "valid", "test"])

    def adopted(self, found: pd.DataFrame) -> pd.DataFrame:
        """An index, with its labels in the model's spelling."""
        spelling = {folded(name): name for name in self.classes}
        others = set(found["label"].unique()) - set(self.classes)
        return found.replace({"label": {name: spelling.get(folded(name), name) for name in others}})

    def numbers(self, labels: pd.Series) -> np.ndarray:
        numbers = pd.Index(self.classes).get_indexer(labels)
        if (numbers < 0).any():
            raise self._unknown(labels[numbers < 0].unique())
        return numbers

    def _unknown(self, theirs: Iterable[str]) -> UserError:
        return UserError(
            f"The data has the class {some(theirs, 20)}, but the model knows only "
            f"{some(self.classes, 20)}. Rename with --classes=THEIRS=OURS, or drop with THEIRS=."
        )

    def choose(self, probabilities: np.ndarray) -> np.ndarray:
        decided = self.calibration.weighted(probabilities)
        if self.threshold is not None:
            positive = self.classes.index(self.positive)
            called = thresholds.reached(probabilities[:, positive], self.threshold)
            decided[:, positive] = np.where(called, np.inf, -1)
        return decided.argmax(1)

    def names(self, probabilities: np.ndarray) -> np.ndarray:
        return np.array(self.classes, object)[self.choose(probabilities)]

    def table(self, examples: pd.DataFrame, probabilities: np.ndarray) -> pd.DataFrame:
        """The columns of `examples`, then prediction and p_<class>. Rows of NaN get no class."""
        names = self.names(probabilities)
        names[np.isnan(probabilities[:, 0])] = ""
        scores = pd.DataFrame(probabilities, columns=self.columns)
        return examples.reset_index(drop=True).assign(prediction=names).join(scores)

    def in_float64(self, probabilities: np.ndarray) -> np.ndarray:
        """float32 rounds every sure answer to 1. Its other classes still tell them apart."""
        return probabilities / probabilities.sum(1, np.float64, keepdims=True)

    def from_logits(self, logits: np.ndarray) -> np.ndarray:
        return scipy.special.softmax(logits, 1)

    def as_one_class(self, what: str) -> Self:
        """For a job or flag that findings refuse."""
        return self

    def questions(self, table: pd.DataFrame) -> list[Question]:
        return [Question(table, self, np.arange(len(table)))]

    def pairs(self, labels: np.ndarray, probabilities: np.ndarray) -> list[tuple[Any, Any]]:
        """The questions as bare `numbers` and probabilities, which is quick."""
        return [(labels, probabilities)]

    def measured(self, table: pd.DataFrame, measure: Measure) -> Measured:
        """Its scores, from those of each of its questions."""
        return measure(table, self)

    def needs_threshold(self, recall: float, tiled: bool) -> bool:
        return bool(self.positive and (recall or tiled))

    def fitted(self, table: pd.DataFrame, recall: float) -> Self:
        """With the threshold that gives this recall here, or the best balanced accuracy."""
        own = table[f"p_{self.positive}"].to_numpy(), (table["label"] == self.positive).to_numpy()
        if not own[1].any():
            raise UserError(f"A threshold needs validation examples of class {self.positive}.")
        threshold = thresholds.for_recall(*own, recall) if recall else thresholds.balanced(*own)
        return replace(self, threshold=threshold)

    def calibrated_on(self, table: pd.DataFrame, offsets: bool) -> Self:
        """Its threshold moves along. Among more than two classes none is the same, so it goes."""
        fit = fitted_to(self.numbers(table["label"]), table[self.columns].to_numpy(), offsets)
        moved = replace(self, threshold=None, calibration=fit)
        if self.threshold is None or len(self.classes) > 2:
            return moved
        return replace(moved, threshold=moved.calibrated(self.threshold))

    def among(self, decisions: Sequence["Decision"]) -> Self:
        """For the mean of their probabilities: their mean threshold and class weights."""
        plain = (0.0,) * len(self.classes)
        offsets = np.mean([own.calibration.offsets or plain for own in decisions], axis=0)
        weights = Calibration(offsets=tuple(offsets.tolist()) if offsets.any() else ())
        threshold = fmean(own.thresholds.get(self.positive, 0.5) for own in decisions)
        chosen = any(own.threshold is not None for own in decisions)
        return replace(self, threshold=threshold if chosen else None, calibration=weights)


def blended(decisions: Sequence[Decision]) -> Decision:
    first = decisions[0]
    for other in decisions:
        if (type(other), other.classes) != (type(first), first.classes):
            raise UserError(
                "Runs that predict together need the same classes, but one has "
                f"{first.described()} ({some(first.classes)}) and another "
                f"{other.described()} ({some(other.classes)})."
            )
        if other.positive != first.positive:
            raise UserError("The runs differ in their positive class. Give --positive_class.")
    return first.among(decisions)


def kaggle(table: pd.DataFrame, decision: Decision, hard: bool) -> pd.DataFrame:
    """id,label: the bare file name, and the positive class's probability or the class itself."""
    if "problem" in table:
        failed = table[table["problem"] != ""]
        causes = some(failed["id"] + ": " + failed["problem"], 2)
        raise UserError(f"A Kaggle file must be complete, but there is no prediction for {causes}.")
    if (table["prediction"] == "").any():
        raise UserError("A Kaggle file needs a class for each slide. Name a rule with --verdict.")
    if not hard and not decision.as_one_class("--format=kaggle").positive:
        raise UserError(
            f"Say whose probability is wanted with --positive_class ({some(decision.classes)}), "
            "or use --format=kaggle_labels."
        )
    ids = pd.Series([PurePosixPath(name).name for name in table["id"].tolist()])
    ids = ids.str.replace(r"(.)\.\d*[^.\d][^.]*$", r"\1", regex=True)  # a UID's end is no extension
    for name in ids[ids.duplicated()]:
        raise UserError(f"Two files are called {name}. Give one folder as --data.")
    column = "prediction" if hard else f"p_{decision.positive}"
    return pd.DataFrame({"id": ids, "label": table[column]})
