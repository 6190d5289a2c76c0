"""Train a model, or resume its run.

  patchjet --config=pcam --data=PATH --workdir=RUN

The recipe that --config names gives every default. The run's config.json records them.
"""

import shlex
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from engine.commands import flags
from engine.commands.terminal import Terminal, figure, printable

OPTIONS = [flags.CONFIG]
SETTINGS = flags.EVERY_SETTING


def run(options: SimpleNamespace, settings: dict[str, Any], terminal: Terminal) -> None:
    from engine import recipes

    default_folder = Path("runs", Path(options.config.replace(":", "_")).stem)
    config = recipes.configure(options.config, **{"workdir": default_folder} | settings)

    from engine.training import cluster
    from engine.workflows.train import train

    finished = train(config, lambda event: terminal(event) if cluster.is_leader() else None)
    if cluster.is_leader():
        print(printable(_summary(finished.metrics)))
        program = "python launch.py" if sys.argv[0].endswith("launch.py") else "patchjet"
        restore = shlex.join(
            [f"--workdir={finished.path}", *[f"--config={config.config}"] * finished.own_model]
        )
        if config.report:
            terminal.say(f"Open {finished.path / 'report.html'}.")
        terminal.say(f"Next: {program} evaluate {restore}")
        terminal.say(f"      {program} predict {restore} --data=PATH --output=predictions.csv")


def _summary(metrics: dict[str, Any]) -> str:
    from engine.evaluation.scored import cautions

    positive = metrics["positive_class"]
    lines = [
        f"Validation: {metrics['examples']:,} examples, {metrics['split_method']}.",
        f"Epoch {metrics['epoch']}, "
        + (f"positive class {positive}." if positive else "means over classes."),
    ]
    for name in ("auc", "accuracy", "sensitivity", "specificity"):
        interval = metrics["intervals"][name]
        within = f"  (95%: {interval[0]:.4f} to {interval[1]:.4f})" if interval else ""
        lines.append(f"  {name:<12}{figure(metrics[name])}{within}")
    lines.append(f"  {'majority':<12}{metrics['majority_accuracy']:.4f}")
    if undefined := metrics.get("undefined"):
        lines.append(f"Undefined here, and in no mean: {', '.join(undefined)}.")
    lines += filter(None, [metrics.get("no_interval"), *cautions(metrics)])
    if metrics["skipped"]:
        lines.append(f"Files left out: {metrics['skipped']:,}; see skipped.csv.")
    return "\n".join(lines)
