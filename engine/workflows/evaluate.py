"""Scoring a trained model on held-out or new data, alone or against another."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from engine import assembly, recipes, storage
from engine.data import dataset, files
from engine.data.labels import amendments, patients
from engine.errors import UserError, some
from engine.evaluation import metrics
from engine.evaluation.exposure import Exposure
from engine.evaluation.scored import Scored, cautions, pooled
from engine.inputs.kind import Judge
from engine.progress import Note, Progress, quiet
from engine.reports import documents
from engine.runs import outputs
from engine.runs.formats import FORMAT
from engine.workflows.predict import NO_VERDICT, Model, load

SPLITS = ("train", "valid", "test", "all")
_SAMPLED = 5  # files, whose content tells the run's own data from other data of the same names
_EARLIER = {  # how this job's own files begin
    "metrics.json": r'\{\s*"examples"',
    "predictions.csv": "id,label,group,split,prediction,p_",
    "skipped.csv": "id,problem",
    "report.html": "",
}


@dataclass(frozen=True)
class Evaluated:
    scored: Scored
    examples: pd.DataFrame | None  # with their locations and hashes, if the data was read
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
    for name, earlier in _EARLIER.items() if output else ():
        outputs.require_replaceable(Path(output, name), earlier)
    model = load(workdir, report=changes.pop("report", True), **changes)
    ours = _evaluated(model, str(data), split, progress)
    scores = ours.scored.scores()
    for sentence in cautions(scores):
        progress(Note(sentence))
    if compare:
        theirs = _evaluated(rival := load(compare, **changes), str(data), split, progress)
        difference = _difference(ours, theirs, by_content=model.features == rival.features)
        scores["compared"] = {"with": str(compare), **difference}
        for sentence in cautions(scores["compared"]):
            progress(Note(f"For {compare}: {sentence}"))
    name = ours.scored.split
    if data:
        name += f"-{Path(data).stem}-{xxhash.xxh32_hexdigest(os.fsencode(os.path.abspath(data)))}"
    folder = Path(output or Path(workdir) / "evaluations" / name)
    try:
        _write(folder, model, ours, scores, progress)
    except OSError as error:
        if output:
            raise
        progress(Note(f"Nothing was saved to {folder} ({error.strerror}). Use --output."))
    return scores


def _evaluated(model: Model, data: str, split: str, progress: Progress) -> Evaluated:
    trained = recipes.of(model.runs[0])
    source = data or trained.data
    if not data:  # the resolution given in training holds for the run's own images only
        microns = model.config.image_microns_per_pixel or trained.image_microns_per_pixel
        model.config = model.config.replace(image_microns_per_pixel=microns)
        if source and not source.startswith("tfds:") and not Path(source).exists():
            if split not in ("", "valid"):
                raise UserError(f"The run's data is no longer at {source}. Give it as --data.")
            progress(Note("The data is gone, so these are the predictions that training stored."))
            return Evaluated(model.stored.held_out().under(model.decision), None, pd.DataFrame())
    found = _find(model, source, bool(data))
    for why in (amendments.ABSENT_FILES, amendments.DROPPED):
        if count := (found["left_out"] == why).sum():
            progress(Note(f"Left out, {why}: {count:,}."))
    has_splits = found["split"].isin(["valid", "test"]).any() and found["split"].nunique() > 1
    if split == "all" or (data and not split and not has_splits):
        parts = [(range(len(model.runs)), found)]
        return _scored(model, parts, "all", f"all of {source}", progress)
    own_ids = _ids_in_run(model, found, trusted=not data)
    if own_ids is None:
        split = split or ("valid" if (found["split"] == "valid").any() else "test")
        parts = [(range(len(model.runs)), found[found["split"] == split])]
        return _scored(model, parts, split, f"the {split} split of {source}", progress)
    # Each example is scored only by those runs of a sweep that have it in this split.
    split, alike = split or "valid", dict[bytes, tuple[list[int], pd.DataFrame]]()
    for number, run in enumerate(model.runs):
        own = run.examples()
        wanted = own["id"][own["split"] == split]
        files.require_all(wanted, own_ids, source)
        rows, found = files.among(own_ids, wanted), patients.as_in_run(found, own_ids, own)
        alike.setdefault(rows.tobytes(), ([], found[rows].assign(split=split)))[0].append(number)
    method = model.runs[0].split_method if split == "valid" else f"the run's {split} split"
    return _scored(model, list(alike.values()), split, method, progress)


def _find(model: Model, source: str, named: bool) -> pd.DataFrame:
    """With the labels that the data has now, in the model's spelling."""
    config, run = model.config.replace(data=source), model.runs[0]
    older = not named and run.read_as < FORMAT  # whose own data today's rules may read otherwise
    try:
        found = recipes.find(config, strict=config.classes != recipes.of(run).classes)
        found = model.decision.adopted(model.inputs(source).completed(found))
        if not older or set(found["label"].unique()) - {""} == set(model.classes):
            return found
    except UserError:
        if not older:
            raise
    return assembly.find(config, run)[0]


