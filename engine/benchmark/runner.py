"""Running one suite in a scratch folder."""

import tempfile
from pathlib import Path
from typing import Any

from engine import host
from engine.benchmark import accuracy, compiled, gpu, inference, scale, training
from engine.benchmark.bench import Bench

SUITES = {
    "train": training.reference,
    "networks": training.networks,
    "predict": inference.predict,
    "slide": inference.slide,
    "commands": scale.commands,
    "scale": scale.full_size,
    "accuracy": accuracy.time_to_accuracy,
    "gpu": gpu.suite,
    "compiled": compiled.suite,
}


def run(suite: str, cache_dir: str, **options: Any) -> list[str]:
    """A line for each of the suite's results. `options` are the other fields of `Bench`."""
    with tempfile.TemporaryDirectory(dir=host.cache_folder(cache_dir, "benchmark")) as scratch:
        bench = Bench(suite, scratch=Path(scratch), **options)
        SUITES[suite](bench)
    return bench.lines
