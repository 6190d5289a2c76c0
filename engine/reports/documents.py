"""The pages that a run, a prediction or a comparison leaves. Only drawing imports Matplotlib."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from engine import storage
from engine.errors import UserError
from engine.evaluation.scored import Scored
from engine.progress import Note, Progress
from engine.reports import pages
from engine.reports.pictures import Gallery
from engine.runs import outputs
from engine.runs.folder import Run


class Results(NamedTuple):
    scored: Scored
    scores: dict[str, Any]
    gallery: Gallery
    shareable: bool = False  # whether pictures, ids, groups and paths are left out
    rival: Scored | None = None


@contextlib.contextmanager
def _never_fatal(page: Path, progress: Progress) -> Iterator[None]:
    """A failure while drawing must not cost the model or its scores."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        progress(Note(f"{page} could not be drawn ({cause}). The results are saved."))


def of_run(
    folder: Path,
    results: Results,
    trained: tuple[Run, Any, str] | None,
    progress: Progress,
    figures: bool = False,
) -> None:
    """`trained` is the run, its model and its command. Several runs together have none."""
    with _never_fatal(folder / "report.html", progress):
        from engine.models import introspection
        from engine.reports.scores import learning_curves, sections

        content, name = sections(*results), "An ensemble"
        if trained:
            run, model, command = trained
            name = Path(run.settings["config"]).name
            name = "A model" if results.shareable and ".py" in name else name
            unfinished = run.metrics.get("seconds", {"unfinished": 0.0})
            content |= {
                "learning": learning_curves(run.history()),
                "seconds": results.scores.get("seconds") or unfinished,
                "layers": introspection.layer_table(model),
                "command": command,
                "versions": run.versions,
            }
        pages.write(folder / "report.html", "run.html", name=name, **content)
        if figures:
            drawn = [*content["curves"], *content["subgroup_plots"], *content.get("learning", ())]
            _write_figures(
                folder / "figures", list(filter(None, [*drawn, content["confusion_plot"]]))
            )


def _write_figures(folder: Path, drawn: list[Any]) -> None:
    from engine.reports.plots import CSV_START, SVG_START

    starts = {".csv": CSV_START, ".svg": SVG_START}
    for plot, (suffix, start) in itertools.product(drawn, starts.items()):
        outputs.require_replaceable(folder / f"{plot.name}{suffix}", start)
    for path in (path for suffix in starts for path in folder.glob(f"by_*{suffix}")):
        with contextlib.suppress(UserError):  # those of an earlier --by would pass for today's
            outputs.require_replaceable(path, starts[path.suffix])
            path.unlink()
    for plot in drawn:
        storage.write_text(folder / f"{plot.name}.svg", plot.svg)
        storage.write_csv(folder / f"{plot.name}.csv", plot.numbers)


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
        content = {
            "name": "Results" if best.shareable else folder.absolute().name,
            "results": shown,
            "drawn": drawn,
        }
        pages.write(folder / "report.html", "comparison.html", **content, **scores.sections(*best))
