"""The run folder's description of itself, and the rules that keep a run from being overwritten."""

import contextlib
import dataclasses
import importlib.metadata
import io
import json
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pandas as pd

from engine import storage
from engine.config import MACHINE, SETTINGS, Config, names_in
from engine.errors import UserError, some
from engine.evaluation import summary
from engine.evaluation.predictions import Decision

FORMAT = 1
_SPLIT_COLUMNS = ["id", "label", "group", "split"]
# Data and config files may move. The data's content is compared instead.
_MAY_CHANGE = {*names_in(MACHINE), "config", "data", "workdir", "download"}


@dataclass(frozen=True)
class Run:
    """What config.json holds."""

    config: Config
    classes: tuple[str, ...]
    positive_class: str
    features: tuple[str, ...]
    split_method: str
    own_model: bool

    @property
    def path(self) -> Path:
        return Path(self.config.workdir)

    @property
    def metrics(self) -> dict[str, Any]:
        """The validation scores, or nothing while the run is unfinished."""
        path = self.path / "metrics.json"
        return _read_json(path) if path.exists() else {}

    @property
    def decision(self) -> Decision:
        return Decision(self.classes, self.positive_class, self.metrics.get("threshold"))

    def examples(self) -> pd.DataFrame:
        """split.csv, with a digest of each example's content."""
        return storage.read_csv(self.path / "split.csv").assign(
            digest=np.load(self.path / "digests.npy")
        )

    def predictions(self) -> pd.DataFrame:
        if not self.metrics:
            raise UserError(f"{self.path} is unfinished. Resume it by running its command again.")
        return storage.read_csv(self.path / "predictions.csv")


def read(path: Path) -> Run:
    if not (path / "config.json").is_file():
        raise UserError(f"{path} is not a run folder: it has no config.json. Check --workdir.")
    stored = _read_json(path / "config.json")
    try:
        if stored["format"] > FORMAT:
            raise UserError(f"{path} was written by a newer patchjet. Upgrade to read it.")
        config = Config().replace(**stored["settings"] | {"workdir": str(path)})
        return Run(
            config,
            tuple(stored["classes"]),
            stored["positive_class"],
            tuple(stored["features"]),
            stored["split_method"],
            stored["own_model"],
        )
    except (KeyError, TypeError) as error:
        raise UserError(f"{path / 'config.json'} is not patchjet's: it lacks {error}.") from None


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None


@contextlib.contextmanager
def claimed(path: Path, marker: str | None = "config.json") -> Iterator[None]:
    """Holds the folder for this job. It must be new, empty, or have the `marker` file."""
    if path.is_file():
        raise UserError(f"{path} is a file. Give a folder as --workdir.")
    if not (marker and (path / marker).exists()) and any(path.glob("[!.]*")):
        raise UserError(f"{path} already holds files. Choose a new --workdir.")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            f"Another job is using {path}. Wait for it, or choose another --workdir."
        ) from None
    with lock:
        yield


def begin(run: Run, examples: pd.DataFrame) -> None:
    """Describes a new run, or checks that an existing one is this very run."""
    if (run.path / "config.json").exists():
        require_same_settings(read(run.path).config, run.config)
        if (run.path / "digests.npy").exists():
            _require_same_data(read(run.path), run, examples)
            return
    described = dataclasses.asdict(run)
    settings = described.pop("config")
    storage.write_json(
        run.path / "config.json",
        {"format": FORMAT, **described, "settings": settings, "versions": _versions()},
    )
    storage.write_csv(run.path / "split.csv", examples[_SPLIT_COLUMNS])
    digests = io.BytesIO()
    np.save(digests, examples["digest"].to_numpy(np.uint64))
    with storage.replacing(run.path / "digests.npy") as partial:
        partial.write_bytes(digests.getvalue())


def require_same_settings(stored: Config, given: Config) -> None:
    differences = [
        f"--{name} was {getattr(stored, name)!r} and is now {getattr(given, name)!r}"
        for name in SETTINGS
        if name not in _MAY_CHANGE and getattr(stored, name) != getattr(given, name)
    ]
    if differences:
        raise UserError(
            f"{stored.workdir} holds a run with other settings: {some(differences, 4)}. "
            "Use its settings to resume it, or choose another --workdir."
        )


def _require_same_data(stored: Run, run: Run, examples: pd.DataFrame) -> None:
    before, now = stored.examples().set_index("id"), examples.set_index("id")
    both = before.index.intersection(now.index)
    changes = {
        "gone": before.index.difference(now.index),
        "new": now.index.difference(before.index),
    }
    for column in ("digest", "label", "group", "split"):
        differs = before.loc[both, column].to_numpy() != now.loc[both, column].to_numpy()
        changes[f"with another {column.replace('digest', 'content')}"] = both[differs]
    found = [f"{len(ids):,} {how} ({some(ids, 2)})" for how, ids in changes.items() if len(ids)]
    if stored.features != run.features:
        found.insert(0, "other feature columns")
    if found or not before.index.equals(now.index):
        raise UserError(
            f"The examples have changed since {run.path} began: "
            f"{'; '.join(found[:2]) or 'another order'}. "
            "Restore them to resume, or choose another --workdir."
        )


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("patchjet", "jax", "flax", "optax", "orbax-checkpoint", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def members(path: Path) -> list[Run]:
    """The run itself, or the folds and seeds of a sweep's best setting."""
    if not (path / "sweep.json").exists():
        return [read(path)]
    best = _read_json(path / "sweep.json").get("best")
    if not best:
        raise UserError(
            f"The sweep in {path} is unfinished. Resume it by running its command again."
        )
    return [read(path / "runs" / Path(name).name) for name in best]


def shared_decision(runs: Sequence[Run]) -> Decision:
    thresholds = [run.decision.threshold for run in runs if run.decision.threshold is not None]
    return dataclasses.replace(
        runs[0].decision, threshold=float(np.mean(thresholds)) if thresholds else None
    )


def held_out(runs: Sequence[Run]) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The predictions that these runs stored, and how their examples were chosen."""
    table = summary.held_out([run.predictions() for run in runs], shared_decision(runs))
    about = {
        name: runs[0].metrics[name]
        for name in ("split", "split_method", "chosen_on_this_split", "skipped")
    }
    if len(runs) > 1:
        about["split_method"] = (
            f"held out in {len(runs)} runs, the first being {runs[0].split_method}"
        )
    return table, about
