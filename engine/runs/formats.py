"""The formats of config.json and sweep.json. Every migration is here, and none rewrites a file."""

import contextlib
import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from engine.data import files
from engine.data.labels import findings
from engine.errors import UserError, some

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
    implied |= {"calibrate": False, "norm_group": 0}
    if not positive:
        implied["verdict"] = "mean"
    lineage = {"ancestors": [settings["pretrained"]] if settings["pretrained"] else []}
    unrecorded = {"changed": [], "read_as": 1, "labels_from": ""}
    return run | lineage | unrecorded | {"settings": settings | implied}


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


def labelled_as_stored(found: pd.DataFrame, stored: pd.DataFrame, source: str) -> pd.DataFrame:
    """A run of format 1 keeps its examples, labels and groups."""
    files.require_all(stored["id"], found["id"], source)
    located = found.drop(columns=["label", "group", findings.COLUMN], errors="ignore")
    origins = dict.fromkeys(("label_source", "group_source"), "the run's split.csv")
    return (
        stored[["id", "label", "group"]]
        .merge(located.drop_duplicates("id"))
        .assign(**origins, left_out="")
    )


def split_as_stored(index: pd.DataFrame, stored: pd.DataFrame, run: Path) -> pd.DataFrame:
    """A run of format 1 keeps its split.

    A training file that is no longer taken yields its place to a neighbour of its class, so that
    the checkpoint's step still falls where it did.
    """
    rows = pd.Series(pd.Index(index["id"]).get_indexer(stored["id"])).replace(-1, np.nan)
    # A TIFF may differ because it is now read right.
    now = index["digest"].to_numpy()[rows.fillna(0).astype(int)]
    differs = rows.notna() & (now != stored["digest"]) & ~stored["id"].str.match(r"(?i).*\.tiff?$")
    if differs.any():
        raise UserError(
            f"The content of {some(stored['id'][differs])} has changed since {run} began. "
            "Restore it to resume, or choose another --workdir."
        )
    alike = rows[stored["split"] == "train"].groupby(stored["label"])
    rows = rows.fillna(alike.ffill()).fillna(alike.bfill()).dropna().astype(int)
    return (
        index.assign(own_split=index["split"])
        .iloc[rows]
        .assign(split=stored["split"][rows.index].to_numpy())
    )
