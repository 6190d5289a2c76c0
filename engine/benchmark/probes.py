"""patchjet's side of the measurements that no command makes. `manifest` is --data, or a run."""

import functools
import math
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from engine import assembly, host, parallel, recipes
from engine.benchmark.job import RATE, Job, Result, serve, step_rate, work_rate
from engine.benchmark.programs import Programs
from engine.config import Config
from engine.data import dataset, files, sources
from engine.data.feeds import feeds
from engine.data.feeds.lanes import Batch, Lanes
from engine.data.pixels import decode
from engine.data.sources import feature_files
from engine.data.stores import InMemory
from engine.progress import Advance, EpochEnded, Event, quiet
from engine.training import devices, dispatch, initial_weights
from engine.workflows.predict import load
from engine.workflows.train import train

_WINDOW_SECONDS = 12
_RESIDENT_BATCHES = 32
_ENDLESS = 10**9  # steps


def _random_images(job: Job, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, *job.shape), dtype=np.uint8)


def _steps(
    job: Job, precision: str, most_devices: int | None = None, batches: int = _RESIDENT_BATCHES
) -> tuple[Callable[[int], float], int]:
    """run(n), which takes n more dispatches and sums all losses so far; and the images in one."""
    config = Config(model=job.model, image_size=job.image_size, channels=job.channels)
    config = config.replace(optimizer=job.optimizer, schedule="constant", norm_group=job.norm_group)
    config = recipes.configure(job.recipe) if job.recipe else config
    config = config.replace(precision=precision, batch_size=job.batch_size, width=job.width)
    sharding, rows = devices.by_lane(job.batch_size, most_devices), np.arange(job.batch_size)
    transformer = "dinov2-small" if config.model == "vit" else ""
    programs = Programs(config, sharding, batches * job.batch_size, transformer)
    step, store = programs.step, InMemory(_random_images(job, job.batch_size))
    examples = (np.tile(column, batches) for column in (rows, rows % 2, np.ones(len(rows))))
    feed = feeds.ResidentFeed(store, Batch(*examples), programs.lanes, sharding)
    state = step.first_state(initial_weights.fresh(step, 0, store, rows), 0, 1e-3, _ENDLESS)
    state, train = jax.device_put(state, devices.everywhere(sharding)), programs.train()[0]
    work: Any = next(feed.batches(0))
    if programs.steps > 1:
        work = dispatch.as_work(next(feed.stretches(0, 0, 0))._replace(stop=_ENDLESS), 0, sharding)

    queue = 1

    def run(count: int) -> float:
        nonlocal state, queue
        while taken := min(count, queue):  # as the loop does
            started = time.monotonic()
            for _ in range(taken):
                state = train(state, work)
            jax.block_until_ready(state)
            count, queue = count - taken, devices.next_queue(taken, time.monotonic() - started)
        return float(np.array(state.totals)[0])

    return run, programs.steps * job.batch_size


def precision(job: Job) -> Result:
    """How far the first step's loss in bfloat16 is from that in float32."""
    exact, rounded = (_steps(job, kind, batches=1)[0](1) for kind in ("float32", "bfloat16"))
    return {"relative_difference": abs(rounded / exact - 1)}


def floors(job: Job) -> Result:
    """What the machine can do: matrix products, memory traffic, transfers, and decoding."""
    sharding = devices.by_lane(jax.device_count())
    count, side = sharding.mesh.size, 1024 if jax.default_backend() == "cpu" else 8192
    matrices = jax.device_put(np.ones((count, side, side), devices.compute_type("auto")), sharding)
    long = jax.device_put(np.ones((count, 2**26), np.float32), sharding)
    block = _random_images(job, 1024 * count)
    send = functools.partial(jax.device_put, device=sharding, may_alias=False)
    product, double = jax.jit(lambda m: m @ m), jax.jit(lambda x: 2 * x)
    return {
        "gflops": _rate(lambda: product(matrices), 2 * count * side**3) / 1e9,
        "memory_gb_per_second": _rate(lambda: double(long), 2 * long.nbytes) / 1e9,
        "transferred_per_second": _rate(lambda: send(block), len(block)),
        "decoded_per_second": _decoding_rate(job, _files(job)),
    }


