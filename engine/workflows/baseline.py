"""Classical pipelines on the same examples, folds and scores as the networks."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from engine import assembly, storage
from engine.classical import pipelines
from engine.classical.pipelines import Choice
from engine.config import Config
from engine.errors import UserError
from engine.evaluation import summary
from engine.evaluation.exposure import Exposure
from engine.evaluation.holdout import Holdout, Part
from engine.evaluation.scored import pooled
from engine.progress import Advance, Note, Progress, quiet
from engine.reports import documents
from engine.runs import outputs

_STAGES = ["features", "reduction", "classifier"]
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
    found, inputs = assembly.find(config)
    assembly.targets(found).decision().as_one_class("`baseline`")
    data, config = assembly.load(config.replace(calibrate=False), found, True, progress)
    folds = [assembly.holdout(config.replace(fold=n), data) for n in range(config.folds or 1)]
    progress(Note(folds[0].overview()))
    with outputs.claimed(folder, "baseline.json"):
        outputs.mark(folder / "baseline.json")
        names = tuple(values := inputs.measure(data, features, progress))
        sets = [names[:count] for count in range(1, len(names) + 1)] if cumulative else [names]
        choices = [Choice(*p, components) for p in itertools.product(sets, reductions, classifiers)]
        described, scored, chosen = [], [], ["the pipeline"] * (len(choices) > 1)
        for choice in choices:
            fitted, stages = [], ("+".join(choice.features), choice.reduction, choice.classifier)
            for number, fold in enumerate(folds):
                by_input = _probabilities(choice, config.seed, fold, values, by_tile)
                fitted.append(fold.scored(by_input, Exposure.of(fold.examples, chosen)))
                described.append(dict(zip([*_STAGES, "fold"], [*stages, number], strict=True)))
                progress(Advance("fitting", len(described), len(choices) * len(folds), "fits"))
            rule, decision = folds[0].settled(fitted)
            scored += [by_rule[rule].under(decision) for by_rule in fitted]
        runs = summary.by_run(described, [part.scores(intervals=False) for part in scored])
        table = summary.by_setting(runs, _STAGES)
        best = pooled([scored[i] for i in summary.runs_of(runs, table.iloc[0][_STAGES])])
        if cumulative:
            table = table.sort_values("features", key=lambda n: n.str.len(), kind="stable")
        summary.write(folder, runs, table, zip(scored, described, strict=True))
        gallery = assembly.inputs(config, data.features).gallery(data.index)
        results = documents.Results(best, best.scores(), gallery, config.shareable)
        if config.report:
            varied = [name for name in _STAGES if table[name].nunique() > 1]
            documents.of_comparison(folder, table, varied, {}, results, progress)
        storage.write_json(folder / "metrics.json", results.scores)  # last: marks it as finished
    return table


def _probabilities(
    choice: Choice, seed: int, fold: Holdout, values: Features, by_tile: bool
) -> np.ndarray:
    """Of each validation input. Class weights act on the odds, which works for every classifier."""
    pool, train = fold.by_verdict and not by_tile, fold.train

    def rows(part: Part) -> Features:
        own = {name: pd.DataFrame(values[name][part.rows]) for name in choice.features}
        return {n: (v.groupby(part.owners).mean() if pool else v).values for n, v in own.items()}

    labels = train.labels if pool else train.labels[train.owners]
    odds = pipelines.probabilities(choice, seed, rows(train), labels, rows(fold.valid))
    odds = odds * fold.class_weights()
    odds /= odds.sum(1, keepdims=True)
    return odds[fold.valid.owners] if pool else odds
