"""Prediction speed: one image, a folder, arrays and a slide."""

import functools
from pathlib import Path

from engine.benchmark.bench import Bench
from engine.benchmark.job import RATE, Job, Result
from engine.benchmark.training import CNN7_BN


def trained(bench: Bench, *flags: str) -> Path:
    """A run to predict with. What it has learned does not change its speed."""
    run = bench.scratch / "run"
    bench.train(bench.workloads.folder(160).path, *flags, "--epochs=1", run=run)
    return run


def submission(bench: Bench, run: Path, trained_on: int, cold: bool = False) -> tuple[int, Result]:
    """Predicts a test set in Kaggle's proportion to the training set, and gives its size."""
    data = bench.workloads.folder(trained_on * 57_458 // 220_025, labelled=False)
    flags = f"--workdir={run}", f"--data={data.path}", f"--output={run}/submission.csv"
    return data.count, bench.command("predict", *flags, "--format=kaggle", cold=cold)


def predict(bench: Bench) -> None:
    run = trained(bench, *CNN7_BN)
    command = ("predict", f"--workdir={run}", f"--output={bench.scratch / 'ours.csv'}")
    most = bench.examples or 57_458
    for count in (1, max(2, most // 10), most):
        data = bench.workloads.folder(count, labelled=False)
        ours = {"patchjet": functools.partial(bench.command, *command, f"--data={data.path}")}
        contenders = ours | bench.jobs(Job("predict", data.manifest), "pytorch", "keras")
        if count < most:  # saves the peers' models and fills our compilation cache
            bench.measure(contenders, 1)
        bench.row(f"predict {count:,} files, warm process", "seconds", bench.measure(contenders))
    arrays = bench.jobs(Job("arrays", str(run), batch_size=2048), "patchjet")
    arrays |= bench.jobs(Job("arrays", data.manifest), "pytorch")
    bench.row("predict arrays from Python", RATE, bench.measure(arrays))


def slide(bench: Bench) -> None:
    """The default PCam model. Its floor is the same model on arrays in memory."""
    side = bench.examples or 40_000
    run = trained(bench, "--config=pcam")
    bench.workloads.slide(side)
    contenders = {
        "slide": lambda: bench.job(Job("slide", str(run))),
        "arrays": lambda: bench.job(Job("arrays", str(run), batch_size=2048)),
    }
    bench.row(f"tiles of a {side:,}x{side:,} slide", RATE, bench.measure(contenders))
