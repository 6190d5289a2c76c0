"""A data set split for learning, and how its held-out part is judged."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from engine.data import dataset
from engine.data.dataset import Dataset
from engine.data.feeds.lanes import Batch
from engine.data.labels import splits
from engine.errors import UserError, some
from engine.evaluation import verdicts
from engine.evaluation.exposure import Exposure
from engine.evaluation.predictions import Decision
from engine.evaluation.scored import CALIBRATION, THRESHOLD, Scored, origin, settled

_MOST_CLASSES_TOLD = 20


@dataclass(frozen=True)
class Part:
    """One split's examples, and the model inputs that they consist of."""

    examples: pd.DataFrame
    labels: np.ndarray  # [examples], or [examples, findings]
    rows: np.ndarray  # [inputs]
    owners: np.ndarray  # [inputs], the example of each


@dataclass(frozen=True)
class Design:
    """The settings that say how examples are split, weighed and judged."""

    splitting: splits.Splitting
    positive_class: str
    balanced_subset: int
    balance_classes: bool
    miss_cost: float
    patience: int
    target_recall: float
    calibrate: bool
    keep_balance: bool
    tiles_per_image: int

    def decision(self, plain: Decision, rules: tuple[str, ...] = ()) -> Decision:
        """The targets' `plain` one, with its positive class."""
        needs = {"--target_recall": self.target_recall, "--miss_cost": self.miss_cost != 1}
        needs |= {f"--verdict={rule}": "mean" not in rules for rule in rules}
        of_classes: dict[str, object] = {
            "--balance_classes": self.balance_classes,
            "--miss_cost": self.miss_cost != 1,
        }
        of_classes |= {"--balanced_subset": self.balanced_subset, "--tiles": rules}
        for flag in (flag for flag, given in of_classes.items() if given):
            plain.as_one_class(flag)
        decision = plain.about(self.positive_class)
        if not decision.needs_threshold(1, True):
            for flag in (flag for flag, needed in needs.items() if needed):
                among = some(decision.classes, 10)
                raise UserError(f"{flag} needs --positive_class: the disease among {among}.")
        return decision


