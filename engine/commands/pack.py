"""Pack images into TFRecord shards, for slow shared file systems.

patchjet pack --config=pcam --data=PATH --output=DIR
"""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from engine.commands import flags
from engine.commands.flags import Option
from engine.commands.terminal import Terminal
from engine.config import LABELS, names_in

OPTIONS = [flags.CONFIG, Option("output", None, "A new folder for the shards.")]
SETTINGS = ["data", "download", "cache_dir", *names_in(LABELS)]


def run(options: SimpleNamespace, settings: dict[str, Any], terminal: Terminal) -> None:
    from engine import recipes
    from engine.workflows.pack import pack

    config = recipes.configure(options.config, **settings)
    print(json.dumps(pack(config, Path(options.output), terminal)))