def _rate(work: Callable[[], object], amount: int) -> float:
    """`amount` per second, if each call of `work` does that much."""

    def run(times: int) -> None:
        for _ in range(times):
            jax.block_until_ready(work())

    return step_rate(run, amount)[RATE]


def _files(job: Job) -> list[files.Location]:
    return files.locations(sources.Source(job.manifest).unlabelled())


def _decoding_rate(job: Job, found: list[files.Location]) -> float:
    """On one core, of files that are in memory."""
    sample, form = found[:256], decode.PixelFormat(job.image_size, job.channels, "area", 0)
    return _rate(lambda: decode.decode(sample, form), len(sample))


def read(job: Job) -> Result:
    """The floors of `index`: getting the files' bytes on all cores, and decoding alone."""

    def fetch(chunk: list[files.Location]) -> int:
        files.read_ahead(chunk)
        return sum(len(files.read_bytes(location)) for location in chunk)

    found, started = _files(job), time.perf_counter()
    sum(parallel.in_processes(fetch, parallel.chunks(found, 256)))
    rate = len(found) / (time.perf_counter() - started)
    return {RATE: rate, "decoded_per_second": _decoding_rate(job, found)}


def _surveyed(job: Job, keep_pixels: bool) -> dataset.Dataset:
    found, inputs = assembly.find(recipes.configure("pcam", data=job.manifest))
    return inputs.load(found, keep_pixels, quiet)


def index(job: Job) -> Result:
    """Listing, labelling and decoding into the cache."""
    started = time.perf_counter()
    return {RATE: len(_surveyed(job, True).index) / (time.perf_counter() - started)}


def _cache_file() -> Path:
    """The largest file of decoded pixels, which is first dropped from memory."""
    path = max(host.cache_folder("", "pixels").glob("*/pixels"), key=os.path.getsize)
    with path.open("rb") as file:
        host.advise(file.fileno(), "DONTNEED", 0, 0)
    return path


def read_cache(job: Job) -> Result:
    """The floor of streaming from the cache: its file, read from the disk in order."""
    path, block, started = _cache_file(), bytearray(2**25), time.perf_counter()
    with path.open("rb", buffering=0) as file:
        while file.readinto(block):
            pass
    return {RATE: path.stat().st_size / math.prod(job.shape) / (time.perf_counter() - started)}


def load_only(job: Job, cached: bool = False) -> Result:
    """The stream feed with no model behind it."""
    data, sharding = _surveyed(job, cached), devices.by_lane(job.batch_size)
    rows = data.index["first"].to_numpy()
    lanes = Lanes(len(rows), job.batch_size, feeds.SHARD_RUN if files.neighbours(data.index) else 1)
    feed = feeds.StreamFeed(data.store, Batch(rows, 0 * rows, np.ones(len(rows))), lanes, sharding)
    for epoch in range(job.epochs):
        if cached:
            _cache_file()
        started = time.perf_counter()
        for batch in feed.batches(0, epoch):
            batch.inputs.block_until_ready()
    return {RATE: len(rows) / (time.perf_counter() - started)}


class _Enough(Exception):
    pass


