"""Scoring a trained model on held-out or new data, alone or against another."""

import dataclasses
import os
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from engine import storage
from engine.data import dataset, files
from engine.data.pixels import decode
from engine.data.sources import tabular
from engine.errors import UserError, some
from engine.evaluation import metrics
from engine.evaluation.exposure import Exposure
from engine.evaluation.scored import DESCRIPTION, Scored, cautions, pooled
from engine.progress import Note, Progress, quiet
from engine.runs import outputs
from engine.runs.formats import FORMAT
from engine.workflows import loading, publish, recipes
from engine.workflows.model import NO_VERDICT, Model, load
from engine.workflows.study import origin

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
        theirs = _evaluated(load(compare, **changes), str(data), split, progress)
        scores["compared"] = {"with": str(compare), **_difference(ours, theirs)}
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
    has_splits = found["split"].isin(["valid", "test"]).any() and found["split"].nunique() > 1
    if split == "all" or (data and not split and not has_splits):
        return _run_model(
            model, [(range(len(model.runs)), found)], "all", f"all of {source}", progress
        )
    own_ids = _ids_in_run(model, found, trusted=not data)
    if own_ids is None:
        split = split or ("valid" if (found["split"] == "valid").any() else "test")
        parts = [(range(len(model.runs)), found[found["split"] == split])]
        return _run_model(model, parts, split, f"the {split} split of {source}", progress)
    # Each example is scored only by those runs of a sweep that have it in this split.
    split, alike = split or "valid", dict[bytes, tuple[list[int], pd.DataFrame]]()
    for number, run in enumerate(model.runs):
        own = run.examples()
        wanted = own["id"][own["split"] == split]
        loading.require_all(wanted, own_ids.to_frame("id"), source)
        rows = files.among(own_ids, wanted)
        alike.setdefault(rows.tobytes(), ([], found[rows].assign(split=split)))[0].append(number)
    method = model.runs[0].split_method if split == "valid" else f"the run's {split} split"
    return _run_model(model, list(alike.values()), split, method, progress)


def _find(model: Model, source: str, named: bool) -> pd.DataFrame:
    """With the labels that the data has now, in the model's spelling."""
    config, run = model.config.replace(data=source), model.runs[0]
    spelling = {unicodedata.normalize("NFC", name).casefold(): name for name in model.classes}
    older = not named and run.read_as < FORMAT  # whose own data today's rules may read otherwise
    try:
        found = loading.with_features(recipes.find(config), config, run)
        respelled = {
            label: spelling.get(unicodedata.normalize("NFC", label).casefold(), label)
            for label in set(found["label"].unique()) - set(model.classes)
        }
        found["label"] = found["label"].replace(respelled)
        if not older or set(found["label"].unique()) - {""} == set(model.classes):
            return found
    except UserError:
        if not older:
            raise
    return loading.find(config, run)


def _ids_in_run(model: Model, found: pd.DataFrame, trusted: bool) -> pd.Series | None:
    """The id by which the run knows each row, or None if this is other data."""
    own = model.runs[0].examples()
    if model.features:  # rows without ids may have changed places
        digests = decode.digests_of(tabular.values(found, model.features))
        ours, theirs = (
            pd.MultiIndex.from_arrays([d, d.groupby(d).cumcount()])  # equal rows pair off in order
            for d in (own["digest"], pd.Series(digests))
        )
        if ours.isin(theirs).all():
            return own["id"].set_axis(ours).reindex(theirs, fill_value="").set_axis(found.index)
    if trusted:
        return found["id"]
    if not files.among(own["id"], found["id"]).all():
        return None
    sample = own.sample(min(_SAMPLED, len(own)), random_state=0)
    facts = model.score(sample[["id"]].merge(found, on="id"), quiet)[1]
    hashes = ["digest", "fingerprint"]
    same = (facts[hashes].to_numpy() == sample[hashes].to_numpy()).any(axis=1)
    return found["id"] if same.mean() > 0.5 else None


def _run_model(
    model: Model, parts: list[tuple[Any, pd.DataFrame]], split: str, method: str, progress: Progress
) -> Evaluated:
    """`parts` has the numbers of some of the model's runs, and the examples for them."""
    scored, kept, lost = [], [], []
    for members, examples in parts:
        examples = examples[examples["label"] != ""].reset_index(drop=True)
        if examples.empty:
            raise UserError(
                f"Nothing in {method} has a label. Try another --split, or use `predict`."
            )
        model.decision.numbers(examples["label"])  # an unknown class fails before the slow part
        probabilities, facts = model.only(members).score(examples, progress)
        examples, usable = examples.join(facts), (facts["problem"] == "").to_numpy()
        lost.append(examples.loc[~usable, ["id", "problem"]])
        dataset.tolerate(lost[-1], int(usable.sum()), progress)
        if np.isnan(probabilities[usable]).any():
            raise UserError(NO_VERDICT)
        kept.append(examples[usable])
        exposure = Exposure()
        for number in members:
            exposure |= model.runs[number].exposure(model.stored.choices)
        table = model.decision.table(kept[-1][DESCRIPTION], probabilities[usable])
        about = (split, method, origin(kept[-1], "label"), 0)
        scored.append(Scored(table, model.decision, exposure.marks(kept[-1]), *about))
    skipped = pd.concat(lost).drop_duplicates("id")
    whole = dataclasses.replace(pooled(scored), skipped=len(skipped))
    return Evaluated(whole, pd.concat(kept).drop_duplicates("id"), skipped)


def _difference(ours: Evaluated, theirs: Evaluated) -> dict[str, Any]:
    first, second = ours.scored, theirs.scored
    pairs = [(first.table[["id", "label"]], second.table[["id", "label"]])]
    if ours.examples is not None and theirs.examples is not None and "kind" in ours.examples:
        pairs.append(
            tuple(e.filter(["id", "fingerprint"]) for e in (ours.examples, theirs.examples))
        )
    if first.decision.classes != second.decision.classes or any(
        not len(one) == len(other) == len(one.merge(other)) for one, other in pairs
    ):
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
        run, examples = model.runs[0], result.examples
        publish.run_report(
            folder, run, model.config, result.scored, scores, examples, model.network, progress
        )
    progress(Note(f"Predictions and scores are in {folder}."))
