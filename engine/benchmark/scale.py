"""How time and memory grow with the data, up to the size of Kaggle's PCam."""

import functools
import shutil

from engine import host
from engine.benchmark import inference
from engine.benchmark.bench import Bench
from engine.benchmark.job import Job, Result
from engine.benchmark.material import Folder
from engine.benchmark.training import CNN7_BN

_RATE = "images_per_second"


def commands(bench: Bench) -> None:
    """Each command on some images and on ten times as many: cold data, warm compilation."""
    typo = functools.partial(bench.command, "--config=pcam", "--epoch=1", status=2)
    bench.row("--help", "seconds", bench.measure({"patchjet": lambda: bench.command("--help")}))
    bench.row("a mistyped flag", "seconds", bench.measure({"patchjet": typo}))
    count, run = bench.examples or 1000, inference.trained(bench, *CNN7_BN)
    small, large = bench.material.folder(count), bench.material.folder(10 * count)
    floors = bench.job("patchjet", Job("floors", small.path))
    for figure in ("gflops", "memory_gb_per_second", "decoded_per_second"):
        bench.row("the machine", figure, {"floor": {figure: floors[figure]}})
    flags = {
        "train": (*CNN7_BN, "--epochs=1", "--workdir={}/run"),
        "evaluate": (f"--workdir={run}", "--split=all", "--output={}"),
        "predict": (f"--workdir={run}", "--output={}/out.csv"),
        "pack": ("--config=pcam", "--output={}/shards"),
        "inspect": ("--config=pcam", "--output={}/out.html"),
        "sweep": (*CNN7_BN, "--model=dense3", "--epochs=1", "--folds=3", "--workdir={}/run"),
        "baseline": ("--config=pcam", "--features=histogram,haralick", "--workdir={}/run"),
    }

    def timed(name: str, data: Folder) -> Result:
        folder = bench.fresh()
        given = [flag.replace("{}", str(folder)) for flag in flags[name]]
        return bench.command(name, *given, f"--data={data.path}", f"--cache_dir={folder}")

    for name in flags:
        timed(name, small)
        sizes = {
            f"{data.count:,} images": functools.partial(timed, name, data)
            for data in (large, small)
        }
        floor = {"floor: decoding": {"seconds": large.count / floors["decoded_per_second"]}}
        bench.row(name, "seconds", bench.measure(sizes) | floor, compared=False)


def full_size(bench: Bench) -> None:
    data = bench.material.folder(bench.examples or 220_025)
    _first_pass(bench, data)
    bench.job("patchjet", Job("resident", bench.material.folder(160).path))  # compiles the step
    feeds = {
        feed: functools.partial(bench.job, "patchjet", Job(feed, data.path))
        for feed in ("stream", "resident")
    }
    results = bench.measure(feeds)
    bench.row("cnn7_bn by feed", _RATE, results)
    bench.row("warm start", "first_step_seconds", results)
    epochs = bench.job(
        "patchjet", Job("stream_epochs", data.path, "dense1", batch_size=256, epochs=3)
    )
    bench.row("streaming from the first to the third epoch", "growth_gb", {"patchjet": epochs})
    shutil.rmtree(data.path)
    unlabelled = bench.material.folder(data.count * 57_458 // 220_025, labelled=False)
    flags = (f"--workdir={inference.trained(bench, *CNN7_BN)}", f"--data={unlabelled.path}")
    predicted = bench.command("predict", *flags, "--format=kaggle")
    bench.row(f"predict {unlabelled.count:,} TIFFs", "seconds", {"patchjet": predicted})
    for suffix in (".jpg", ".tif"):
        _loader(bench, bench.material.folder(min(data.count // 2, 40_000), suffix), suffix)


def _first_pass(bench: Bench, data: Folder) -> None:
    def index() -> Result:
        shutil.rmtree(bench.cache, ignore_errors=True)
        return bench.job("patchjet", Job("index", data.path))

    results = bench.measure(
        {
            "floor": lambda: bench.job("patchjet", Job("read", data.path)),
            "keras": lambda: bench.job("keras", Job("load", data.manifest)),
            "patchjet": index,  # last, so that its cache serves the next rows
        }
    )
    title = f"{data.count:,} TIFFs on {host.cores()} cores"
    bench.row(f"index and decode {title}", _RATE, {n: results[n] for n in ("patchjet", "keras")})
    bench.row(f"only read {title}", _RATE, {"floor": results["floor"]})
    bench.row("only decode, on one core", "decoded_per_second", {"floor": results["floor"]})


def _loader(bench: Bench, data: Folder, suffix: str) -> None:
    shards = bench.fresh() / "shards"
    bench.command("pack", "--config=pcam", f"--data={data.path}", f"--output={shards}")
    contenders = ("patchjet", "tf.data") if suffix == ".jpg" else ("patchjet",)  # it has no TIFF
    job = Job("load", str(shards), batch_size=256)
    bench.row(
        f"stream loader alone, {suffix} shards", _RATE, bench.measure(bench.jobs(job, *contenders))
    )
