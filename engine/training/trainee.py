"""One model in training: what it learns from, how far it has come, and where that is kept."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from engine.data.feeds.feeds import Feed
from engine.errors import PatchjetError
from engine.models.classifier import Variables
from engine.runs.checkpoints import Record
from engine.training.step import State, Step


@dataclass(frozen=True)
class Timetable:
    """When a run validates, saves and ends."""

    epochs: int
    patience: int
    views: int
    checkpoint_seconds: float


@dataclass(eq=False)
class Trainee:
    name: str
    step: Step
    timetable: Timetable
    training: Feed
    validation: Feed
    judge: Callable[[np.ndarray], dict[str, Any]]  # validation probabilities to loss and scores
    save: Callable[[State, Variables | None, Record], None]
    state: State  # on the host, as the loop finds it
    best: Variables | None = None  # under early stopping
    record: Record = field(default_factory=Record)

    def end_epoch(self, totals: np.ndarray, probabilities: np.ndarray) -> None:
        """Adds a row to the history, and decides which epoch is kept and whether to go on."""
        record, epochs, patience = self.record, self.timetable.epochs, self.timetable.patience
        epoch, (loss, weight, correct) = len(record.history) + 1, map(float, totals)
        self.require_finite(probabilities, f"on validation data after epoch {epoch}")
        row = {
            "epoch": epoch,
            "loss": loss / weight,
            "accuracy": correct / weight,
            **{f"valid_{name}": score for name, score in self.judge(probabilities).items()},
            "images_per_second": self.training.lanes.count / record.epoch_seconds,
        }
        if not patience or all(row["valid_loss"] < other["valid_loss"] for other in record.history):
            record.best_epoch = epoch
        record.history.append(row)
        record.epoch_seconds = 0.0
        record.finished = epoch == epochs or 0 < patience <= epoch - record.best_epoch

    def require_finite(self, values: Any, where: str) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(values)):
            raise PatchjetError(
                f"The loss of {self.name} is no longer finite {where}. Any earlier checkpoint is "
                "kept. Start a new run with a lower --learning_rate."
            )
