"""The formats of config.json and sweep.json. Every migration is here, and none rewrites a file."""

import contextlib
import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from engine.errors import UserError

FORMAT = 2
Content = dict[str, Any]


@contextlib.contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Copy the run again.") from None
    except (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise UserError(f"{path} is damaged, or not patchjet's: {cause}.") from None


def read_json(path: Path, *required: str) -> Content:
    with naming_damage(path):
        content = dict(json.loads(path.read_text(encoding="utf-8")))
        return content | {key: content[key] for key in required}


def run(folder: Path) -> Content:
    return _migrated(folder / "config.json", [_run_from_1])


def sweep(folder: Path) -> Content:
    return _migrated(folder / "sweep.json", [_sweep_from_1])


def _migrated(path: Path, steps: list[Callable[[Content, Path], Content]]) -> Content:
    content = read_json(path)
    with naming_damage(path):
        stored = content.pop("format")
        if stored > FORMAT:
            raise UserError(f"{path.parent} was written by a newer patchjet. Upgrade to read it.")
        for step in steps[stored - 1 :]:
            content = step(content, path.parent)
    return content


def _run_from_1(run: Content, folder: Path) -> Content:
    """Spells out what format 1 did without being told."""
    settings, positive = run["settings"], run["positive_class"]
    implied = {"positive_class": positive, "stride": settings["image_size"], "skip_edges": True}
    if not positive:
        implied["verdict"] = "mean"
    return run | {
        "settings": settings | implied,
        "changed": [],
        "read_as": 1,
        "ancestors": [settings["pretrained"]] if settings["pretrained"] else [],
        "labels_from": "",
    }


def _sweep_from_1(sweep: Content, folder: Path) -> Content:
    """Its threshold was the mean of its runs'."""
    best = [folder / "runs" / Path(name).name for name in sweep.get("best", [])]
    thresholds = [read_json(path / "metrics.json")["threshold"] for path in best]
    tried = len(list(folder.glob("runs/*/config.json")))
    return sweep | {
        "threshold": fmean(thresholds) if best and None not in thresholds else None,
        "verdict": run(best[0])["settings"]["verdict"] if best else "",
        "choices": ["the setting"] * (tried > len(best)),
    }
