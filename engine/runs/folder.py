"""A run folder: its description of itself, its examples, and what it and its ancestors saw."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from engine import storage
from engine.errors import UserError, some
from engine.evaluation.calibration import Calibration
from engine.evaluation.exposure import SHARED_GROUP, TRAINED_ON, Exposure
from engine.evaluation.predictions import Decision
from engine.evaluation.scored import DESCRIPTION, Scored
from engine.runs import formats
from engine.targets import KINDS, OneClass, Targets


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("patchjet", "jax", "flax", "optax", "orbax-checkpoint", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


@dataclass(frozen=True)
class Run:
    """Apart from `path`, the fields are those of config.json."""

    path: Path
    classes: Sequence[str]
    positive_class: str
    features: Sequence[str]
    split_method: str
    labels_from: str
    own_model: bool
    ancestors: Sequence[str]  # what it was started from, the parent first
    read_as: int  # the format by whose rules its examples and labels were found
    changed: Sequence[str]  # the settings that were not the recipe's
    settings: dict[str, Any]
    origin: dict[str, Any] | None = None  # the published weights that it descends from
    task: str = OneClass.task  # the kind of its targets
    hooks: dict[str, str] = field(default_factory=dict)  # a digest of each one that it trains with
    versions: dict[str, str] = field(default_factory=_versions)

    @property
    def metrics(self) -> dict[str, Any]:
        """The validation scores, or nothing while the run is unfinished."""
        path = self.path / "metrics.json"
        return formats.read_json(path, "threshold", "auc", "skipped") if path.exists() else {}

    @property
    def targets(self) -> Targets:
        with formats.naming_damage(self.path / "config.json"):
            return KINDS[self.task](tuple(self.classes))

    @property
    def decision(self) -> Decision:
        with formats.naming_damage(self.path / "metrics.json"):
            return self.decision_in(self.metrics)

    def decision_in(self, stored: dict[str, Any]) -> Decision:
        """With the threshold and calibration that a run or a sweep stored."""
        plain = self.targets.decision(self.positive_class)
        plain = replace(plain, calibration=Calibration.stored(stored.get("calibration")))
        threshold = stored.get("threshold")
        return plain if threshold == plain.cut else replace(plain, threshold=threshold)

    @property
    def verdict(self) -> str:
        """The rule over tiles; "auto" if there is none."""
        return self.metrics.get("verdict", self.settings["verdict"])

    def examples(self) -> pd.DataFrame:
        """split.csv, with two hashes of each example's content."""
        examples = self._table("split.csv", DESCRIPTION)
        for column in ("digest", "fingerprint"):
            path = self.path / f"{column}s.npy"
            with formats.naming_damage(path):
                known = column == "digest" or path.exists()
                examples[column] = np.load(path) if known else examples["digest"]
                if not examples[column].all():
                    raise ValueError("it holds zeros")
        return examples

    def predictions(self) -> pd.DataFrame:
        if not self.metrics:
            raise UserError(f"{self.path} is unfinished. Resume it by running its command again.")
        columns = [*DESCRIPTION, "prediction", *self.decision.columns]
        return self._table("predictions.csv", columns, self.metrics["examples"])

    def history(self) -> pd.DataFrame:
        return self._table("history.csv", ["epoch"])

    def _table(self, name: str, columns: list[str], rows: int | None = None) -> pd.DataFrame:
        with formats.naming_damage(self.path / name):
            table = storage.read_csv(self.path / name)
            if table[columns].isna().any(axis=None) or rows not in (None, len(table)):
                raise ValueError("it is cut short")
        return table

    def exposure(self, choices: Sequence[str] = (), children: Sequence[Path] = ()) -> Exposure:
        """`choices` are those made on its validation split from outside, as by a sweep."""
        made = self.metrics.get("choices", self.metrics.get("chosen_on_this_split", []))
        return Exposure.of(self.examples(), [*made, *choices]) | self.inherited(children)

    def inherited(self, children: Sequence[Path] = ()) -> Exposure:
        """What its ancestors saw: as recorded, or else from the parent itself, if it is there."""
        source = self.settings["pretrained"] or self.settings.get("encoder", "")
        path, parent = self.path / "ancestors.npz", Path(source)
        if path.exists():
            with formats.naming_damage(path), np.load(path) as stored:
                return Exposure(dict(stored))
        line = [*children, self.path.resolve()]
        if not (self.ancestors and can_be_parent(parent)) or parent.resolve() in line:
            return Exposure()
        seen = read(parent).exposure(children=line).seen
        earlier = "an earlier run's epoch"  # of all its choices, only this one is in the weights
        kept = Exposure({n: seen[n] for n in (TRAINED_ON, SHARED_GROUP, earlier) if n in seen})
        return kept | Exposure({earlier: seen["the epoch"]} if "the epoch" in seen else {})

    def held_out(self) -> dict[str, Scored]:
        """The predictions that training stored, by rule over tiles and before calibration."""
        table, decision, path = self.predictions(), self.decision, self.path / "verdicts.npz"
        examples = table[["id"]].merge(self.examples()).assign(label_source=self.labels_from)
        about = (self.exposure(), "valid", self.split_method, self.metrics["skipped"])
        by_rule = {self.verdict: table[decision.columns].to_numpy()}
        if path.exists() or decision.calibration:
            with formats.naming_damage(path), np.load(path) as stored:
                by_rule = dict(stored)
        return {rule: Scored.of(examples, p, decision, *about) for rule, p in by_rule.items()}


