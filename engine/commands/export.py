"""Write a model as ONNX or StableHLO, to use it without patchjet.

  patchjet export --workdir=RUN --output=model.onnx [--format=onnx|stablehlo]

The file has the scaling, views and calibration inside, and is checked against `predict`.
"""

from types import SimpleNamespace
from typing import Any

from engine.commands import flags
from engine.commands.flags import Option
from engine.commands.terminal import Terminal

OPTIONS = [
    flags.WORKDIR,
    Option("output", None, "The file to write."),
    Option("format", "", "By default, as --output ends.", ("onnx", "stablehlo")),
    flags.THRESHOLD,
    flags.MODEL_FILE,
]
SETTINGS = ["views", "positive_class", "target_recall", "calibrate", "verdict"]


def run(options: SimpleNamespace, settings: dict[str, Any], terminal: Terminal) -> None:
    from engine.workflows.export import export

    export(**vars(options), **settings)
    terminal.say(f"Wrote {options.output}. It agrees with `predict` within 0.0001.")
