"""What a model has seen, and which of the examples that it is scored on are among that."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from engine.data.labels.patients import are_numbered

TRAINED_ON, SHARED_GROUP = "trained_on", "in_trained_groups"


@dataclass(frozen=True)
class Exposure:
    """Examples are known by hashes of their content, so a new name or folder hides nothing."""

    # Under TRAINED_ON, and under each thing that was chosen, such as "the epoch": uint64 hashes.
    # Under SHARED_GROUP: the keys of the groups in training.
    seen: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, examples: pd.DataFrame, choices: Sequence[str]) -> "Exposure":
        """Of a model trained on the train split, with `choices` made on the valid split."""
        train, valid = ((examples["split"] == name).to_numpy() for name in ("train", "valid"))
        shared = examples["group"].isin(set(examples["group"][train].unique()) - {""}).to_numpy()
        groups = np.array(pd.unique(_group_keys(examples)[shared]), str)
        hashes = _hashes(examples)
        chosen = dict.fromkeys(choices, hashes[valid].ravel())
        return cls({TRAINED_ON: hashes[train].ravel(), SHARED_GROUP: groups, **chosen})

    def __or__(self, other: "Exposure") -> "Exposure":
        both = self.seen.keys() & other.seen.keys()
        joined = {name: np.union1d(self.seen[name], other.seen[name]) for name in both}
        return Exposure(self.seen | other.seen | joined)

    def marks(self, examples: pd.DataFrame) -> pd.DataFrame:
        """A row per example, and a column of booleans for each way in which it can be known."""
        hashes, groups = _hashes(examples), _group_keys(examples)[:, None]

        def known(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
            return pd.Index(values.ravel()).isin(seen).reshape(values.shape).any(1)

        marks = pd.DataFrame(
            {n: known(groups if n == SHARED_GROUP else hashes, s) for n, s in self.seen.items()}
        )
        for name in marks.columns.intersection([SHARED_GROUP]):
            marks[name] = marks[name].groupby(examples["group"].to_numpy()).transform("any")
        return marks


def _group_keys(examples: pd.DataFrame) -> np.ndarray:
    """Names. A numbered patient has another number in other data, so is known by their pictures."""
    keys, numbered = examples["group"].to_numpy(object, copy=True), are_numbered(examples["group"])
    keys[numbered] = [f"#{value:x}" for value in examples["fingerprint"][numbered].tolist()]
    return keys


def _hashes(examples: pd.DataFrame) -> np.ndarray:
    """uint64 [N, 2]: of the model's input, and of the source under any flip or turn."""
    return np.stack([examples[name].to_numpy(np.uint64) for name in ("digest", "fingerprint")], 1)
