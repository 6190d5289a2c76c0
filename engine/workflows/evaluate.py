"""Scoring a trained model on held-out or new data, alone or against another."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xxhash

from engine import assembly, recipes, storage
from engine.data import dataset, files
from engine.data.labels import amendments, attributes, patients
from engine.data.sources import tabular
from engine.errors import UserError, some
from engine.evaluation import familiarity, metrics, subgroups
from engine.evaluation.calibration import Calibration
from engine.evaluation.exposure import Exposure
from engine.evaluation.scored import CALIBRATION, THRESHOLD, Scored, pooled
from engine.inputs.kind import Inputs, Judge
from engine.progress import Note, Progress, quiet
from engine.reports import documents, words
from engine.runs import ensemble, outputs
from engine.runs.formats import FORMAT
from engine.workflows.predict import NO_VERDICT, Blend, Model, Workdir, load

SPLITS = ("train", "valid", "test", "all")
_OF_REGIONS = ("annotations", "unannotated")
_SAMPLED = 5  # files, whose content tells the run's own data from other data of the same names
_EARLIER = {  # how this job's own files begin
    "metrics.json": r'\{\s*"examples"',
    "predictions.csv": "id,label,group,split,prediction,p_",
    "skipped.csv": "id,problem",
    "report.html": "",
}
_NO_ATTRIBUTES = ("label_source", "group_source", "left_out")
_APART = "the runs' splits differ, so each example is scored by those that have it in this one"


@dataclass(frozen=True)
class Evaluated:
    scored: Scored
    examples: pd.DataFrame | None  # with their locations and hashes, if the data was read
    skipped: pd.DataFrame
    attributes: dict[str, pd.Series] = field(default_factory=dict)  # each by id

    @property
    def unfamiliar(self) -> dict[str, np.ndarray]:
        read = [] if self.examples is None else [self.examples]
        return familiarity.agreed(read, self.scored.table["id"])


def evaluate(
    workdir: Workdir,
    *,
    data: str | os.PathLike = "",
    split: str = "",
    compare: Workdir = "",
    by: str | Sequence[str] = (),
    output: str | os.PathLike = "",
    progress: Progress = quiet,
    **changes: Any,
) -> dict[str, Any]:
    """The scores. They go to `output` too, with the predictions, a report and its figures.

    Without `data` and `split` this is the run's validation split. `compare` is a second run.
    `by` names columns of the data's tables, for each of whose values the scores are given too.
    """
    if split and split not in SPLITS:
        raise UserError(f"--split cannot be {split}. Choose from {some(SPLITS, 4)}.")
    for name, earlier in _EARLIER.items() if output else ():
        outputs.require_replaceable(Path(output, name), earlier)
    paths, by = ensemble.listed(workdir), by.split(",") if isinstance(by, str) else by
    model = load(paths, report=changes.pop("report", True), **changes)
    ours = _together(model, str(data), split, [name.strip() for name in by if name], progress)
    table, scores, rival = ours.scored.table, ours.scored.scores(), None
    scores |= {name: int(marks.sum()) for name, marks in ours.unfamiliar.items()}
    if len(paths) > 1:
        scores["ensemble"] = list(map(str, paths))
        scores["calibration"] = [own.decision.calibration.described() for own in model.members]
    if compare:
        other = load(compare, **changes)
        theirs = _together(other, str(data), split, [], progress)
        rival = theirs.scored
        difference = _difference(ours, theirs, by_content=model.features == other.features)
        scores["compared"] = {"with": ",".join(map(str, ensemble.listed(compare))), **difference}
    by_value = {
        name: subgroups.by_value(table, model.decision, attributes.subgroups(values, table["id"]))
        for name, values in ours.attributes.items()
    }
    whole = scores | ({"by": by_value} if by_value else {})
    progress(Note(words.summary(whole)))
    if by_value and not output:
        progress(Note("Subgroups are never kept in a run. Use --output to save and draw them."))
    name = ours.scored.split + f"-ensemble-{_tag(*paths)}" * (len(paths) > 1)
    name += f"-{Path(data).stem}-{_tag(data)}" if data else ""
    folder = Path(output or paths[0] / "evaluations" / name)
    try:
        _write(folder, model, ours, whole if output else scores, rival, progress)
    except OSError as error:
        if output:
            raise
        progress(Note(f"Nothing was saved to {folder} ({error.strerror}). Use --output."))
    return whole


def _tag(*paths: str | os.PathLike) -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(",".join(os.path.abspath(path) for path in paths)))


def _together(
    model: Model | Blend, data: str, split: str, by: Sequence[str], progress: Progress
) -> Evaluated:
    """The mean over the members that have an example in this split."""
    first, *others = model.members
    if not data and any(own.config.data != first.config.data for own in others):
        raise UserError("The runs were trained on different data. Say which to score with --data.")
    each = [_evaluated(first, data, split, by, progress)]
    each += [_evaluated(own, data, split, (), progress) for own in others]
    scored, skipped = pooled([own.scored for own in each]), each[0].skipped
    if len({own.scored.split for own in each}) > 1:
        raise UserError("The runs would be scored on different splits. Name one with --split.")
    if others:
        skipped = pd.concat(own.skipped for own in each).drop_duplicates("id")
        alike = all(len(own.scored.table) + len(own.skipped) >= len(scored.table) for own in each)
        method = each[0].scored.split_method if alike else _APART
        kept = ~scored.table["id"].isin(skipped["id"])
        table, marks = (own[kept].reset_index(drop=True) for own in (scored.table, scored.marks))
        scored = replace(
            scored, table=table, marks=marks, split_method=method, skipped=len(skipped)
        )
    unused = [THRESHOLD] * model.threshold_given
    unused += [CALIBRATION] * all(not own.decision.calibration for own in model.members)
    scored = replace(scored, marks=scored.marks.drop(columns=unused, errors="ignore"))
    read = [own.examples for own in each if own.examples is not None]
    examples = _once_each(read) if read else None
    return Evaluated(scored.under(model.decision), examples, skipped, each[0].attributes)


def _evaluated(
    model: Model, data: str, split: str, by: Sequence[str], progress: Progress
) -> Evaluated:
    trained = recipes.of(model.runs[0])
    source = data or trained.data
    if not data:  # the resolution given in training holds for the run's own images only
        microns = model.config.image_microns_per_pixel or trained.image_microns_per_pixel
        drawn = {n: getattr(model.config, n) or getattr(trained, n) for n in _OF_REGIONS}
        model.config = model.config.replace(image_microns_per_pixel=microns, **drawn)
        if source and not source.startswith("tfds:") and not Path(source).exists():
            if by or split not in ("", "valid"):
                raise UserError(f"The run's data is no longer at {source}. Give it as --data.")
            progress(Note("The data is gone, so these are the predictions that training stored."))
            return Evaluated(model.held_out(), None, pd.DataFrame(columns=["id", "problem"]))
    found = _find(model, source, bool(data))
    for why in (amendments.ABSENT_FILES, amendments.DROPPED):
        if count := (found["left_out"] == why).sum():
            progress(Note(f"Left out, {why}: {count:,}."))
    asked = _attributes(model.inputs(source), found, by) if by else {}  # before the slow part
    parts = _parts(model, found, source, bool(data), split)
    return replace(_scored(model, *parts, progress), attributes=asked)


def _attributes(inputs: Inputs, found: pd.DataFrame, by: Sequence[str]) -> dict[str, pd.Series]:
    """From the data's tables, or else from the index, to which a config's `find` may add."""
    own = found.drop(columns=[*files.Location._fields, *_NO_ATTRIBUTES], errors="ignore")
    own = own.rename(columns=lambda name: name.removeprefix(tabular.FEATURE))
    sources = inputs.attributes(found), attributes.of_frame(own, found["id"])
    return {name: attributes.chosen(name, *sources) for name in by}


def _parts(
    model: Model, found: pd.DataFrame, source: str, named: bool, split: str
) -> tuple[list[tuple[Any, pd.DataFrame]], str, str]:
    """Which runs score which examples, the name of that split, and how it was made."""
    every = range(len(model.runs))
    has_splits = found["split"].isin(["valid", "test"]).any() and found["split"].nunique() > 1
    if split == "all" or (named and not split and not has_splits):
        return [(every, found)], "all", f"all of {source}"
    own_ids = _ids_in_run(model, found, trusted=not named)
    if own_ids is None:
        split = split or ("valid" if (found["split"] == "valid").any() else "test")
        return [(every, found[found["split"] == split])], split, f"the {split} split of {source}"
    # Each example is scored only by those runs of a sweep that have it in this split.
    split, alike = split or "valid", dict[bytes, tuple[list[int], pd.DataFrame]]()
    for number, run in enumerate(model.runs):
        own = run.examples()
        wanted = own["id"][own["split"] == split]
        if wanted.empty:
            raise UserError(f"{run.path} has no {split} split. Try another --split, or --data.")
        files.require_all(wanted, own_ids, source)
        rows, found = files.among(own_ids, wanted), patients.as_in_run(found, own_ids, own)
        alike.setdefault(rows.tobytes(), ([], found[rows].assign(split=split)))[0].append(number)
    method = model.runs[0].split_method if split == "valid" else f"the run's {split} split"
    return list(alike.values()), split, method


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
    # A sweep's calibration is for the mean over its runs, so it waits until that is taken.
    scorer, decision = model.scorer, model.decision
    if late := len(parts) > 1:
        scorer = replace(scorer, calibration=Calibration())
        decision = replace(decision, calibration=Calibration())
    for members, examples in parts:
        examples = examples[examples["label"] != ""].reset_index(drop=True)
        if examples.empty:
            raise UserError(f"Nothing in {method} has a label. Try another --split, or `predict`.")
        model.decision.numbers(examples["label"])  # an unknown class fails before the slow part
        judge = Judge(scorer.among(members), decision, progress)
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
    whole = whole.calibrated(model.decision) if late else whole
    return Evaluated(whole, _once_each(kept), skipped)


def _once_each(parts: list[pd.DataFrame]) -> pd.DataFrame:
    examples = pd.concat(parts).drop_duplicates("id")
    return examples.assign(**familiarity.agreed(parts, examples["id"]))


def _difference(ours: Evaluated, theirs: Evaluated, by_content: bool) -> dict[str, Any]:
    first, second = ours.scored, theirs.scored
    one, other = first.table[["id", "label"]], second.table[["id", "label"]]
    if by_content and ours.examples is not None and theirs.examples is not None:
        one = one.merge(ours.examples[["id", "fingerprint"]])
        other = other.merge(theirs.examples[["id", "fingerprint"]])
    same = len(one) == len(other) == len(one.merge(other))
    if first.decision.classes != second.decision.classes or not same:
        raise UserError(
            "The two runs must have the same classes and examples to be compared. Train them "
            "with the same --split_seed and fractions, or give --data that is new to both."
        )
    aligned = first.table[["id"]].merge(second.table, on="id")
    differences = metrics.compare([first.table, aligned], [first.decision, second.decision])
    return differences | second.provenance()


def _write(
    folder: Path,
    model: Model | Blend,
    result: Evaluated,
    scores: dict[str, Any],
    rival: Scored | None,
    progress: Progress,
) -> None:
    storage.write_csv(folder / "predictions.csv", result.scored.table.assign(**result.unfamiliar))
    storage.write_json(folder / "metrics.json", scores)
    (folder / "skipped.csv").unlink(missing_ok=True)
    if len(result.skipped):
        storage.write_csv(folder / "skipped.csv", result.skipped)
    first, shareable = model.members[0], any(own.config.shareable for own in model.members)
    if first.config.report:
        gallery, run = first.inputs().gallery(result.examples), first.runs[0]
        results = documents.Results(result.scored, scores, gallery, shareable, rival)
        trained = run, first.scorer.model, recipes.command(run, shareable)
        documents.of_run(folder, results, trained if first is model else None, progress, True)
    progress(Note(f"Predictions and scores are in {folder}."))
