"""What every kind of input answers. The kind is chosen once, in `assembly`, and then asked."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from engine.data.dataset import Dataset
from engine.data.labels import attributes
from engine.data.sources import Source
from engine.errors import UserError
from engine.evaluation.holdout import Holdout
from engine.evaluation.predictions import Decision
from engine.progress import Progress
from engine.reports.pictures import Gallery

if TYPE_CHECKING:
    from engine.training.scoring import Scorer

Settings = Mapping[str, Any]


class Fitting(NamedTuple):
    load: Callable[["Inputs"], Dataset]
    parent: Settings  # of the run that training starts from, or the defaults
    trained_on: Callable[[pd.DataFrame], np.ndarray]  # which rows of a loaded index


class Judge(NamedTuple):
    """A trained model, as far as inputs need it."""

    probabilities: "Scorer"
    decision: Decision
    progress: Progress
    maps: Path | None = None  # the folder for scores by tile


class Port(NamedTuple):
    """What an exported model takes: an array [N, *shape]."""

    name: str
    dtype: type
    shape: tuple[int, ...]
    facts: dict[str, Any]  # what its caller must know to make one


@dataclass(frozen=True)
class Inputs(abc.ABC):
    source: Source
    verdict: str

    recipe = "images"  # the plainest config that finds such data
    by_verdict = False  # whether a rule and a threshold turn several inputs into an example's class

    @property
    def rules(self) -> tuple[str, ...]:
        """Those over tiles, among which validation chooses."""
        return (self.verdict,)

    @abc.abstractmethod
    def preprocessing(self, shape: tuple[int, ...] = ()) -> Any:
        """The model's first layer. In training, `shape` is that of the store's rows."""

    @abc.abstractmethod
    def port(self) -> Port: ...

    @abc.abstractmethod
    def load(self, found: pd.DataFrame, keep: bool, progress: Progress) -> Dataset:
        """Reads every labelled example once. `keep` makes them quick to read again."""

    def fit(self, found: pd.DataFrame, fitting: Fitting) -> tuple[Dataset, Settings]:
        """As `load`, with the settings that are left to the data or to a parent run."""
        return fitting.load(self), {}

    def combined(self, scores: np.ndarray, holdout: Holdout) -> np.ndarray:
        """The probabilities of validation inputs, from what the model gives for each."""
        return scores

    def least_bytes(self, found: pd.DataFrame) -> int:
        """That the loaded examples will take, if that could be too much for a device."""
        return 0

    @abc.abstractmethod
    def find(self) -> pd.DataFrame:
        """The source's index, without labels."""

    @abc.abstractmethod
    def given(self, value: Any) -> pd.DataFrame | np.ndarray:
        """What Python hands over, as an index or as the model's inputs."""

    def completed(self, found: pd.DataFrame) -> pd.DataFrame:
        """A labelled index, with just what this model needs of each example."""
        return found

    def attributes(self, found: pd.DataFrame) -> list[attributes.Column]:
        """What else the source says about the examples of an index."""
        return self.source.attributes(found["id"][found["kind"] != "missing"])

    def recognised(self, found: pd.DataFrame, own: pd.DataFrame) -> pd.Series | None:
        """The ids that a run's `own` examples have among these, if content alone tells."""
        return None

    @abc.abstractmethod
    def score(self, found: pd.DataFrame, judge: Judge) -> tuple[np.ndarray, pd.DataFrame]:
        """Probabilities, which may be NaN, and each example's hashes, problem and any extent."""

    @abc.abstractmethod
    def measure(self, data: Dataset, asked: Sequence[str], progress: Progress) -> dict[str, Any]:
        """Classical features by family, each [rows of the store, values]."""

    def gallery(self, examples: pd.DataFrame | None) -> Gallery:
        return Gallery(lambda ids: [""] * len(ids))

    def explainable(self) -> Any:
        """With `whole` and `score_tiles`, as pictures have."""
        return self.as_pictures("explain")

    def as_pictures(self, command: str) -> Any:
        raise UserError(f"`{command}` takes images, and this data is numbers.")
