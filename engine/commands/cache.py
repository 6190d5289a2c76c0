"""Show the size of the cache, or clear it. Nothing in it is needed by a run folder.

patchjet cache [--clear]
"""

import shutil
from types import SimpleNamespace
from typing import Any

from engine import host
from engine.commands.flags import Option
from engine.commands.terminal import Terminal

OPTIONS = [Option("clear", False, "Delete it.")]
SETTINGS = ["cache_dir"]


def run(options: SimpleNamespace, settings: dict[str, Any], terminal: Terminal) -> None:
    roots = filter(host.is_own, host.cache_roots(settings.get("cache_dir", "")))
    for folder in (root / part for root in roots for part in host.CACHE_PARTS):
        if folder.is_dir():
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            if options.clear:
                shutil.rmtree(folder)
            print(f"{size / 1e6:10,.1f} MB  {folder}" + "  deleted" * options.clear)
