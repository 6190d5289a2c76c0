"""How time and memory grow with the data, up to the size of Kaggle's PCam."""

import functools
import shutil

from engine import host
from engine.benchmark import inference
from engine.benchmark.bench import Bench
from engine.benchmark.job import RATE, Job, Result
from engine.benchmark.training import CNN7_BN
from engine.benchmark.workloads import Folder


def commands(bench: Bench) -> None:
    """Each command on some images and on ten times as many: cold data, warm compilation."""
    typo = functools.partial(bench.command, "--config=pcam", "--epoch=1", status=2)
    bench.row("--help", "seconds", bench.measure({"patchjet": lambda: bench.command("--help")}))
    bench.row("a mistyped flag", "seconds", bench.measure({"patchjet": typo}))
    count, run = bench.examples or 1000, inference.trained(bench, *CNN7_BN)
    small, large = bench.workloads.folder(count), bench.workloads.folder(10 * count)
    floors = bench.job(Job("floors", small.path))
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
        sizes = {f"{d.count:,} images": functools.partial(timed, name, d) for d in (large, small)}
        floor = {"floor: decoding": {"seconds": large.count / floors["decoded_per_second"]}}
        bench.row(name, "seconds", bench.measure(sizes) | floor, compared=False)


def full_size(bench: Bench) -> None:
    count = bench.examples or 220_025
    _from_the_cache(bench, count)
    if bench.wants(title := f"predict {count * 57_458 // 220_025:,} TIFFs"):
        predicted = inference.submission(bench, inference.trained(bench, *CNN7_BN), count)[1]
        bench.row(title, "seconds", {"patchjet": predicted})
    for suffix in (".jpg", ".tif"):
        if bench.wants(title := f"stream loader alone, {suffix} shards"):
            _loader(bench, bench.workloads.folder(min(count // 2, 40_000), suffix), suffix, title)


def _from_the_cache(bench: Bench, count: int) -> None:
    building = f"index and decode {count:,} TIFFs on {host.cores()} cores"
    by_feed, start = "cnn7_bn by feed", "warm start"
    stream = "stream from the cache, beside reading its file"
    growth = "streaming from the first to the third epoch"
    if not bench.wants(building, by_feed, start, stream, growth):
        return
    data = bench.workloads.folder(count)
    if bench.wants(building):
        _first_pass(bench, data, building)
    else:
        bench.job(Job("index", data.path))
    if bench.wants(by_feed, start):
        bench.job(Job("resident", bench.workloads.folder(160).path))  # compiles the step
        feeds = {f: functools.partial(bench.job, Job(f, data.path)) for f in ("stream", "resident")}
        results = bench.measure(feeds)
        bench.row(by_feed, RATE, results)
        bench.row(start, "first_step_seconds", results)
    if bench.wants(stream):
        job = Job("", data.path, batch_size=512, epochs=1)
        tasks = {"patchjet": "load_cached", "floor": "read_cache"}
        jobs = {n: functools.partial(bench.job, job._replace(task=own)) for n, own in tasks.items()}
        bench.row(stream, RATE, bench.measure(jobs))
    if bench.wants(growth):
        epochs = bench.job(Job("stream_epochs", data.path, "dense1", batch_size=256, epochs=3))
        bench.row(growth, "growth_gb", {"patchjet": epochs})
    shutil.rmtree(data.path)


def _first_pass(bench: Bench, data: Folder, title: str) -> None:
    def index() -> Result:
        shutil.rmtree(bench.cache, ignore_errors=True)
        return bench.job(Job("index", data.path))

    floor = {"floor": lambda: bench.job(Job("read", data.path))}
    keras = bench.once(Job("load", data.manifest), "keras")
    results = bench.measure(floor | keras | {"patchjet": index})  # last: its cache serves below
    bench.row(title, RATE, {n: results[n] for n in ("patchjet", "keras")})
    bench.row(title.replace("index and decode", "only read"), RATE, {"floor": results["floor"]})
    bench.row("only decode, on one core", "decoded_per_second", {"floor": results["floor"]})


def _loader(bench: Bench, data: Folder, suffix: str, title: str) -> None:
    shards = bench.fresh() / "shards"
    bench.command("pack", "--config=pcam", f"--data={data.path}", f"--output={shards}")
    contenders = ("patchjet", "tf.data") if suffix == ".jpg" else ("patchjet",)  # it has no TIFF
    results = bench.measure(bench.jobs(Job("load", str(shards), batch_size=256), *contenders))
    bench.row(title, RATE, results)
