"""Show why one image or slide got its class.

patchjet explain --workdir=RUN --data=IMAGE --output=F.html
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from engine.commands import flags
from engine.commands.flags import Option
from engine.commands.terminal import Terminal, table

OPTIONS = [
    flags.WORKDIR,
    Option("data", None, "One image or slide."),
    Option("output", "explain.html", "The page to write."),
    Option("layer", "", "Show the feature maps of this convolution only."),
    Option("evidence_for", "", "The class or finding of the heat map; the favoured one if empty."),
    flags.THRESHOLD,
    flags.MODEL_FILE,
]
SETTINGS = flags.MODEL_SETTINGS


def run(options: SimpleNamespace, settings: dict[str, Any], terminal: Terminal) -> None:
    from engine.workflows.explain import explain
    from engine.workflows.predict import load

    page = flags.output_file(options.output, ".html")
    model = load(options.workdir, options.config, options.threshold, **settings)
    asked = options.layer, terminal, options.evidence_for
    print(table(explain(model, Path(options.data), page, *asked)))
    terminal.say(f"Open {page}.")