def _ids_in_run(model: Model, found: pd.DataFrame, trusted: bool) -> pd.Series | None:
    """The id by which the run knows each row, or None if this is other data."""
    own = model.runs[0].examples()
    if (by_content := model.inputs().recognised(found, own)) is not None:
        return by_content
    if trusted:
        return found["id"]
    if not files.among(own["id"], found["id"]).all():
        return None
    sample = own.sample(min(_SAMPLED, len(own)), random_state=0)
    judge = Judge(model.scorer, model.decision, quiet)
    facts = model.inputs().score(sample[["id"]].merge(found, on="id"), judge)[1]
    hashes = ["digest", "fingerprint"]
    same = (facts[hashes].to_numpy() == sample[hashes].to_numpy()).any(axis=1)
    return found["id"] if same.mean() > 0.5 else None


def _scored(
    model: Model, parts: list[tuple[Any, pd.DataFrame]], split: str, method: str, progress: Progress
) -> Evaluated:
    """`parts` has the numbers of some of the model's runs, and the examples for them."""
    scored, kept, lost = [], [], []
    for members, examples in parts:
        examples = examples[examples["label"] != ""].reset_index(drop=True)
        if examples.empty:
            raise UserError(f"Nothing in {method} has a label. Try another --split, or `predict`.")
        model.decision.numbers(examples["label"])  # an unknown class fails before the slow part
        scorer = replace(model.scorer, members=[model.scorer.members[n] for n in members])
        judge = Judge(scorer, model.decision, progress)
        probabilities, facts = model.inputs().score(examples, judge)
        examples, usable = examples.join(facts), (facts["problem"] == "").to_numpy()
        lost.append(examples.loc[~usable, ["id", "problem"]])
        dataset.tolerate(lost[-1], int(usable.sum()), progress)
        if np.isnan(probabilities[usable]).any():
            raise UserError(NO_VERDICT)
        kept.append(patients.grouped(examples[usable], model.inputs().source.reading, progress))
        exposure = Exposure()
        for number in members:
            exposure |= model.runs[number].exposure(model.stored.choices)
        about = (model.decision, exposure, split, method)
        scored.append(Scored.of(kept[-1], probabilities[usable], *about))
    skipped = pd.concat(lost).drop_duplicates("id")
    whole = replace(pooled(scored), skipped=len(skipped))
    return Evaluated(whole, pd.concat(kept).drop_duplicates("id"), skipped)


def _difference(ours: Evaluated, theirs: Evaluated, by_content: bool) -> dict[str, Any]:
    first, second = ours.scored, theirs.scored
    one, other = first.table[["id", "label"]], second.table[["id", "label"]]
    if by_content and ours.examples is not None and theirs.examples is not None:
        one, other = (e[["id", "label", "fingerprint"]] for e in (ours.examples, theirs.examples))
    same = len(one) == len(other) == len(one.merge(other))
    if first.decision.classes != second.decision.classes or not same:
        raise UserError(
            "The two runs must have the same classes and examples to be compared. "
            "Train them with one --split_seed, or give both the same --data."
        )
    aligned = first.table[["id"]].merge(second.table, on="id")
    differences = metrics.compare([first.table, aligned], [first.decision, second.decision])
    return differences | second.provenance()


def _write(
    folder: Path, model: Model, result: Evaluated, scores: dict[str, Any], progress: Progress
) -> None:
    storage.write_csv(folder / "predictions.csv", result.scored.table)
    storage.write_json(folder / "metrics.json", scores)
    (folder / "skipped.csv").unlink(missing_ok=True)
    if len(result.skipped):
        storage.write_csv(folder / "skipped.csv", result.skipped)
    if model.config.report:
        run, results = (
            model.runs[0],
            (result.scored, scores, model.inputs().gallery(result.examples)),
        )
        documents.of_run(folder, run, results, model.scorer.model, recipes.command(run), progress)
    progress(Note(f"Predictions and scores are in {folder}."))