def is_run(path: Path) -> bool:
    return (path / "config.json").is_file()


def can_be_parent(path: Path) -> bool:
    """Whether --pretrained names a run. A published model's folder has a config.json too."""
    return is_run(path) and b'"own_model"' in (path / "config.json").read_bytes()


def read(path: Path) -> Run:
    if not is_run(path):
        raise UserError(f"{path} is not a run folder: it has no config.json. Check --workdir.")
    stored = formats.run(path)
    with formats.naming_damage(path / "config.json"):
        return Run(path, **stored | {"settings": stored["settings"] | {"workdir": str(path)}})


def begun(path: Path) -> Run | None:
    """The run that is there to be resumed, if any."""
    run = read(path) if is_run(path) else None
    return run if (path / "digests.npy").exists() or (path / "checkpoints").exists() else None


def begin(run: Run, examples: pd.DataFrame) -> None:
    described = dataclasses.asdict(run)
    del described["path"]
    storage.write_json(run.path / "config.json", {"format": formats.FORMAT, **described})
    storage.write_csv(run.path / "split.csv", examples[DESCRIPTION])
    (run.path / "ancestors.npz").unlink(missing_ok=True)
    if inherited := run.inherited().seen:
        write_arrays(run.path / "ancestors.npz", inherited)
    for column in ("fingerprint", "digest"):  # the last marks the run as begun
        with storage.replacing(run.path / f"{column}s.npy") as partial, partial.open("wb") as file:
            np.save(file, examples[column].to_numpy(np.uint64))


def write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    with storage.replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def with_its_split(run: Run, index: pd.DataFrame) -> pd.DataFrame:
    """These examples, each in the split that the run has it in."""
    own, hashes = run.examples(), ["digest", "fingerprint"]
    rows = pd.Index(own["id"]).get_indexer(index["id"])
    same = (own[hashes].to_numpy()[rows] == index[hashes].to_numpy(np.uint64)).any(axis=1)
    if len(strangers := index["id"][(rows < 0) | ~same]):
        raise UserError(
            f"The split of {run.path} cannot be kept: {len(strangers):,} examples are new or have "
            f"changed ({some(strangers, 2)}). Start from it with --pretrained alone."
        )
    kept = index.assign(own_split=index["split"], split=own["split"].to_numpy()[rows])
    if not {"train", "valid"} <= set(kept["split"]):
        raise UserError(f"Too few of the examples of {run.path} are left to keep its split.")
    return kept


def require_same_examples(run: Run, examples: pd.DataFrame, features: Sequence[str]) -> None:
    before, now = run.examples().set_index("id"), examples.set_index("id")
    both = before.index.intersection(now.index)
    changes = {
        "gone": before.index.difference(now.index),
        "new": now.index.difference(before.index),
    }
    for column in ("digest", "label", "group", "split"):
        differs = before.loc[both, column].to_numpy() != now.loc[both, column].to_numpy()
        changes[f"with another {column.replace('digest', 'content')}"] = both[differs]
    found = [f"{len(ids):,} {how} ({some(ids, 2)})" for how, ids in changes.items() if len(ids)]
    if tuple(run.features) != tuple(features):
        found.insert(0, "other feature columns")
    if found or not before.index.equals(now.index):
        raise UserError(
            f"The examples have changed since {run.path} began: "
            f"{'; '.join(found[:2]) or 'another order'}. "
            "Restore them to resume, or choose another --workdir."
        )
