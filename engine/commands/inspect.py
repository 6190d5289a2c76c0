"""Look at a data set before training: balance, faults, duplicates, leaks and samples.

patchjet inspect --config=pcam --data=PATH --output=F.html
"""

from types import SimpleNamespace
from typing import Any

from engine.commands import flags
from engine.commands.flags import Option
from engine.commands.terminal import Terminal, printable
from engine.config import LABELS, PIXELS, SPLITS, names_in

OPTIONS = [flags.CONFIG, Option("output", "inspect.html", "The page to write.")]
SETTINGS = ["data", "download", "cache_dir", "shareable", *names_in(LABELS, SPLITS, PIXELS)]


def run(options: SimpleNamespace, settings: dict[str, Any], terminal: Terminal) -> None:
    from engine import recipes
    from engine.workflows.inspect import inspect

    page = flags.output_file(options.output, ".html")
    findings = inspect(recipes.configure(options.config, **settings), page, terminal)
    headlines = "\n".join(finding.headline for finding in findings)
    print(printable(headlines or "Nothing needs attention."))
    terminal.say(f"Open {page}.")