def _watched(job: Job, feed: str, whole: bool) -> Result:
    """Trains `whole` epochs, or for a few seconds, and notes when and how fast steps ran."""
    marks: list[tuple[float, int]] = []
    memory = []

    def watch(event: Event) -> None:
        if isinstance(event, EpochEnded):
            memory.append(psutil.Process().memory_info().rss / 1e9)
        elif isinstance(event, Advance) and event.stage.startswith("epoch 1/"):
            marks.append((time.time(), event.done))
            if not whole and marks[-1][0] - marks[0][0] > _WINDOW_SECONDS:
                raise _Enough

    folder = os.path.join(os.environ["XDG_CACHE_HOME"], f"run{time.time_ns()}")
    config = recipes.configure("pcam:reference", data=job.manifest, workdir=folder, feed=feed)
    config = config.replace(model=job.model, batch_size=job.batch_size, epochs=job.epochs)
    try:
        train(config.replace(balanced_subset=0, patience=0, report=False), watch)
    except _Enough:
        memory.append(psutil.Process().memory_info().rss / 1e9)
    (since, before), (until, after) = marks[(len(marks) - 1) // 3], marks[-1]
    return {
        "first_step_seconds": marks[0][0] - psutil.Process().create_time(),
        RATE: (after - before) / max(until - since, 1e-9),
        "growth_gb": memory[-1] - memory[0],
    }


def arrays(job: Job) -> Result:
    model, images = load(job.manifest), _random_images(job, job.batch_size)
    return {RATE: _rate(lambda: model.predict(images), len(images))}


def score(job: Job) -> Result:
    """The second class's probability and whether it is called, for the manifest's array."""
    model = load(job.saved)
    table = model.predict(np.load(job.manifest))
    called = table["prediction"] == model.decision.classes[1]
    return {"probabilities": table[model.decision.columns[1]].tolist(), "called": called.tolist()}


def _tiles_scored(model: Any, slide: str, maps: Path | None = None) -> int:
    counted = [0]

    def watch(event: Event) -> None:
        if isinstance(event, Advance) and event.unit == "tiles":
            counted[0] = event.total

    model.predict(slide, watch, maps)
    return counted[0]


def slide(job: Job) -> Result:
    model = load(job.pretrained)
    model.predict(_random_images(job, 2048))  # compiles
    started = time.perf_counter()
    return {RATE: _tiles_scored(model, job.manifest) / (time.perf_counter() - started)}


def _whole(work: Callable[[Job, Path], int]) -> Callable[[Job], Result]:
    """`work` gets an empty folder each time, so that it finds nothing done but compiling."""

    def once(job: Job) -> int:
        return work(job, Path(tempfile.mkdtemp(dir=os.environ["XDG_CACHE_HOME"])))

    return lambda job: work_rate(functools.partial(once, job))


def _decode(job: Job, folder: Path) -> int:
    config = recipes.configure("images", data=job.manifest, cache_dir=folder, channels=1)
    found, inputs = assembly.find(config)
    return len(inputs.load(found, True, quiet).index)


def _embed(job: Job, folder: Path) -> int:
    from engine.workflows.embed import embed

    given = {"encoder": job.pretrained, "data": job.manifest, "image_size": job.image_size}
    embed(recipes.configure("slides", **given), folder)
    return feature_files.at(folder / "features.h5").shape[0]


def _trained(job: Job, folder: Path, recipe: str, **settings: Any) -> Any:
    given = {"data": job.manifest, "workdir": folder / "run", "cache_dir": folder, "report": False}
    return train(recipes.configure(recipe, **given, **settings))


def _bags(job: Job, folder: Path) -> int:
    settings = {"epochs": job.epochs, "width": job.width, "batch_size": job.batch_size}
    return len(_trained(job, folder, "slides", **settings).examples())


def _train_and_evaluate(job: Job, folder: Path) -> int:
    """With a network so small that it does not hide what labels and scores cost."""
    from engine.workflows.evaluate import evaluate

    small = {"image_size": job.image_size, "width": 8, "stages": 2, "batch_size": 64}
    run = _trained(job, folder, "images", epochs=1, optimizer="adamw", **small)
    evaluate(run.path, report=False)
    return len(run.examples())


if __name__ == "__main__":
    host.collect_rarely()  # as the command line does
    devices.prepare()
    serve(
        gpus=lambda job: {"gpus": sum(device.platform == "gpu" for device in jax.devices())},
        precision=precision,
        floors=floors,
        index=index,
        read=read,
        arrays=arrays,
        score=score,
        slide=slide,
        map=_whole(lambda job, maps: _tiles_scored(load(job.pretrained), job.manifest, maps)),
        decode=_whole(_decode),
        embed=_whole(_embed),
        bags=_whole(_bags),
        train_and_evaluate=_whole(_train_and_evaluate),
        step=lambda job: step_rate(*_steps(job, "auto")),
        step_on_one_device=lambda job: step_rate(*_steps(job, "auto", 1)),
        load=load_only,
        load_cached=functools.partial(load_only, cached=True),
        read_cache=read_cache,
        resident=lambda job: _watched(job, "resident", whole=False),
        stream=lambda job: _watched(job, "stream", whole=False),
        stream_epochs=lambda job: _watched(job, "stream", whole=True),
    )
