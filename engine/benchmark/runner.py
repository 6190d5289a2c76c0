"""Running one suite in a scratch folder."""

import tempfile
from pathlib import Path
from typing import Any

from engine import host
from engine.benchmark import accuracy, compiled, gpu, inference, kinds, scale, small, training
from engine.benchmark.bench import Bench
from engine.errors import UserError

SUITES = {
    "train": training.reference,
    "networks": training.networks,
    "predict": inference.predict,
    "slide": inference.slide,
    "inputs": kinds.suite,
    "commands": scale.commands,
    "scale": scale.full_size,
    "accuracy": accuracy.held_out,
    "sealed": accuracy.sealed,
    "small": small.suite,
    "gpu": gpu.suite,
    "compiled": compiled.suite,
}
_FILTERED = ("train", "networks", "predict", "inputs", "scale", "accuracy", "sealed")


def run(suite: str, cache_dir: str, rows: str = "", **options: Any) -> list[str]:
    """A line for each of the suite's results. `options` are the other fields of `Bench`."""
    if rows and suite not in _FILTERED:
        raise UserError(f"--rows is for the suites {', '.join(_FILTERED)}.")
    with tempfile.TemporaryDirectory(dir=host.cache_folder(cache_dir, "benchmark")) as scratch:
        bench = Bench(suite, scratch=Path(scratch), only=rows, **options)
        SUITES[suite](bench)
    if not bench.lines:
        raise UserError(f"No row of --suite={suite} has a title that matches --rows={rows}.")
    return bench.lines
