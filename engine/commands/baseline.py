"""Score classical features and classifiers, on the same folds as a network.

  patchjet baseline --config=prostate --data=PATH --workdir=DIR --folds=10 --classifier=svm,knn

Lists are separated by commas, and every reduction is tried with every classifier.
"""

from types import SimpleNamespace
from typing import Any

from engine.commands import flags
from engine.commands.flags import Option
from engine.commands.terminal import Terminal, results
from engine.config import DATA, LABELS, PIXELS, SPLITS, names_in
from engine.errors import UserError, suggestion

REDUCTIONS = ("none", "pca", "kernel_pca", "ica", "nmf", "fisher", "rfe")
CLASSIFIERS = ("svm", "gmm", "knn", "naive_bayes", "cart", "boosting", "logistic", "mlp")
_FEATURES = "pixels, pyramid, edges, histogram, blue_shift, haralick, tissue, templates"
OPTIONS = [
    flags.CONFIG,
    Option("features", "", f"{_FEATURES}."),
    Option("reduction", "none", f"{', '.join(REDUCTIONS)}."),
    Option("classifier", "svm", f"{', '.join(CLASSIFIERS)}."),
    Option("components", 10, "What a reduction keeps."),
    Option("cumulative", False, "Score again as each family of features is added."),
    Option("by_tile", False, "Classify each tile, instead of an image's mean features."),
]
_ALSO = ("balance_classes", "miss_cost", "target_recall", "verdict", "seed", "cache_dir", "report")
SETTINGS = sorted({*names_in(DATA, LABELS, SPLITS, PIXELS, *_ALSO)} - {"config", "fold"})


def run(options: SimpleNamespace, settings: dict[str, Any], terminal: Terminal) -> None:
    reductions = _listed(options.reduction, REDUCTIONS)
    classifiers = _listed(options.classifier, CLASSIFIERS)
    if options.components < 1:
        raise UserError("--components must be 1 or more.")

    from engine import recipes
    from engine.workflows.baseline import baseline

    table = baseline(
        recipes.configure(options.config, **settings),
        features=options.features.split(",") if options.features else (),
        reductions=reductions,
        classifiers=classifiers,
        components=options.components,
        cumulative=options.cumulative,
        by_tile=options.by_tile,
        progress=terminal,
    )
    results(table, settings["workdir"], terminal)


def _listed(text: str, known: tuple[str, ...]) -> list[str]:
    names = list(dict.fromkeys(text.split(",")))
    for name in set(names) - set(known):
        raise UserError(f"{name!r} is not known. {suggestion(name, known)}")
    return names
