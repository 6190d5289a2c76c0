"""Score a trained model, and print the scores as JSON.

patchjet evaluate --workdir=RUN [--split=test] [--data=PATH] [--compare=OTHER_RUN]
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
    Option("output", "", "A folder for the predictions and report; in RUN/evaluations if empty."),
    flags.MODEL_FILE,
]
SETTINGS = [*flags.MODEL_SETTINGS, *names_in(LABELS), "report"]


def run(options: SimpleNamespace, settings: dict[str, Any], terminal: Terminal) -> None:
    from engine.workflows.evaluate import evaluate

    print(json.dumps(evaluate(**vars(options), **settings, progress=terminal)))
