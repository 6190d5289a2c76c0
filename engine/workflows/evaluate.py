"""Scoring a trained model on held-out or new data, alone or against another."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from engine import storage
from engine.data import dataset, files, sources
from engine.data.pixels import decode
from engine.errors import UserError, some
from engine.evaluation import metrics
from engine.progress import Note, Progress, quiet
from engine.workflows import publish, recipes, run_folder
from engine.workflows.model import Model, load

SPLITS = ("train", "valid", "test", "all")
_DESCRIPTION = ["id", "label", "group", "split"]


@dataclass(frozen=True)
class Scored:
    table: pd.DataFrame
    about: dict[str, Any]  # how the examples were chosen
    examples: pd.DataFrame | None  # with their locations, if the data was read
    skipped: pd.DataFrame


def evaluate(
    workdir: str | os.PathLike,
    *,
    data: str | os.PathLike = "",
    split: str = "",
    compare: str | os.PathLike = "",
    output: str | os.PathLike = "",
    progress: Progress = quiet,
    **changes: Any,
) -> dict[str, Any]:
    """The scores. They go to `output` too, with the predictions and a report.

    Without `data` and `split` this is the run's validation split. `compare` is a second run.
    """
    if split and split not in SPLITS:
        raise UserError(f"--split cannot be {split}. Choose from {some(SPLITS, 4)}.")
    model = load(workdir, report=changes.pop("report", True), **changes)
    scored = _score(model, str(data), split, progress)
    scores = metrics.score(scored.table, model.decision) | scored.about
    if compare:
        other = load(compare, **changes)
        theirs = _score(other, str(data), split, progress).table
        scores["compared"] = {"with": str(compare)} | _difference(
            scored.table, theirs, model, other
        )
    name = scored.about["split"]
    if data:
        name += f"-{Path(data).stem}-{xxhash.xxh32_hexdigest(os.fsencode(os.path.abspath(data)))}"
    folder = Path(output or Path(workdir) / "evaluations" / name)
    if (folder / "config.json").exists():
        raise UserError(
            f"{folder} holds a run, whose scores would be lost. Choose another --output."
        )
    try:
        _write(folder, model, scored, scores, progress)
    except OSError as error:
        if output:
            raise
        progress(Note(f"Nothing was saved to {folder} ({error.strerror}). Use --output."))
    return scores


def _score(model: Model, data: str, split: str, progress: Progress) -> Scored:
    run = model.runs[0]
    own = run.examples()
    source = data or run.config.data
    if not data:  # the resolution given in training holds for the run's own images only
        microns = model.config.image_microns_per_pixel or run.config.image_microns_per_pixel
        model.config = model.config.replace(image_microns_per_pixel=microns)
    if not data and split in ("", "valid"):
        shared = all(member.examples()["split"].equals(own["split"]) for member in model.runs)
        if not shared or not _reachable(source):
            return _from_stored(model, progress)
    if not data and not _reachable(source):
        raise UserError(f"The run's data is no longer at {source}. Say where it is with --data.")
    found = recipes.find(model.config.replace(data=source))
    found = found[found["label"] != ""]
    if found.empty:
        raise UserError(f"Nothing in {source} has a label. Use `predict` for unlabelled data.")
    has_splits = found["split"].isin(["valid", "test"]).any() and found["split"].nunique() > 1
    is_own = not data or files.among(own["id"], found["id"]).all()
    if not split:
        validated = is_own or (found["split"] == "valid").any()
        split = "all" if data and not has_splits else "valid" if validated else "test"
    if is_own and split != "all":
        chosen = own.loc[own["split"] == split, _DESCRIPTION]
        if len(gone := chosen["id"][~files.among(chosen["id"], found["id"])]):
            raise UserError(f"{len(gone):,} examples of the run are not in {source}: {some(gone)}.")
        examples = chosen.merge(found.drop(columns=_DESCRIPTION[1:]), on="id")
        method = run.split_method if split == "valid" else f"the run's {split} split"
    else:
        examples = found if split == "all" else found[found["split"] == split]
        method = f"all of {source}" if split == "all" else f"the {split} split of {source}"
    if examples.empty:
        raise UserError(f"There are no labelled {split} examples in {source}. Try another --split.")
    return _run_model(model, examples.reset_index(drop=True), split, method, progress)


def _reachable(data: str) -> bool:
    """Data sets that need no --data are always at hand."""
    return not data or data.startswith("tfds:") or Path(data).exists()


def _run_model(
    model: Model, examples: pd.DataFrame, split: str, method: str, progress: Progress
) -> Scored:
    model.decision.numbers(examples["label"])  # an unknown class fails before the slow part
    problems: dict[int, str] = {}
    if model.features:
        if lacking := [name for name in model.features if sources.FEATURE + name not in examples]:
            raise UserError(f"The table lacks the feature {some(lacking)}.")
        values = sources.feature_values(examples, model.features)
        probabilities, digests = (
            model.probabilities([values], len(values)),
            decode.digests_of(values),
        )
    else:
        probabilities, digests, problems = model.score_files(examples, progress)
    skipped = pd.DataFrame(
        {"id": examples["id"][list(problems)], "problem": list(problems.values())}
    )
    dataset.tolerate(skipped, len(examples) - len(skipped), progress)
    kept = ~np.isnan(probabilities[:, 0])
    known = pd.concat([run.examples() for run in model.runs])
    trained_on = int(np.isin(digests[kept], known["digest"][known["split"] == "train"]).sum())
    if trained_on:
        progress(Note(f"{trained_on:,} of these were trained on, which flatters the scores."))
    chosen = (
        model.runs[0].metrics.get("chosen_on_this_split", [])
        if method == model.runs[0].split_method
        else []
    )
    about = {"split": split, "split_method": method, "chosen_on_this_split": chosen}
    about |= {"skipped": len(skipped), "trained_on": trained_on}
    table = model.decision.table(examples.loc[kept, _DESCRIPTION], probabilities[kept])
    return Scored(table, about, examples[kept], skipped)


def _from_stored(model: Model, progress: Progress) -> Scored:
    """Each example as the runs that held it out predicted it. Needs no data."""
    progress(Note("Scoring the held-out predictions that training stored."))
    table, about = run_folder.held_out(model.runs)
    return Scored(table, about, None, pd.DataFrame())


def _difference(
    ours: pd.DataFrame, theirs: pd.DataFrame, model: Model, other: Model
) -> dict[str, Any]:
    if model.classes != other.classes or set(ours["id"]) != set(theirs["id"]):
        raise UserError(
            "The two runs must have the same classes and examples to be compared. "
            "Train them with one --split_seed, or give both the same --data."
        )
    aligned = theirs.set_index("id").loc[ours["id"]].reset_index()
    return metrics.compare([ours, aligned], [model.decision, other.decision])


def _write(
    folder: Path, model: Model, scored: Scored, scores: dict[str, Any], progress: Progress
) -> None:
    storage.write_csv(folder / "predictions.csv", scored.table)
    storage.write_json(folder / "metrics.json", scores)
    if len(scored.skipped):
        storage.write_csv(folder / "skipped.csv", scored.skipped)
    if model.config.report:
        publish.run_report(
            folder, model.runs[0], scored.table, scores, scored.examples, model.network, progress
        )
    progress(Note(f"Predictions and scores are in {folder}."))
