"""Seconds to a good model. Results are remembered, so the suite resumes and reuses slow peers."""

import dataclasses
import functools
import statistics
from pathlib import Path

import xxhash

from engine import recipes
from engine.benchmark import processes
from engine.benchmark.bench import Bench
from engine.benchmark.job import Job
from engine.data import files
from engine.errors import UserError

_RECIPES = ("pcam:quick", "pcam:fast", "pcam", "pcam:best")
_SEEDS = (0, 1)
_VIEWS = 4  # for our recipes and the ResNet alike


def time_to_accuracy(bench: Bench) -> None:
    index = bench.workloads.index
    index = index[index["split"].isin(["train", "valid"])]
    if not bench.data or index["split"].nunique() < 2 or not Path(bench.data).is_dir():
        raise UserError("This suite needs --data with train/ and valid/ folders of real patches.")
    manifest = str(bench.scratch / "manifest.csv")
    index.rename(columns={"file": "path"})[["path", "label", "split"]].to_csv(manifest, index=False)
    digests = map(xxhash.xxh3_64_hexdigest, map(files.read_bytes, files.locations(index)))
    described = sorted(map("{}{}{}".format, index["split"], index["label"], digests))
    data_key = xxhash.xxh3_64_hexdigest("".join(described).encode())
    fine_tune = Job("fine_tune", manifest, "resnet18", batch_size=64, views=_VIEWS)
    peers = {
        "Keras cnn7_bn, early stopping": ("keras", Job("train", manifest, epochs=10, patience=3)),
        "PyTorch ResNet-18, 1 epoch": ("pytorch", fine_tune._replace(epochs=1)),
        "PyTorch ResNet-18, 3 epochs": ("pytorch", fine_tune._replace(epochs=3)),
    }
    for title, (contender, job) in peers.items():
        identity = [contender, job._replace(manifest=data_key)]
        result = processes.remembered(identity, functools.partial(bench.job, job, contender))
        for figure in ("auc", "seconds"):
            bench.row(title, figure, {contender: result})
    for recipe in _RECIPES:
        runs = {f"seed {seed}": _ours(bench, recipe, seed, data_key) for seed in _SEEDS}
        for figure in ("auc", "seconds"):
            mean = {figure: statistics.mean(run[figure] for run in runs.values())}
            bench.row(recipe, figure, {"mean": mean} | runs, compared=False)


def _ours(bench: Bench, recipe: str, seed: int, data_key: str) -> dict[str, float]:
    """A whole process with empty caches, so decoding and compiling are included."""
    settings = dataclasses.asdict(recipes.configure(recipe, seed=seed))
    source = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
    return processes.remembered(
        [settings, data_key, xxhash.xxh3_64_hexdigest(source)],
        lambda: bench.train(bench.data, f"--config={recipe}", f"--seed={seed}", cold=True),
    )
