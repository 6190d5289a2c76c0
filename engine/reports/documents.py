"""The pages that a run, a prediction or a comparison leaves. Only drawing imports Matplotlib."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from engine.evaluation.scored import Scored
from engine.progress import Note, Progress
from engine.reports import pages
from engine.reports.pictures import Gallery
from engine.runs.folder import Run

Results = tuple[Scored, dict[str, Any], Gallery]  # with its scores


@contextlib.contextmanager
def _never_fatal(page: Path, progress: Progress) -> Iterator[None]:
    """A failure while drawing must not cost the model or its scores."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        progress(Note(f"{page} could not be drawn ({cause}). The results are saved."))


def of_run(
    folder: Path, run: Run, results: Results, model: Any, command: str, progress: Progress
) -> None:
    with _never_fatal(folder / "report.html", progress):
        from engine.models import introspection
        from engine.reports.scores import learning_curves, sections

        pages.write(
            folder / "report.html",
            "run.html",
            name=Path(run.settings["config"]).name,
            **sections(*results),
            learning=learning_curves(run.history()),
            seconds=results[1].get("seconds") or run.metrics.get("seconds", {"unfinished": 0.0}),
            layers=introspection.layer_table(model),
            command=command,
            versions=run.versions,
        )


def of_predictions(page: Path, name: str, table: pd.DataFrame, gallery: Gallery) -> None:
    from engine.reports.scores import prediction_galleries

    failed = table.loc[table["prediction"] == ""].filter(["id", "problem"])
    content = {"by_title": prediction_galleries(table, gallery), "margin": gallery.margin}
    pages.write(page, "gallery.html", name=name, failed=failed, **content)


def of_comparison(
    folder: Path,
    table: pd.DataFrame,
    varied: list[str],
    runs: dict[str, Any],
    best: Results,
    progress: Progress,
) -> None:
    """`table` has a row per setting, and `runs` the runs of each."""
    with _never_fatal(folder / "report.html", progress):
        from engine.reports import plots, scores

        drawn, axis = [], ", ".join(varied)
        for name, title in (("auc", "AUC"), ("accuracy", "accuracy")) if varied else ():
            joined = table[varied].astype(str).agg(", ".join, axis=1)
            values = (table[axis] if len(varied) == 1 else joined).tolist()
            spread = table[name].to_numpy(), table[f"{name}_sd"].to_numpy()
            drawn.append(plots.with_spread(f"Validation {title}", axis, title, values, *spread))
        means = {
            name: pd.concat(run.history() for run in own).groupby("epoch").mean()
            for name, own in list(runs.items())[: plots.MOST_LINES]
        }
        for name, title in (("valid_loss", "loss"), ("valid_auc", "AUC")) if means else ():
            series = {setting: (mean.index, mean[name]) for setting, mean in means.items()}
            drawn.append(plots.lines(f"Validation {title} while training", "epoch", title, series))
        spreads = [name for name in table if name.endswith("_sd")]
        shown = table.astype(dict.fromkeys(varied, str)).drop(columns=spreads[2:])
        content = {"name": folder.absolute().name, "results": shown, "drawn": drawn}
        pages.write(folder / "report.html", "comparison.html", **content, **scores.sections(*best))
