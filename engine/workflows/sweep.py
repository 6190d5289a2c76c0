"""A grid of settings, seeds and folds: one run each, and one table of their validation scores."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from engine import config as settings
from engine import storage
from engine.config import Config
from engine.data.dataset import Dataset
from engine.errors import UserError
from engine.evaluation import metrics, summary
from engine.progress import Advance, Event, Note, Progress, Stopwatch, quiet
from engine.training import devices
from engine.workflows import publish, recipes, run_folder, side_by_side
from engine.workflows import study as studies
from engine.workflows.train import Training, load_data

_REPEATS = ("seed", "split_seed", "fold")  # runs that differ only in these are one setting
_IN_THE_DATA = ("config", "data", "feed", "cache_dir", settings.LABELS, settings.PIXELS)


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
    for name in vary.keys() & {
        "workdir",
        "config",
        "folds",
        "fold",
        *settings.names_in(settings.MACHINE),
    }:
        raise UserError(f"--vary cannot take {name}.")
    grid = vary | ({"fold": range(base.folds)} if base.folds else {})
    points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    if not grid or not points:
        raise UserError("A sweep needs --vary=SETTING=A,B or --folds.")
    configs = [_configured(config, changes, point, folder) for point in points]
    if len({member.workdir for member in configs}) < len(configs):
        raise UserError("--vary names one value twice.")
    devices.prepare()
    with run_folder.claimed(folder, "sweep.json"):
        if not (folder / "sweep.json").exists():
            storage.write_json(folder / "sweep.json", {"format": run_folder.FORMAT})
        return _summarise(folder, base, points, _train_all(configs, progress), progress)


def _configured(
    config: str, changes: dict[str, Any], point: dict[str, Any], folder: Path
) -> Config:
    name = ",".join(f"{setting}={value}" for setting, value in point.items())
    own = {"workdir": folder / "runs" / re.sub(r"[^\w=,.+-]", "_", name), "report": False} | point
    if "recipe" in own:
        config = f"{recipes.split(config)[0]}:{own.pop('recipe')}"
    return recipes.configure(config, **changes | own)


def _train_all(configs: list[Config], progress: Progress) -> list[Training]:
    """Runs share decoded data here, and compiled steps through their equal methods."""
    said: set[Event] = set()

    def once(event: Event) -> None:
        if not isinstance(event, Note) or event not in said:
            progress(event)
        if isinstance(event, Note):
            said.add(event)

    loaded: dict[Config, tuple[Dataset, str]] = {}
    trainings = []
    for config in configs:
        key = config.only(*_IN_THE_DATA)
        if key not in loaded:
            loaded[key] = load_data(config, once)
        data, feed = loaded[key]
        trainings.append(Training(studies.plan(data, config.replace(feed=feed))))
    for done, _ in enumerate(_each_finished(trainings, once), 1):
        progress(Advance("sweep", done, len(trainings), "runs"))
    return trainings


def _each_finished(trainings: list[Training], progress: Progress) -> Iterator[object]:
    together, alone = side_by_side.grouped(trainings)
    for group in together:
        yield from side_by_side.train(group, progress)
    for training in alone:
        progress(Note(f"Run {training.described.path.name}"))
        yield training.run(progress, Stopwatch())


def _summarise(
    folder: Path,
    base: Config,
    points: list[dict[str, Any]],
    trainings: list[Training],
    progress: Progress,
) -> pd.DataFrame:
    runs = [training.described for training in trainings]
    varied = [name for name in points[0] if name not in _REPEATS]
    named = [point | {"run": run.path.name} for point, run in zip(points, runs, strict=True)]
    scores = summary.by_run(named, [run.metrics for run in runs])
    table = summary.by_setting(scores, varied)
    best = scores["run"][summary.runs_of(scores, table.astype(object).iloc[0][varied])].tolist()
    held_out = [run.predictions().assign(**point) for point, run in zip(points, runs, strict=True)]
    storage.write_csv(folder / "runs.csv", scores)
    storage.write_csv(folder / "predictions.csv", pd.concat(held_out))
    storage.write_csv(folder / "results.csv", table)
    storage.write_json(folder / "sweep.json", {"format": run_folder.FORMAT, "best": best})
    if base.report:
        with publish.never_fatal(folder / "report.html", progress):
            _report(folder, table, scores, varied, trainings)
    return table


def _report(
    folder: Path,
    table: pd.DataFrame,
    scores: pd.DataFrame,
    varied: list[str],
    trainings: list[Training],
) -> None:
    ranked = {
        ", ".join(map(str, row[varied])): [
            trainings[i] for i in summary.runs_of(scores, row[varied])
        ]
        for _, row in table.astype(object).iterrows()
    }
    histories = {
        name: [storage.read_csv(training.described.path / "history.csv") for training in members]
        for name, members in ranked.items()
    }
    best = next(iter(ranked.values()))
    runs = [training.described for training in best]
    (predictions, about), decision = run_folder.held_out(runs), run_folder.shared_decision(runs)
    pooled = metrics.score(predictions, decision) | about
    sections = publish.score_sections(
        predictions, decision, pooled, best[0].study.examples, best[0].config
    )
    publish.comparison_report(folder, table, varied, histories, sections)
