"""From a data set to split examples: what networks and classical baselines both start from."""

import os
from dataclasses import dataclass

import numpy as np
import pandas as pd

from engine.config import Config
from engine.data import dataset
from engine.data.dataset import Dataset
from engine.data.feeds.lanes import Batch
from engine.data.labels import classes, splits
from engine.errors import UserError, some
from engine.evaluation import verdicts
from engine.evaluation.exposure import Exposure
from engine.evaluation.predictions import Decision, in_float64
from engine.evaluation.scored import DESCRIPTION, Scored
from engine.runs.folder import Run
from engine.runs.formats import FORMAT
from engine.targets import OneClass

_MOST_CLASSES_TOLD = 20


@dataclass(frozen=True)
class Part:
    """One split's examples, and the model inputs that they consist of."""

    examples: pd.DataFrame
    labels: np.ndarray  # [examples]
    rows: np.ndarray  # [inputs]
    owners: np.ndarray  # [inputs], the example of each


@dataclass(frozen=True)
class Study:
    config: Config
    data: Dataset
    examples: pd.DataFrame  # the index, with the split of each example
    split_method: str
    decision: Decision
    train: Part
    valid: Part

    def weighted(self, part: Part) -> Batch:
        """Row, label and weight of each input. The weights have a mean of 1."""
        labels = part.labels[part.owners]
        weights = 1 / np.bincount(part.owners)[part.owners]  # tiles share their image's weight
        weights *= self.class_weights()[labels]
        return Batch(part.rows, labels, weights / weights.mean())

    def class_weights(self) -> np.ndarray:
        counts = np.bincount(self.train.labels)
        weights = 1 / counts if self.config.balance_classes else np.ones(len(counts))
        if self.decision.positive:
            weights[self.decision.classes.index(self.decision.positive)] *= self.config.miss_cost
        return weights

    @property
    def nominal_inputs(self) -> int:
        """The training inputs that the split aims at, which is the same in every fold."""
        config, own = self.config, self.examples["own_split"].to_numpy()
        made = {"test": config.test_fraction, "valid": config.valid_fraction}
        if config.folds:
            made["valid"], own = 1 / config.folds, np.where(own == "valid", "", own)
        given = (self.examples["split"] == own) & self.examples["split"].isin(made)
        share = np.prod([1 - part for name, part in made.items() if name not in own[given]])
        pool = self.examples[~given]
        examples = len(pool) * share
        if config.balanced_subset:
            sizes = pool["label"].value_counts()
            examples = min(config.balanced_subset, sizes.min() * share) * len(sizes)
        return max(1, round(examples * pool["count"].mean()))

    @property
    def rules(self) -> tuple[str, ...]:
        """The rules over tiles among which validation chooses."""
        config = self.config
        if not config.tiles or config.verdict != "auto":
            return (config.verdict,)
        return verdicts.RULES if self.decision.positive else ("mean",)

    @property
    def choices(self) -> list[str]:
        """What is chosen on the validation split."""
        config = self.config
        made = {
            "the epoch": config.patience,
            "the rule over tiles": len(self.rules) > 1,
            "the threshold": config.target_recall or (config.tiles and self.decision.positive),
        }
        return [choice for choice, is_made in made.items() if is_made]

    def by_example(self, by_input: np.ndarray, rule: str) -> np.ndarray:
        """From the probabilities of validation inputs, which may be tiles."""
        return verdicts.verdicts(in_float64(by_input), self.valid.owners, rule, self.decision)

    def scored(self, by_input: np.ndarray, exposure: Exposure) -> dict[str, Scored]:
        """The validation split under each of the `rules`."""
        valid, decision = self.valid.examples, self.decision
        marks = (Exposure.of(self.examples, self.choices) | exposure).marks(valid)
        about = ("valid", self.split_method, origin(valid, "label"), len(self.data.skipped))
        return {
            rule: Scored(
                decision.table(valid[DESCRIPTION], self.by_example(by_input, rule)),
                decision,
                marks,
                *about,
            )
            for rule in self.rules
        }

    def overview(self) -> str:
        """How the data was read, for the user to check before the time is spent."""
        examples, positive = self.examples, self.decision.positive
        counts = examples.groupby(["label", "split"]).size().unstack(fill_value=0)
        splits_seen = [name for name in ("train", "valid", "test") if name in counts]
        counts = counts.loc[list(self.decision.classes), splits_seen]
        rows = counts[:_MOST_CLASSES_TOLD].rename_axis(index=None, columns=None)
        groups = examples["group"][examples["group"] != ""]
        lines = [
            f"Labels from {origin(examples, 'label')}: {len(counts):,} classes, "
            + (f"of which {positive} is the positive one." if positive else "scored alike."),
            *(f"  {line}" for line in rows.to_string().splitlines()),
            *[f"  and {len(counts) - len(rows):,} more"] * (len(counts) > len(rows)),
            f"Groups from {origin(examples, 'group')}: {groups.nunique():,}, "
            f"with {len(groups):,} of the {len(examples):,} examples."
            if len(groups)
            else "Groups: none found, so each example counts as a patient of its own.",
        ]
        if left_out := [f"{why}: {count:,}" for why, count in self.data.left_out.items()]:
            lines.append(f"Left out: {'; '.join(left_out)}.")
        return "\n".join(lines)


