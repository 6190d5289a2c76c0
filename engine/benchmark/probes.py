"""patchjet's side of the measurements that no command makes. `manifest` is --data, or a run."""

import os
import time
from typing import Any

import jax
import numpy as np
import psutil

from engine import host, parallel
from engine.benchmark.job import Job, Result, serve, step_rate
from engine.config import Config
from engine.data import dataset, files, sources
from engine.data.feeds import feeds
from engine.data.feeds.lanes import Batch, Lanes
from engine.data.inputs import InMemory
from engine.data.pixels import decode
from engine.data.pixels.cache import Decoding
from engine.models import classifier
from engine.progress import Advance, EpochEnded, Event, quiet
from engine.training import devices, start
from engine.training import step as steps
from engine.workflows import recipes
from engine.workflows.model import load
from engine.workflows.train import train

_WINDOW_SECONDS = 12


def _random_images(job: Job, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(
        256, size=(count, job.image_size, job.image_size, job.channels), dtype=np.uint8
    )


def _trainer(job: Job, precision: str, most_devices: int | None = None) -> tuple[Any, Any, Batch]:
    """The compiled step, a state and a batch."""
    config = Config(
        model=job.model,
        image_size=job.image_size,
        optimizer=job.optimizer,
        learning_rate=1e-3,
        schedule="constant",
        precision=precision,
    )
    method = steps.Method.of(classifier.build(config, 2, devices.compute_type(config)), config)
    images, rows = _random_images(job, job.batch_size), np.arange(job.batch_size, dtype=np.int32)
    state = steps.initial_state(
        method, start.fresh_variables(method, config, InMemory(images), rows), config, 1
    )
    sharding = devices.by_lane(job.batch_size, most_devices)
    batch = jax.device_put(Batch(images, rows % 2, np.ones(len(rows), np.float32)), sharding)
    return (
        steps.trainer(method, sharding),
        jax.device_put(state, devices.everywhere(sharding)),
        batch,
    )


def step(job: Job, most_devices: int | None = None) -> Result:
    trainer, state, batch = _trainer(job, "auto", most_devices)

    def run(count: int) -> None:
        nonlocal state
        for chunk in parallel.chunks(range(count), devices.most_queued_steps()):  # as the loop does
            for _ in chunk:
                state = trainer(state, batch)
            jax.block_until_ready(state)

    return step_rate(run, job.batch_size)


def precision(job: Job) -> Result:
    """How far the first step's loss in bfloat16 is from that in float32."""
    losses = []
    for kind in ("float32", "bfloat16"):
        trainer, state, batch = _trainer(job, kind)
        losses.append(float(trainer(state, batch).totals[0]))
    return {"relative_difference": abs(losses[1] / losses[0] - 1)}


def floors(job: Job) -> Result:
    """What the machine can do: matrix products, memory traffic, transfers, and decoding."""
    sharding = devices.by_lane(jax.device_count())
    count, side = sharding.mesh.size, 1024 if jax.default_backend() == "cpu" else 8192
    matrices = jax.device_put(np.ones((count, side, side), np.float32), sharding).astype(
        devices.compute_type(Config())
    )
    long = jax.device_put(np.ones((count, 2**26), np.float32), sharding)
    block = _random_images(job, 1024 * count)

    def rate(work: Any, amount: int) -> float:
        def run(times: int) -> None:
            for _ in range(times):
                jax.block_until_ready(work())

        return step_rate(run, amount)["images_per_second"]

    product, double = jax.jit(lambda m: m @ m), jax.jit(lambda x: 2 * x)
    return {
        "gflops": rate(lambda: product(matrices), 2 * count * side**3) / 1e9,
        "memory_gb_per_second": rate(lambda: double(long), 2 * long.nbytes) / 1e9,
        "transferred_per_second": rate(
            lambda: jax.device_put(block, sharding, may_alias=False), len(block)
        ),
        "decoded_per_second": _decoding_rate(job, _files(job)),
    }


def _files(job: Job) -> list[files.Location]:
    return files.locations(sources.find_unlabelled(Config(data=job.manifest)))


def _decoding_rate(job: Job, found: list[files.Location]) -> float:
    """On one core, of files that are in memory."""
    sample, form = found[:256], decode.PixelFormat(job.image_size, job.channels, "area", 0)
    rate = step_rate(lambda n: sum(len(decode.decode(sample, form)) for _ in range(n)), len(sample))
    return rate["images_per_second"]


def read(job: Job) -> Result:
    """The floors of `index`: getting the files' bytes on all cores, and decoding alone."""

    def fetch(chunk: list[files.Location]) -> int:
        files.read_ahead(chunk)
        return sum(len(files.read_bytes(location)) for location in chunk)

    found, started = _files(job), time.perf_counter()
    sum(parallel.in_processes(fetch, parallel.chunks(found, 256)))
    rate = len(found) / (time.perf_counter() - started)
    return {"images_per_second": rate, "decoded_per_second": _decoding_rate(job, found)}


def index(job: Job) -> Result:
    """Listing, labelling and decoding into the cache."""
    config, started = recipes.configure("pcam", data=job.manifest), time.perf_counter()
    data = dataset.survey(recipes.find(config), config.part(Decoding), True, quiet)
    return {"images_per_second": len(data.index) / (time.perf_counter() - started)}


def load_only(job: Job) -> Result:
    """The stream feed with no model behind it."""
    config = recipes.configure("pcam", data=job.manifest)
    data = dataset.survey(recipes.find(config), config.part(Decoding), False, quiet)
    rows = data.index["first"].to_numpy()
    lanes = Lanes(len(rows), job.batch_size, feeds.SHARD_RUN)
    feed = feeds.StreamFeed(
        data.inputs,
        Batch(rows, 0 * rows, np.ones(len(rows))),
        lanes,
        devices.by_lane(job.batch_size),
    )
    for epoch in range(job.epochs):
        started = time.perf_counter()
        for batch in feed.batches(0, epoch):
            batch.inputs.block_until_ready()
    return {"images_per_second": len(rows) / (time.perf_counter() - started)}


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
    settings = {
        "model": job.model,
        "batch_size": job.batch_size,
        "epochs": job.epochs,
        "balanced_subset": 0,
        "patience": 0,
    }
    try:
        train(
            recipes.configure(
                "pcam:reference",
                data=job.manifest,
                workdir=folder,
                feed=feed,
                report=False,
                **settings,
            ),
            watch,
        )
    except _Enough:
        memory.append(psutil.Process().memory_info().rss / 1e9)
    (since, before), (until, after) = marks[(len(marks) - 1) // 3], marks[-1]
    return {
        "first_step_seconds": marks[0][0] - psutil.Process().create_time(),
        "images_per_second": (after - before) / max(until - since, 1e-9),
        "growth_gb": memory[-1] - memory[0],
    }


def arrays(job: Job) -> Result:
    model, images = load(job.manifest), _random_images(job, job.batch_size)
    return step_rate(lambda count: [model.predict(images) for _ in range(count)], len(images))


def slide(job: Job) -> Result:
    """Tiles a second on the slide in the run's parent folder."""
    model, counted = load(job.manifest), [0]
    model.predict(_random_images(job, 2048))  # compiles

    def watch(event: Event) -> None:
        if isinstance(event, Advance) and event.unit == "tiles":
            counted[0] = event.total

    started = time.perf_counter()
    model.predict(os.path.join(os.path.dirname(job.manifest), "slide.tiff"), watch)
    return {"images_per_second": counted[0] / (time.perf_counter() - started)}


if __name__ == "__main__":
    host.collect_rarely()  # as the command line does
    devices.prepare()
    serve(
        step=step,
        step_on_one_device=lambda job: step(job, 1),
        precision=precision,
        floors=floors,
        index=index,
        read=read,
        load=load_only,
        resident=lambda job: _watched(job, "resident", whole=False),
        stream=lambda job: _watched(job, "stream", whole=False),
        stream_epochs=lambda job: _watched(job, "stream", whole=True),
        arrays=arrays,
        slide=slide,
    )
