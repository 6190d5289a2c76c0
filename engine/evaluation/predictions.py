"""The table of predictions, from which every score, plot and submission is made."""

from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from engine.errors import UserError, some


@dataclass(frozen=True)
class Decision:
    """How probabilities become a class."""

    classes: tuple[str, ...]
    positive: str = ""
    threshold: float | None = None  # on the positive class; None takes the likeliest class

    @property
    def columns(self) -> list[str]:
        return [f"p_{name}" for name in self.classes]

    def numbers(self, labels: pd.Series) -> np.ndarray:
        numbers = pd.Index(self.classes).get_indexer(labels)
        if (numbers < 0).any():
            raise UserError(
                f"The data has the class {some(labels[numbers < 0].unique())}, "
                f"but the model knows only {some(self.classes, 10)}."
            )
        return numbers

    def choose(self, probabilities: np.ndarray) -> np.ndarray:
        if self.threshold is None:
            return probabilities.argmax(1)
        decided, positive = probabilities.copy(), self.classes.index(self.positive)
        decided[:, positive] = np.where(decided[:, positive] >= self.threshold, 2, -1)
        return decided.argmax(1)

    def table(self, examples: pd.DataFrame, probabilities: np.ndarray) -> pd.DataFrame:
        """The columns of `examples`, then prediction and p_<class>. Rows of NaN get no class."""
        names = np.array(self.classes, object)[self.choose(probabilities)]
        names[np.isnan(probabilities[:, 0])] = ""
        scores = pd.DataFrame(probabilities, columns=self.columns)
        return examples.reset_index(drop=True).assign(prediction=names).join(scores)


def in_float64(probabilities: np.ndarray) -> np.ndarray:
    """float32 rounds every sure answer to 1. Its other classes still tell them apart."""
    return probabilities / probabilities.sum(1, np.float64, keepdims=True)


def kaggle(table: pd.DataFrame, decision: Decision, hard: bool) -> pd.DataFrame:
    """id,label: the bare file name, and the positive class's probability or the class itself."""
    if "problem" in table:
        failed = table[table["problem"] != ""]
        causes = some(failed["id"] + ": " + failed["problem"], 2)
        raise UserError(f"A Kaggle file must be complete, but there is no prediction for {causes}.")
    if (table["prediction"] == "").any():
        raise UserError("A Kaggle file needs a class for each slide. Name a rule with --verdict.")
    if not hard and not decision.positive:
        raise UserError(
            f"Say whose probability is wanted with --positive_class ({some(decision.classes)}), "
            "or use --format=kaggle_labels."
        )
    ids = pd.Series([PurePosixPath(name).stem for name in table["id"].tolist()])
    for name in ids[ids.duplicated()]:
        raise UserError(f"Two files are called {name}. Give one folder as --data.")
    column = "prediction" if hard else f"p_{decision.positive}"
    return pd.DataFrame({"id": ids, "label": table[column]})
