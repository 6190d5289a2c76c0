"""Running one suite in a scratch folder."""

import tempfile
from pathlib import Path
from typing import Any

from engine import host
from engine.benchmark import accuracy, gpu, inference, scale, training
from engine.benchmark.bench import Bench
from engine.progress import Progress

SUITES = {
    "train": training.reference,
    "networks": training.networks,
    "predict": inference.predict,
    "slide": inference.slide,
    "commands": scale.commands,
    "scale": scale.full_size,
    "accuracy": accuracy.time_to_accuracy,
    "gpu": gpu.suite,
}


def run(
    suite: str,
    output: Path,
    data: str,
    examples: int,
    repeats: int,
    cache_dir: str,
    progress: Progress,
) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory(dir=host.cache_folder(cache_dir, "benchmark")) as scratch:
        bench = Bench(suite, output, data, examples, max(repeats, 1), Path(scratch), progress)
        SUITES[suite](bench)
    return bench.rows
