"""Train a grid of settings, seeds and folds, and rank it by validation AUC.

patchjet sweep --config=pcam --data=PATH --workdir=DIR --vary=optimizer=sgd,adam --folds=5
"""

from types import SimpleNamespace
from typing import Any

from engine.commands import flags
from engine.commands.flags import Option
from engine.commands.terminal import Terminal, results
from engine.errors import UserError

_VARY = "SETTING=A,B or SETTING=0..9, for any setting or `recipe`. May be repeated."
OPTIONS = [flags.CONFIG, Option("vary", [], _VARY)]
SETTINGS = sorted({*flags.EVERY_SETTING} - {"fold", "coordinator", "num_processes", "process_id"})


def run(options: SimpleNamespace, settings: dict[str, Any], terminal: Terminal) -> None:
    vary = dict(map(flags.variation, options.vary))
    if len(vary) < len(options.vary):
        raise UserError("--vary names one setting twice. List its values once, with commas.")

    from engine.workflows.sweep import sweep

    results(sweep(options.config, vary, terminal, **settings), settings["workdir"], terminal)
