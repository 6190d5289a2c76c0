"""A grid of settings, seeds and folds: one run each, and one table of their validation scores."""

import contextlib
import dataclasses
import itertools
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from engine import recipes, storage, suiting
from engine.config import LABELS, MACHINE, PIXELS, SETTINGS, Config, names_in
from engine.data.dataset import Dataset
from engine.errors import UserError
from engine.evaluation import summary
from engine.evaluation.scored import THRESHOLD, Scored, cautions
from engine.progress import Advance, EpochEnded, Event, Note, Progress, Stopwatch, quiet
from engine.reports import documents
from engine.runs import ensemble, formats, outputs
from engine.runs.ensemble import Ensemble
from engine.runs.folder import begun, read
from engine.training import devices, dispatch, sharing
from engine.training.loop import Loop
from engine.workflows.train import PlannedRun, load_data

_REPEATS = ("seed", "split_seed", "fold")  # runs that differ only in these are one setting
_IN_THE_DATA: tuple[str, ...] = ("config", "data", "feed", "cache_dir", "pretrained", "from_data")
_IN_THE_DATA += ("miss_cost", "positive_class", LABELS, PIXELS)
_OF_A_SETTING = SETTINGS.keys() - {*_REPEATS, "workdir"}
_FIXED = {"workdir", "config", "folds", "fold", *names_in(MACHINE)}


def sweep(
    config: str,
    vary: Mapping[str, Sequence[Any]] | None = None,
    progress: Progress = quiet,
    **changes: Any,
) -> pd.DataFrame:
    """A row per setting, best validation AUC first. `vary` takes any setting, and `recipe`."""
    base = recipes.configure(config, **changes)
    if not base.workdir:
        raise UserError("Say where the sweep should go with --workdir.")
    folder, vary = Path(base.workdir), dict(vary or {})
    for name in vary.keys() & _FIXED:
        raise UserError(f"--vary cannot take {name}.")
    grid = vary | ({"fold": range(base.folds)} if base.folds else {})
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    if not grid or not points:
        raise UserError("A sweep needs --vary=SETTING=A,B or --folds.")
    configs = [_configured(config, changes, point, folder) for point in points]
    if len({member.workdir for member in configs}) < len(configs):
        raise UserError("--vary names one value twice.")
    devices.prepare()
    with outputs.claimed(folder, "sweep.json"):
        outputs.mark(folder / "sweep.json")
        planned = _train_all(configs, points, progress)
        return _summarise(folder, base, points, planned, progress)


def _configured(
    config: str, changes: dict[str, Any], point: dict[str, Any], folder: Path
) -> Config:
    name = ",".join(f"{setting}={value}" for setting, value in point.items())
    own = {"workdir": folder / "runs" / re.sub(r"[^\w=,.+-]", "_", name), "report": False} | point
    if "recipe" in own:
        config = f"{recipes.split(config)[0]}:{own.pop('recipe')}"
    return recipes.configure(config, **changes | own)


def _train_all(
    configs: list[Config], points: list[dict[str, Any]], progress: Progress
) -> list[PlannedRun]:
    """Runs share decoded data here, and equal steps share their compiled programs."""
    said: set[Event] = set()

    def once(event: Event) -> None:
        if not isinstance(event, Note) or event not in said:
            progress(event)
        if isinstance(event, Note):
            said.add(event)

    stored = [begun(Path(config.workdir)) for config in configs]
    # A new fold or seed joins those of its setting as they are, or they could not predict together.
    siblings = {_setting(point): run for point, run in zip(points, stored, strict=True) if run}
    loaded: dict[tuple[Config, int], tuple[Dataset, dict[str, Any]]] = {}
    planned = []
    for given, point, own in zip(configs, points, stored, strict=True):
        like = own or siblings.get(_setting(point))
        config = recipes.resumed(given, like, () if own else _REPEATS) if like else given
        deciding = _OF_A_SETTING if suiting.applies(config) else _IN_THE_DATA
        key = (config.only(*deciding), like.read_as if like else 0)
        if key not in loaded:
            data, fitted = load_data(config, once, like)
            loaded[key] = data, dict(vars(fitted).items() - vars(config).items())
        data, decided = loaded[key]
        planned.append(PlannedRun(data, config.replace(**decided), given, own, like))
    once(Note(planned[0].holdout.overview()))
    for done, _ in enumerate(_each_finished(planned, once), 1):
        progress(Advance("sweep", done, len(planned), "runs"))
    return planned


