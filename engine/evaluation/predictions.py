"""The table of predictions, from which every score, plot and submission is made."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from engine.data.labels.classes import positive_of
from engine.data.labels.names import folded
from engine.data.labels.strata import ByClass, Strata
from engine.errors import UserError, some
from engine.evaluation import thresholds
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

    @property
    def columns(self) -> list[str]:
        return [f"p_{name}" for name in self.classes]

    @property
    def thresholds(self) -> dict[str, float]:
        return {} if self.threshold is None else {self.positive: self.threshold}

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
        if self.threshold is None:
            return probabilities.argmax(1)
        decided, positive = probabilities.copy(), self.classes.index(self.positive)
        decided[:, positive] = np.where(decided[:, positive] >= self.threshold, 2, -1)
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
        threshold = thresholds.for_recall(*own, recall) if recall else thresholds.balanced(*own)
        return replace(self, threshold=threshold)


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
