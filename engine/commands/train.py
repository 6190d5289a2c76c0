"""Train a model, or resume its run.

  patchjet --config=pcam --data=PATH --workdir=RUN
  patchjet --continue_from=RUN --epochs=5 --workdir=NEW_RUN

The recipe that --config names gives every default. The run's config.json records them.
"""

import shlex
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from engine.commands import flags
from engine.commands.terminal import Terminal, printable
from engine.errors import UserError

OPTIONS = [
    flags.CONFIG._replace(default=""),
    flags.Option("continue_from", "", "A finished run to train on, with its settings and split."),
]
SETTINGS = flags.EVERY_SETTING


def run(options: SimpleNamespace, settings: dict[str, Any], terminal: Terminal) -> None:
    from engine import recipes

    if options.continue_from:
        config = recipes.continued(options.continue_from, options.config, **settings)
    elif options.config:
        default_folder = Path("runs", Path(options.config.replace(":", "_")).stem)
        config = recipes.configure(options.config, **{"workdir": default_folder} | settings)
    else:
        raise UserError(f"--config is required: {flags.CONFIG.help}")

    from engine.reports import words
    from engine.training import cluster
    from engine.workflows.train import train

    finished = train(config, lambda event: terminal(event) if cluster.is_leader() else None)
    if cluster.is_leader():
        print(printable(words.summary(finished.metrics)))
        program = "python launch.py" if sys.argv[0].endswith("launch.py") else "patchjet"
        restore = shlex.join(
            [f"--workdir={finished.path}", *[f"--config={config.config}"] * finished.own_model]
        )
        if config.report:
            terminal.say(f"Open {finished.path / 'report.html'}.")
        terminal.say(f"Next: {program} evaluate {restore}")
        terminal.say(f"      {program} predict {restore} --data=PATH --output=predictions.csv")