@dataclass(frozen=True)
class Holdout:
    design: Design
    data: Dataset
    examples: pd.DataFrame  # the index, with the split of each example
    split_method: str
    decision: Decision
    rules: tuple[str, ...]  # over tiles, among which validation chooses
    by_verdict: bool
    train: Part
    valid: Part

    def weighted(self, part: Part) -> Batch:
        """Row, label and weight of each input. The weights have a mean of 1."""
        labels = part.labels[part.owners]
        weights = 1 / np.bincount(part.owners)[part.owners]  # tiles share their image's weight
        if self.design.balance_classes or self.design.miss_cost != 1:
            weights *= self.class_weights()[labels]
        return Batch(part.rows, labels, weights / weights.mean())

    def class_weights(self) -> np.ndarray:
        counts = np.bincount(self.train.labels)
        weights = 1 / counts if self.design.balance_classes else np.ones(len(counts))
        if self.decision.positive:
            weights[self.decision.classes.index(self.decision.positive)] *= self.design.miss_cost
        return weights

    @property
    def nominal_inputs(self) -> int:
        """The training inputs that the split aims at, which is the same in every fold."""
        config, own = self.design.splitting, self.examples["own_split"].to_numpy()
        made = {"test": config.test_fraction, "valid": config.valid_fraction}
        if config.folds:
            made["valid"], own = 1 / config.folds, np.where(own == "valid", "", own)
        given = (self.examples["split"] == own) & self.examples["split"].isin(made)
        share = np.prod([1 - part for name, part in made.items() if name not in own[given]])
        pool = self.examples[~given]
        examples = len(pool) * share
        if most := self.design.balanced_subset:
            sizes = pool["label"].value_counts()
            examples = min(most, sizes.min() * share) * len(sizes)
        return max(1, round(examples * pool["count"].mean()))

    @property
    def choices(self) -> list[str]:
        """What is chosen on the validation split."""
        recall = self.design.target_recall
        made = {
            "the epoch": self.design.patience,
            "the rule over tiles": len(self.rules) > 1,
            THRESHOLD: self.decision.needs_threshold(recall, self.by_verdict),
            CALIBRATION: self.design.calibrate,
        }
        return [choice for choice, is_made in made.items() if is_made]

    def by_example(self, by_input: np.ndarray, rule: str) -> np.ndarray:
        """From the probabilities of validation inputs, which may be tiles."""
        by_input = self.decision.in_float64(by_input)
        return verdicts.verdicts(by_input, self.valid.owners, rule, self.decision)

    def scored(self, by_input: np.ndarray, exposure: Exposure) -> dict[str, Scored]:
        """The validation split under each of the `rules`."""
        valid, seen = self.valid.examples, Exposure.of(self.examples, self.choices) | exposure
        about = (seen, "valid", self.split_method, len(self.data.skipped))
        by_rule = {rule: self.by_example(by_input, rule) for rule in self.rules}
        return {rule: Scored.of(valid, p, self.decision, *about) for rule, p in by_rule.items()}

    def settled(self, folds: Sequence[dict[str, Scored]]) -> tuple[str, Decision]:
        design = self.design
        balanced = design.balance_classes or design.balanced_subset > 0
        weighted = design.miss_cost != 1 or (balanced and not design.keep_balance)
        return settled(folds, design.target_recall, self.by_verdict, design.calibrate, weighted)

    def overview(self) -> str:
        """How the data was read, for the user to check before the time is spent."""
        examples, counts = self.examples, self.decision.counts(self.examples)
        rows = counts[:_MOST_CLASSES_TOLD].rename_axis(index=None, columns=None)
        groups = examples["group"][examples["group"] != ""]
        lines = [
            f"Labels from {origin(examples, 'label')}: {self.decision.described()}.",
            *(f"  {line}" for line in rows.to_string().splitlines()),
            *[f"  and {len(counts) - len(rows):,} more"] * (len(counts) > len(rows)),
            f"Groups from {origin(examples, 'group')}: {groups.nunique():,}, "
            f"with {len(groups):,} of the {len(examples):,} examples."
            if len(groups)
            else "Groups: none found, so each example counts as a patient of its own.",
        ]
        if (cost := self.design.miss_cost) != 1:
            lines.append(f"Class {self.decision.positive} weighs {cost:g} times (--miss_cost).")
        if left_out := [f"{why}: {count:,}" for why, count in self.data.left_out.items()]:
            lines.append(f"Left out: {'; '.join(left_out)}.")
        return "\n".join(lines)


def held_out(
    data: Dataset,
    design: Design,
    plain: Decision,
    rules: tuple[str, ...],
    by_verdict: bool,
    stored: tuple[pd.DataFrame, str] | None = None,
) -> Holdout:
    """A `stored` split is the examples with their splits, and how those were made."""
    decision = design.decision(plain)
    if not stored:
        split, method = splits.assign(data.index, design.splitting, decision.strata)
        stored = data.index.assign(own_split=data.index["split"], split=split), method

    def part(name: str) -> Part:
        chosen = stored[0][stored[0]["split"] == name]
        labels, seed = decision.numbers(chosen["label"]), design.splitting.split_seed
        if name == "train" and design.balanced_subset:
            kept = splits.balanced_subset(labels, design.balanced_subset, seed)
            chosen, labels = chosen.iloc[kept], labels[kept]
        rows, owners = dataset.input_rows(chosen)
        if name == "train" and by_verdict and design.tiles_per_image:
            turns = pd.Series(owners).sample(frac=1, random_state=seed)
            kept = np.sort(turns.groupby(turns).head(design.tiles_per_image).index)
            rows, owners = rows[kept], owners[kept]
        return Part(chosen, labels, rows, owners)

    rules = rules if decision.positive else rules[:1]
    return Holdout(design, data, *stored, decision, rules, by_verdict, part("train"), part("valid"))
