"""Classical pipelines on the same examples, folds and scores as the networks."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from engine import parallel, storage
from engine.classical import features as families
from engine.classical import pipelines
from engine.classical.pipelines import Choice
from engine.config import Config
from engine.data import dataset, inputs
from engine.data.dataset import Dataset
from engine.errors import UserError, some, suggestion
from engine.evaluation import summary
from engine.evaluation.exposure import Exposure
from engine.evaluation.scored import Scored, pooled, settled
from engine.progress import Advance, Note, Progress, quiet
from engine.runs import outputs
from engine.workflows import loading, publish, recipes
from engine.workflows import study as studies
from engine.workflows.study import Part, Study

USUAL_FEATURES = ("histogram", "blue_shift", "edges", "pyramid", "haralick", "tissue")
_PROCESSES_FROM = 2000  # images
Features = dict[str, np.ndarray]


def baseline(
    config: Config,
    *,
    features: Sequence[str] = (),
    reductions: Sequence[str] = ("none",),
    classifiers: Sequence[str] = ("svm",),
    components: int = 10,
    cumulative: bool = False,
    by_tile: bool = False,
    progress: Progress = quiet,
) -> pd.DataFrame:
    """A row per pipeline, best validation AUC first; in the order given if `cumulative`.

    An image's tiles are pooled into one row of features, unless they are classified `by_tile`.
    """
    if not config.workdir:
        raise UserError("Say where the results should go with --workdir.")
    folder = Path(config.workdir)
    if (folder / "metrics.json").exists():
        raise UserError(f"{folder} already holds results. Choose a new --workdir.")
    data, config = loading.load(recipes.find(config), config, True, progress)
    names = _feature_names(features, data, config)
    sets = [names[:count] for count in range(1, len(names) + 1)] if cumulative else [names]
    choices = [
        Choice(*parts, components) for parts in itertools.product(sets, reductions, classifiers)
    ]
    folds = [studies.plan(data, config.replace(fold=fold)) for fold in range(config.folds or 1)]
    progress(Note(folds[0].overview()))
    with outputs.claimed(folder, "baseline.json"):
        outputs.mark(folder / "baseline.json")
        values = _extract(data, names, config, progress)
        described, scored = [], []
        chosen = ["the pipeline"] * (len(choices) > 1)
        for choice in choices:
            fitted = []
            for study in folds:
                by_input = _probabilities(choice, study, values, by_tile)
                fitted.append(study.scored(by_input, Exposure.of(study.examples, chosen)))
                described.append(_described(choice) | {"fold": study.config.fold})
                progress(Advance("fitting", len(described), len(choices) * len(folds), "fits"))
            rule, decision = settled(fitted, config.target_recall, config.tiles)
            scored += [by_rule[rule].under(decision) for by_rule in fitted]
        scores = [part.scores(intervals=False) for part in scored]
        runs = summary.by_run(described, scores)
        results = summary.by_setting(runs, list(_described(choices[0])))
        best = summary.runs_of(runs, results.iloc[0][:3])
        results = (
            results.sort_values("features", key=lambda n: n.str.len(), kind="stable")
            if cumulative
            else results
        )
        storage.write_csv(folder / "runs.csv", runs)
        storage.write_csv(folder / "results.csv", results)
        storage.write_csv(
            folder / "predictions.csv",
            pd.concat(s.table.assign(**d) for s, d in zip(scored, described, strict=True)),
        )
        _write_best(
            folder,
            results,
            pooled([scored[i] for i in best]),
            folds[0],
            progress,
        )
    return results


def _described(choice: Choice) -> dict[str, Any]:
    return {
        "features": "+".join(choice.features),
        "reduction": choice.reduction,
        "classifier": choice.classifier,
    }


def _feature_names(asked: Sequence[str], data: Dataset, config: Config) -> tuple[str, ...]:
    if data.features:
        if asked:
            raise UserError(
                "--features describe images, and this data is a table. Its columns are used."
            )
        return ("columns",)
    for name in set(asked) - set(families.FAMILIES):
        raise UserError(
            f"There are no features called {name}. {suggestion(name, list(families.FAMILIES))}"
        )
    sample = inputs.read(data.inputs, data.index["first"].to_numpy()[:: 1 + len(data.index) // 64])
    grey = (sample == sample[..., :1]).all()
    if grey and (wrong := [name for name in asked if name in families.NEED_COLOUR]):
        raise UserError(
            f"{some(wrong)} needs colour, and these images are grey. Leave it out of --features."
        )
    return tuple(
        dict.fromkeys(
            asked or (n for n in USUAL_FEATURES if not (grey and n in families.NEED_COLOUR))
        )
    )


def _extract(data: Dataset, names: tuple[str, ...], config: Config, progress: Progress) -> Features:
    """By row of the data's inputs."""
    rows = np.arange(dataset.input_rows(data.index)[0].max() + 1)
    if data.features:
        return {"columns": inputs.read(data.inputs, rows)[:, config.drop_features :]}
    spread = parallel.in_processes if len(rows) >= _PROCESSES_FROM else parallel.in_threads
    images = (
        inputs.read(data.inputs, chunk) for chunk in np.array_split(rows, 1 + len(rows) // 128)
    )
    parts, done = [], 0
    for part in spread(functools.partial(families.extract, names, config.normalise_stain), images):
        parts.append(part)
        done += len(part[names[0]])
        progress(Advance("computing features", done, len(rows)))
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def _probabilities(choice: Choice, study: Study, values: Features, by_tile: bool) -> np.ndarray:
    """Of each validation input. Class weights act on the odds, which works for every classifier."""
    averaged = study.config.tiles and not by_tile

    def rows(part: Part) -> Features:
        chosen = {name: values[name][part.rows] for name in choice.features}
        return (
            {n: pd.DataFrame(v).groupby(part.owners).mean().to_numpy() for n, v in chosen.items()}
            if averaged
            else chosen
        )

    train = study.train
    labels = train.labels if averaged else train.labels[train.owners]
    odds = pipelines.probabilities(
        choice, study.config.seed, rows(train), labels, rows(study.valid)
    )
    odds = odds * study.class_weights()
    odds /= odds.sum(1, keepdims=True)
    return odds[study.valid.owners] if averaged else odds


def _write_best(
    folder: Path, results: pd.DataFrame, scored: Scored, study: Study, progress: Progress
) -> None:
    scores = scored.scores()
    if study.config.report:
        with publish.never_fatal(folder / "report.html", progress):
            varied = [
                name
                for name in ("features", "reduction", "classifier")
                if results[name].nunique() > 1
            ]
            sections = publish.score_sections(scored, scores, study.examples, study.config)
            publish.comparison_report(folder, results, varied, {}, sections)
    storage.write_json(folder / "metrics.json", scores)  # last: it marks the job as finished
