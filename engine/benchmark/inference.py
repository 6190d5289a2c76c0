"""Prediction speed: one image, a folder, arrays and a slide."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from engine.benchmark.bench import Bench, alike
from engine.benchmark.job import RATE, Job, Result
from engine.benchmark.training import CNN7_BN, JET, RESNET, transformer
from engine.models.blueprints import BLUEPRINTS

_RUNTIMES = ("onnxruntime", "openvino")


def trained(bench: Bench, *flags: str, count: int = 160) -> Path:
    """A run to predict with. What it has learned does not change its speed."""
    run = bench.fresh()
    bench.train(bench.workloads.folder(count).path, *flags, "--epochs=1", run=run)
    return run


def submission(bench: Bench, run: Path, trained_on: int, cold: bool = False) -> tuple[int, Result]:
    """Predicts a test set in Kaggle's proportion to the training set, and gives its size."""
    data = bench.workloads.folder(trained_on * 57_458 // 220_025, labelled=False)
    flags = f"--workdir={run}", f"--data={data.path}", f"--output={run}/submission.csv"
    return data.count, bench.command("predict", *flags, "--format=kaggle", cold=cold)


def predict(bench: Bench) -> None:
    most = bench.examples or 57_458
    counts = (1, max(2, most // 10), most)
    _scoring(bench, Job("", model="jet", batch_size=2048), lambda: JET, counts)
    _scoring(bench, Job("", batch_size=2048), lambda: CNN7_BN, counts)
    small = "--batch_size=4", "--freeze=13"  # only so that the run is soon there
    _scoring(bench, Job("", model="resnet18", batch_size=512), lambda: RESNET)
    _scoring(
        bench,
        Job("", "", "vit", 224, batch_size=16),
        lambda: (*transformer(bench, 224)[:-1], *small),
    )


def _scoring(
    bench: Bench, job: Job, flags: Callable[[], Sequence[str]], counts: Sequence[int] = ()
) -> None:
    """`job.batch_size` is the arrays that patchjet is given in one call."""
    arrays = f"{job.model}, predict arrays from Python"
    files = {count: f"{job.model}, predict {count:,} files, warm process" for count in counts}
    if not bench.wants(arrays, *files.values()):
        return
    run, one = trained(bench, *flags(), count=20), bench.workloads.folder(1, labelled=False)
    peer = _exported(bench, run, job._replace(manifest=one.manifest, batch_size=32))
    if bench.wants(arrays):
        ours = alike(job._replace(task="arrays", manifest=str(run)), "patchjet")
        peers = alike(
            peer._replace(task="arrays", batch_size=min(32, job.batch_size)), "pytorch", *_RUNTIMES
        )
        bench.rates(arrays, ours | peers)
    command = ("predict", f"--workdir={run}", f"--output={bench.scratch / 'ours.csv'}")
    keras = ["keras"] if job.model in BLUEPRINTS else []
    for count in (count for count, title in files.items() if bench.wants(title)):
        data = bench.workloads.folder(count, labelled=False)
        predicted = functools.partial(bench.command, *command, f"--data={data.path}")
        own = peer._replace(task="predict", manifest=data.manifest)
        contenders = {"patchjet": predicted} | bench.jobs(own, "pytorch", *_RUNTIMES)
        predicted()  # fills our compilation cache
        for name in keras:
            if not (bench.scratch / f"{job.model}.keras").exists():
                bench.job(own._replace(manifest=one.manifest), name)  # saves its model
            contenders |= bench.once(own, name)
        bench.row(files[count], "seconds", bench.measure(contenders))


def _exported(bench: Bench, run: Path, job: Job) -> Job:
    """The peers' job, once PyTorch has saved its network and the runtimes are tuned."""
    job = job._replace(exports=str(bench.fresh()))
    bench.command("export", f"--workdir={run}", f"--output={job.exports}/patchjet.onnx")
    bench.job(job._replace(task="export"), "pytorch")
    for runtime in _RUNTIMES:
        tried = bench.job(job._replace(task="tune"), runtime).get("tried", [])
        bench.tuning[f"{job.model}, {runtime}"] = tried
    return job


def slide(bench: Bench) -> None:
    """The default PCam model. Its floor is the same model on arrays in memory."""
    side = bench.examples or 40_000
    run = trained(bench, "--config=pcam")
    mapped = Job("slide", str(bench.workloads.slide(side)), pretrained=str(run))
    contenders = {
        "slide": lambda: bench.job(mapped),
        "arrays": lambda: bench.job(Job("arrays", str(run), batch_size=2048)),
    }
    bench.row(f"tiles of a {side:,}x{side:,} slide", RATE, bench.measure(contenders))
