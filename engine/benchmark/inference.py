"""Prediction speed: one image, a folder, arrays and a slide."""

import functools
from pathlib import Path

from engine.benchmark.bench import Bench
from engine.benchmark.job import Job
from engine.benchmark.training import CNN7_BN


def trained(bench: Bench, *flags: str) -> Path:
    """A run to predict with. What it has learned does not change its speed."""
    run = bench.scratch / "run"
    bench.train(bench.material.folder(160), *flags, "--epochs=1", run=run)
    return run


def predict(bench: Bench) -> None:
    run = trained(bench, *CNN7_BN)
    command = functools.partial(
        bench.command, "predict", f"--workdir={run}", f"--output={bench.scratch / 'ours.csv'}"
    )
    most = bench.examples or 57_458
    for count in (1, max(2, most // 10), most):
        data = bench.material.folder(count, labelled=False)
        job = Job("predict", data.manifest, batch_size=32)
        contenders = {"patchjet": functools.partial(command, f"--data={data.path}")} | bench.jobs(
            job, "pytorch", "keras"
        )
        if count < most:  # saves the peers' models and fills our compilation cache
            bench.measure(contenders, 1)
        bench.row(f"predict {count:,} files, warm process", "seconds", bench.measure(contenders))
    arrays = {
        "patchjet": lambda: bench.job("patchjet", Job("arrays", str(run), batch_size=2048)),
        "pytorch": lambda: bench.job("pytorch", Job("arrays", data.manifest)),
    }
    bench.row("predict arrays from Python", "images_per_second", bench.measure(arrays))


def slide(bench: Bench) -> None:
    """The default PCam model. Its floor is the same model on arrays in memory."""
    side = bench.examples or 40_000
    run = trained(bench, "--config=pcam")
    bench.material.slide(side)
    contenders = {
        "slide": lambda: bench.job("patchjet", Job("slide", str(run))),
        "arrays": lambda: bench.job("patchjet", Job("arrays", str(run), batch_size=2048)),
    }
    bench.row(f"tiles of a {side:,}x{side:,} slide", "images_per_second", bench.measure(contenders))
