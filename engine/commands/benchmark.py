"""Time patchjet beside PyTorch, Keras, ONNX Runtime and OpenVINO, each in its own process.

  patchjet benchmark [--suite=NAME] [--data=PCAM] --output=F.json

It generates its own data unless --data is given. The accuracy suite needs real data. The compiled
suite times nothing: it counts what the programs would do on H100s, and needs no GPU.
"""

from types import SimpleNamespace
from typing import Any

from engine.commands import flags
from engine.commands.flags import Option
from engine.commands.terminal import Terminal

_TIMED = ("train", "networks", "predict", "slide", "inputs", "commands", "scale", "accuracy")
SUITES = (*_TIMED, "sealed", "small", "gpu", "compiled")
OPTIONS = [
    Option("suite", "train", "", SUITES),
    Option("data", "", "PCam patches as loose files, in any layout that --config=pcam takes."),
    Option("output", "benchmark.json", "The JSON file to write, after each row."),
    Option("examples", 0, "How many images to use; 0 takes the suite's own number."),
    Option(
        "rows", "", "Only rows with one of these in the title, as 'jet;step'. -TEXT leaves out."
    ),
    Option("repeats", 3, "Alternating runs of each contender, of which the median is reported."),
]
SETTINGS = ["cache_dir"]


def run(options: SimpleNamespace, settings: dict[str, Any], terminal: Terminal) -> None:
    output = flags.output_file(options.output, ".json")

    from engine.benchmark import runner

    options.output, options.repeats = output, max(options.repeats, 1)
    cache_dir = settings.get("cache_dir", "")
    lines = runner.run(cache_dir=cache_dir, progress=terminal, **vars(options))
    print("\n".join(lines))
