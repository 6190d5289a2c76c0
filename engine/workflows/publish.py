"""The pages that a run, a prediction or a comparison leaves. Only drawing imports Matplotlib."""

import contextlib
import dataclasses
import functools
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from engine.config import MACHINE, Config, names_in
from engine.data import sources
from engine.evaluation.predictions import Decision
from engine.evaluation.scored import Scored, cautions
from engine.progress import Note, Progress
from engine.reports import pages
from engine.runs.folder import Run
from engine.workflows import pictures, recipes


@contextlib.contextmanager
def never_fatal(page: Path, progress: Progress) -> Iterator[None]:
    """A failure while drawing must not cost the model or its scores."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        progress(Note(f"{page} could not be drawn ({cause}). The results are saved."))


def score_sections(
    scored: Scored,
    scores: dict[str, Any],
    examples: pd.DataFrame | None,
    config: Config,
) -> dict[str, Any]:
    from engine.reports.scores import sections

    found = functools.partial(pictures.of, examples, config)
    return sections(scored.table, scored.decision, scores, found) | {
        "margin": pictures.centre_margin(config),
        "cautions": cautions(scores),
    }


def run_report(
    folder: Path,
    run: Run,
    config: Config,
    scored: Scored,
    scores: dict[str, Any],
    examples: pd.DataFrame | None,
    model: Any,
    progress: Progress,
) -> None:
    with never_fatal(folder / "report.html", progress):
        from engine.models import introspection
        from engine.reports.scores import learning_curves

        pages.write(
            folder / "report.html",
            "run.html",
            name=Path(run.settings["config"]).name,
            **score_sections(scored, scores, examples, config),
            learning=learning_curves(run.history()),
            seconds=scores.get("seconds") or run.metrics.get("seconds", {"unfinished": 0.0}),
            layers=introspection.layer_table(model),
            command=_command(recipes.of(run)),
            versions=run.versions,
        )


def _command(config: Config) -> str:
    """With every setting that matters, so that it survives a change of the recipe's defaults."""
    usual = []  # a user's file is never run unasked, so its defaults are unknown
    if recipes.is_built_in(config.config):
        usual = [Config(config=""), recipes.configure(config.config)]
    flags = [
        f"--{name}={value}"
        for name, value in dataclasses.asdict(config).items()
        if name not in ("workdir", *names_in(MACHINE))
        and {getattr(other, name) for other in usual} != {value}
    ]
    return shlex.join(["patchjet", *flags, "--workdir=NEW_RUN"])


def gallery(
    path: Path, table: pd.DataFrame, decision: Decision, config: Config, has_features: bool
) -> None:
    from engine.reports.scores import prediction_galleries

    examples = None if has_features else sources.find_unlabelled(config)
    pages.write(
        path,
        "gallery.html",
        name=Path(config.data).name,
        by_title=prediction_galleries(table, functools.partial(pictures.of, examples, config)),
        failed=table.loc[table["prediction"] == ""].filter(["id", "problem"]),
        margin=pictures.centre_margin(config),
    )


def comparison_report(
    folder: Path,
    results: pd.DataFrame,
    varied: list[str],
    histories: dict[str, list[pd.DataFrame]],
    best: dict[str, Any],
) -> None:
    """`histories` has the runs of each setting, and `best` the score sections of the best one."""
    from engine.reports import plots

    values = (
        results[varied[0]]
        if len(varied) == 1
        else results[varied].astype(str).agg(", ".join, axis=1)
    )
    drawn = [
        plots.with_spread(
            f"Validation {title}",
            ", ".join(varied),
            title,
            values.tolist(),
            results[name].to_numpy(),
            results[f"{name}_sd"].to_numpy(),
        )
        for name, title in (("auc", "AUC"), ("accuracy", "accuracy"))
        if varied
    ]
    means = {
        name: pd.concat(runs).groupby("epoch").mean()
        for name, runs in list(histories.items())[: plots.MOST_LINES]
    }
    for name, title in (("valid_loss", "loss"), ("valid_auc", "AUC")) if means else ():
        series = {setting: (mean.index, mean[name]) for setting, mean in means.items()}
        drawn.append(plots.lines(f"Validation {title} while training", "epoch", title, series))
    shown = results.astype(dict.fromkeys(varied, str)).drop(
        columns=[c for c in results if c.endswith("_sd")][2:]
    )
    pages.write(
        folder / "report.html",
        "comparison.html",
        name=folder.absolute().name,
        results=shown,
        drawn=drawn,
        **best,
    )