def origin(examples: pd.DataFrame, role: str) -> str:
    """Where the labels or the groups came from."""
    return some(filter(None, examples[f"{role}_source"].unique()))


def plan(data: Dataset, config: Config, begun: Run | None = None) -> Study:
    names = classes.classes_of(data.index["label"])
    decision = OneClass(names).decision(classes.positive_of(names, config.positive_class))
    if config.drop_features and not data.features:
        raise UserError("--drop_features applies to tables, and this data is images.")
    index = data.index.assign(own_split=data.index["split"])
    if begun and begun.read_as < FORMAT:
        examples, method = _as_stored(index, begun), begun.split_method
    else:
        split, method = splits.assign(index, config.part(splits.Splitting), decision.positive)
        examples = index.assign(split=split)

    def part(name: str) -> Part:
        chosen = examples[examples["split"] == name]
        labels = decision.numbers(chosen["label"])
        if name == "train" and config.balanced_subset:
            kept = splits.balanced_subset(labels, config.balanced_subset, config.split_seed)
            chosen, labels = chosen.iloc[kept], labels[kept]
        return Part(chosen, labels, *dataset.input_rows(chosen))

    if config.data and not config.data.startswith("tfds:"):
        config = config.replace(data=os.path.abspath(os.path.expanduser(config.data)))
    return Study(config, data, examples, method, decision, part("train"), part("valid"))


def _as_stored(index: pd.DataFrame, run: Run) -> pd.DataFrame:
    """The run's own split.

    A training file that is no longer taken yields its place to a neighbour of its class, so that
    the checkpoint's step still falls where it did.
    """
    stored = run.examples()
    rows = pd.Series(pd.Index(index["id"]).get_indexer(stored["id"])).replace(-1, np.nan)
    # A TIFF may differ because it is now read right.
    now = index["digest"].to_numpy()[rows.fillna(0).astype(int)]
    differs = rows.notna() & (now != stored["digest"]) & ~stored["id"].str.match(r"(?i).*\.tiff?$")
    if differs.any():
        raise UserError(
            f"The content of {some(stored['id'][differs])} has changed since {run.path} began. "
            "Restore it to resume, or choose another --workdir."
        )
    alike = rows[stored["split"] == "train"].groupby(stored["label"])
    rows = rows.fillna(alike.ffill()).fillna(alike.bfill()).dropna().astype(int)
    return index.iloc[rows].assign(split=stored["split"][rows.index].to_numpy())