def _setting(point: dict[str, Any]) -> str:
    return ", ".join(str(value) for name, value in point.items() if name not in _REPEATS)


def _each_finished(planned: list[PlannedRun], progress: Progress) -> Iterator[object]:
    tables = [t for t in planned if t.step.model.preprocessing.tiny and not t.described.metrics]
    by_trainee = {plan.trainee(plan.initial_state()): plan for plan in tables}
    for group in dispatch.grouped(by_trainee):
        with contextlib.ExitStack() as claims:
            for trainee in group.trainees:
                claims.enter_context(by_trainee[trainee].claimed())
            scores = Loop(group, progress, Stopwatch()).run()
            for trainee, own in zip(group.trainees, scores, strict=True):
                by_trainee[trainee].finish(trainee.record, own, trainee.record.seconds, progress)
                yield trainee
    others = [plan for plan in planned if plan not in tables]
    waiting, speaking = [plan for plan in others if not plan.described.metrics], threading.Lock()
    for plan in others:
        if plan not in waiting:
            plan.run(progress, Stopwatch())  # only checks that it is this run
            yield plan

    def train(plan: PlannedRun, share: sharing.Share) -> None:
        def named(event: Event) -> None:
            with speaking:
                if isinstance(event, EpochEnded):
                    progress(dataclasses.replace(event, run=plan.path.name))
                elif isinstance(event, Note):
                    progress(event)

        plan.run(named, Stopwatch(), share)

    yield from sharing.side_by_side(waiting, train)


def _summarise(
    folder: Path,
    base: Config,
    points: list[dict[str, Any]],
    planned: list[PlannedRun],
    progress: Progress,
) -> pd.DataFrame:
    """The runs of a setting share one threshold and rule, chosen on all that they held out."""
    varied = [name for name in points[0] if name not in _REPEATS]
    names = pd.Series(list(map(_setting, points)))
    choices = ["the setting"] * (names.nunique() > 1)
    ensembles: dict[Any, Ensemble] = {}
    by_run: dict[Any, Scored] = {}
    for name, numbers in names.groupby(names, sort=False).groups.items():
        runs = [read(planned[number].path) for number in numbers]
        own = (planned[n].held_out or run.held_out() for n, run in zip(numbers, runs, strict=True))
        folds = [{r: part.having_chosen(choices) for r, part in fold.items()} for fold in own]
        rule, decision = planned[numbers[0]].holdout.settled(folds)
        made = choices + [THRESHOLD] * (decision.threshold is not None)
        ensembles[name] = Ensemble(runs, decision, rule, made)
        by_run |= {n: f[rule].calibrated(decision) for n, f in zip(numbers, folds, strict=True)}
    scored = [by_run[number] for number in names.index]
    named = [p | {"run": t.path.name} for p, t in zip(points, planned, strict=True)]
    scores = summary.by_run(named, [part.scores(intervals=False) for part in scored])
    table = summary.by_setting(scores, varied)
    firsts = [summary.runs_of(scores, row[varied])[0] for _, row in table.astype(object).iterrows()]
    ranked = {names[first]: ensembles[names[first]] for first in firsts}
    best = _unless_stored(next(iter(ranked.values())), folder)
    held_out = best.held_out({plan.path: plan.held_out for plan in planned})
    overall = held_out.scores()
    for sentence in cautions(overall):
        progress(Note(sentence))
    summary.write(folder, scores, table, zip(scored, points, strict=True))
    storage.write_json(folder / "metrics.json", overall)
    best.write(folder)
    if base.report:
        first, members = planned[firsts[0]], {name: e.runs for name, e in ranked.items()}
        gallery = first.inputs.gallery(first.holdout.examples)
        results = documents.Results(held_out, overall, gallery, base.shareable)
        shown = table
        if base.shareable and (paths := [name for name in varied if name in recipes.PATHS]):
            shown = table.assign(**{name: table[name].factorize()[0] + 1 for name in paths})
            members = {f"row {row}": runs for row, runs in enumerate(members.values(), 1)}
        documents.of_comparison(folder, shown, varied, members, results, progress)
    return table


def _unless_stored(best: Ensemble, folder: Path) -> Ensemble:
    """A sweep whose best runs are still the same ones goes on predicting as it did."""
    if formats.sweep(folder).get("best") != [run.path.name for run in best.runs]:
        return best
    return dataclasses.replace(ensemble.read(folder), choices=best.choices)
