"""Score a trained model, and print the scores as JSON.

patchjet evaluate --workdir=RUN[,RUN] [--split=test] [--data=PATH] [--compare=RUN] [--by=sex,age]
"""

import json
from types import SimpleNamespace
from typing import Any

from engine.commands import flags
from engine.commands.flags import Option
from engine.commands.terminal import Terminal
from engine.config import LABELS, names_in

OPTIONS = [
    flags.WORKDIR,
    Option("data", "", "Labelled data. The run's own if empty."),
    Option("split", "", "Default: valid, or all of other data.", ("train", "valid", "test", "all")),
    Option("compare", "", "A second run, to score on the same examples."),
    Option("by", "", "Columns of the data's tables, such as sex,age: scores for each subgroup."),
    Option("output", "", "A folder for predictions, report and figures; or in RUN/evaluations."),
    flags.THRESHOLD,
    flags.MODEL_FILE,
]
SETTINGS = [
    *flags.MODEL_SETTINGS,
    *names_in(LABELS, "annotations", "unannotated", "report", "shareable"),
]


def run(options: SimpleNamespace, settings: dict[str, Any], terminal: Terminal) -> None:
    from engine.workflows.evaluate import evaluate

    print(json.dumps(evaluate(**vars(options), **settings, progress=terminal)))
