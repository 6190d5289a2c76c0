"""From settings to split examples: what networks and classical baselines both start from."""

import os
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from engine.config import Config
from engine.data import dataset
from engine.data.dataset import Dataset
from engine.data.feeds.lanes import Batch
from engine.data.labels import classes, splits
from engine.data.pixels.cache import Decoding
from engine.errors import UserError
from engine.evaluation.predictions import Decision, in_float64, threshold_for_recall, verdicts
from engine.progress import Note, Progress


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

    def by_example(self, probabilities: np.ndarray) -> np.ndarray:
        """From the probabilities of validation inputs, which may be tiles."""
        return verdicts(
            in_float64(probabilities), self.valid.owners, self.config.verdict, self.decision
        )

    def predictions(self, by_input: np.ndarray) -> tuple[pd.DataFrame, Decision]:
        """The validation table, under the threshold that it gives for --target_recall."""
        probabilities, decision = self.by_example(by_input), self.decision
        if self.config.target_recall:
            positive = decision.classes.index(decision.positive)
            scores = probabilities[self.valid.labels == positive, positive]
            decision = replace(
                decision, threshold=threshold_for_recall(scores, self.config.target_recall)
            )
        described = self.valid.examples[["id", "label", "group", "split"]]
        return decision.table(described, probabilities), decision


def load(found: pd.DataFrame, config: Config, keep_pixels: bool, progress: Progress) -> Dataset:
    classes.positive_of(classes.classes_of(found["label"]), config.positive_class)  # fails early
    data = dataset.survey(found, config.part(Decoding), keep_pixels, progress)
    dataset.tolerate(data.skipped, len(data.index), progress)
    if data.unlabelled:
        progress(Note(f"{data.unlabelled:,} files have no label and are not used."))
    return data


def pixel_bytes(found: pd.DataFrame, config: Config) -> int:
    return int((found["label"] != "").sum()) * config.image_size**2 * config.channels


def plan(data: Dataset, config: Config) -> Study:
    names = classes.classes_of(data.index["label"])
    decision = Decision(names, classes.positive_of(names, config.positive_class))
    if not decision.positive and (config.target_recall or config.miss_cost != 1):
        raise UserError(
            "With several classes, --target_recall and --miss_cost need --positive_class."
        )
    if config.drop_features and not data.features:
        raise UserError("--drop_features applies to tables, and this data is images.")
    split, method = splits.assign(data.index, config.part(splits.Splitting))
    examples = data.index.assign(split=split)

    def part(name: str) -> Part:
        chosen = examples[split == name]
        labels = decision.numbers(chosen["label"])
        if name == "train" and config.balanced_subset:
            kept = splits.balanced_subset(labels, config.balanced_subset, config.split_seed)
            chosen, labels = chosen.iloc[kept], labels[kept]
        return Part(chosen, labels, *dataset.input_rows(chosen))

    if config.data and not config.data.startswith("tfds:"):
        config = config.replace(data=os.path.abspath(os.path.expanduser(config.data)))
    return Study(config, data, examples, method, decision, part("train"), part("valid"))
