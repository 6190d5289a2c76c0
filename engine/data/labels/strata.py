"""What a split spreads evenly over its parts, and what each part must have."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from engine.data.labels import coverage, findings
from engine.errors import UserError, some


@dataclass(frozen=True)
class ByClass:
    positive: str = ""

    def numbers(self, labels: pd.Series) -> np.ndarray:
        return pd.factorize(labels, sort=True)[0]

    def require_own(self, labels: pd.Series, split: np.ndarray) -> None:
        """Of the splits that the data came with."""
        if absent := _absent(labels, split == "train"):
            raise UserError(
                f"No training example is of class {some(absent)}. Add some, or remove it."
            )
        absent = _absent(labels, valid := split == "valid")
        if valid.any() and (self.positive in absent or labels[valid].nunique() < 2):
            raise UserError(
                f"The data's own validation split has no example of class {some(absent)}, so its "
                "scores would mislead. Move some there, or use --folds=5 to have the split made "
                "anew."
            )

    def remark(self, labels: pd.Series, rows: np.ndarray, title: str) -> str:
        absent = some(_absent(labels, rows))
        return absent and f"class {absent} stays in training and is not in {title}"

    def mended(
        self, parts: np.ndarray, units: np.ndarray, rows: pd.DataFrame, layout: coverage.Layout
    ) -> np.ndarray:
        labels, names = pd.factorize(rows["label"], sort=True)
        positive = names.get_indexer([self.positive])[0]
        if (covering := coverage.covering(parts, units, labels, layout, positive)) is None:
            raise _too_few(rows, units, layout, self.positive)
        return covering

    def partition(
        self, units: np.ndarray, labels: np.ndarray, shares: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """A part for each row, so that each part gets its share of every class.

        Like seats in a parliament, each unit goes to the part that is furthest below its share.
        """
        units = pd.factorize(units)[0]
        sizes, classes = np.bincount(units), labels.max() + 1
        target = np.outer(shares, np.maximum(np.bincount(labels), 1))  # [parts, classes]
        held = np.zeros_like(target)
        parts = np.zeros(len(units), int)

        members = (
            np.split(np.argsort(units, kind="stable"), np.cumsum(sizes)[:-1])
            if sizes.max() > 1
            else []
        )
        large = np.flatnonzero(sizes > 1)
        # Large units first, since small ones can even things out; the noise lets seeds differ.
        for unit in large[np.argsort(-sizes[large] * rng.lognormal(0, 0.5, len(large)))]:
            counts = np.bincount(labels[members[unit]], minlength=classes)
            fullness = (held + counts / 2) / target @ counts / sizes[unit]
            part = np.lexsort((held.sum(1), fullness * (held @ counts > 0)))[0]
            parts[members[unit]] = part
            held[part] += counts

        alone = np.flatnonzero(sizes[units] == 1)
        for label in range(classes):
            rows = rng.permutation(alone[labels[alone] == label])
            seats = held[:, label, None] + np.arange(len(rows))  # [parts, rows]
            fullness = (seats + 0.5) / target[:, label, None] * (seats > 0)
            owner = np.repeat(np.arange(len(shares)), len(rows))
            first_served = np.lexsort((held.sum(1)[owner], -shares[owner], fullness.ravel()))
            parts[rows] = owner[first_served[: len(rows)]]
            held[:, label] += np.bincount(parts[rows], minlength=len(shares))
        return parts


@dataclass(frozen=True)
class ByFinding:
    names: tuple[str, ...]

    def numbers(self, labels: pd.Series) -> np.ndarray:
        """bool [N, 2 * findings]: where each is present, and where each is absent."""
        cells = findings.cells(labels, self.names)
        return np.hstack([cells == findings.PRESENT, cells == findings.ABSENT])

    def _undefined(self, labels: pd.Series) -> list[str]:
        defined = self.numbers(labels).reshape(-1, 2, len(self.names)).max(0, initial=0).min(0)
        return [name for name, both in zip(self.names, defined, strict=True) if not both]

    def require_own(self, labels: pd.Series, split: np.ndarray) -> None:
        self._require(labels[split == "train"], "the training data", "Check --blanks.")
        if "valid" in split:
            remedy = "Use --folds=5 to have the split made anew."
            self._require(labels[split == "valid"], "the data's own validation split", remedy)

    def _require(self, labels: pd.Series, where: str, remedy: str) -> None:
        if len(self._undefined(labels)) == len(self.names):
            raise UserError(f"No finding is both present and absent in {where}. {remedy}")

    def remark(self, labels: pd.Series, rows: np.ndarray, title: str) -> str:
        undefined = some(self._undefined(labels[rows]))
        return undefined and f"{undefined} cannot be scored in {title}"

    def mended(
        self, parts: np.ndarray, units: np.ndarray, rows: pd.DataFrame, layout: coverage.Layout
    ) -> np.ndarray:
        for part in range(layout.parts)[-layout.filled :]:
            remedy = "Add patients, or ask for fewer parts with --folds or --test_fraction."
            self._require(rows["label"][parts == part], "every part of the split", remedy)
        return parts

    def partition(
        self, units: np.ndarray, labels: np.ndarray, shares: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Each unit goes to the part that is furthest below its share of the unit's rarest finding.

        Units with the rarest go first, since others can even things out (Sechidis et al., 2011).
        """
        units = pd.factorize(units)[0]
        sizes, counts = np.bincount(units), pd.DataFrame(labels).groupby(units).sum().to_numpy()
        rarity = np.argsort(np.argsort((counts > 0).sum(0), kind="stable"))
        rarest = np.where(counts > 0, rarity, len(rarity)).argmin(1)
        held, parts = np.zeros((len(shares), len(rarity))), np.zeros(len(sizes), int)
        for unit in np.lexsort((-sizes * rng.lognormal(0, 0.5, len(sizes)), rarity[rarest])):
            own = held[:, rarest[unit]]
            fullness = (own + counts[unit, rarest[unit]] / 2) / shares * (own > 0)
            parts[unit] = np.lexsort((held.sum(1), -shares, fullness))[0]
            held[parts[unit]] += counts[unit]
        return parts[units]


Strata = ByClass | ByFinding


def _absent(labels: pd.Series, rows: np.ndarray) -> list[str]:
    return sorted(set(labels.unique()) - set(labels[rows].unique()))


def _too_few(
    rows: pd.DataFrame, units: np.ndarray, layout: coverage.Layout, positive: str
) -> UserError:
    counts = pd.Series(units).groupby(rows["label"].to_numpy()).nunique()
    scarce = counts[counts < layout.filled]
    if positive in scarce:
        scarce = scarce[[positive]]
    named = counts.nsmallest(2) if scarce.empty else scarce
    kind = "patients (groups)" if (rows["group"] != "").any() else "distinct examples"
    remedies = ["Add more of that class", *["lower --folds"] * (layout.valid > 2)]
    remedies += ["set --test_fraction=0"] * layout.test
    return UserError(
        f"Class {some(named.index)} has too few {kind} to hold one out: it has {some(named)}, "
        f"and each of the split's {layout.filled} parts needs one. {', or '.join(remedies)}."
    )
