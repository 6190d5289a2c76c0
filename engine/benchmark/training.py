"""Training speed beside Keras and PyTorch, on the same network, batch and data."""

import functools

import numpy as np
import pandas as pd

from engine import recipes
from engine.benchmark.bench import Bench, alike
from engine.benchmark.job import RATE, Job
from engine.data.sources import tabular

CNN7_BN = ("--config=pcam:reference", "--balanced_subset=0", "--patience=0")
_PLAIN = ("--config=pcam", "--optimizer=adamw", "--augment=false", "--views=1", "--local_loss=0")
JET = (*_PLAIN, "--width=16", "--batch_size=64")
RESNET = (*_PLAIN, "--model=resnet18", "--batch_size=64", "--norm_group=0")
_STEPS = (
    Job("step", model="jet", batch_size=64, optimizer="adamw", norm_group=32),
    Job("step", model="resnet18", batch_size=64),
    Job("step", model="vit", image_size=112, batch_size=16, optimizer="adamw"),
    Job("step", batch_size=256),
    Job("step", image_size=75, channels=1),
    Job("step", model="cnn7"),
    Job("step", model="cnn2_32", image_size=64),
    Job("step", model="cnn2_64", image_size=128, channels=1, optimizer="sgd"),
)


def transformer(bench: Bench, image_size: int) -> tuple[str, ...]:
    published = f"--pretrained={bench.workloads.transformer}", f"--image_size={image_size}"
    return "--config=images", *_PLAIN[1:], *published, "--batch_size=16"


def reference(bench: Bench) -> None:
    """cnn7_bn's step, epoch and whole process, and an epoch of each of our own networks."""
    count = bench.examples or 1920
    if bench.wants(title := "cnn7_bn step, batch 32"):
        bench.rates(title, alike(Job("step"), "patchjet", "pytorch", "keras"))
    _whole_process(bench, count)
    for job, flags, share in (
        (Job("train", model="jet", batch_size=64), lambda: JET, 2),
        (Job("train", model="resnet18", batch_size=64), lambda: RESNET, 1 / 4),
        (Job("train", "", "vit", 112, batch_size=16), lambda: transformer(bench, 112), 1 / 32),
    ):
        if bench.wants(title := f"{job.model} second epoch"):
            # Four fifths are trained on, in whole batches, so that neither side pads.
            batches = max(1, round(count * share * 0.8 / job.batch_size))
            data = bench.workloads.folder(batches * job.batch_size * 5 // 4)
            ours = {"patchjet": functools.partial(bench.train, data.path, *flags(), "--epochs=2")}
            peer = bench.jobs(job._replace(manifest=data.manifest, optimizer="adamw"), "pytorch")
            bench.row(title, RATE, bench.measure(ours | peer))


def _whole_process(bench: Bench, count: int) -> None:
    """The peers compile and cache nothing on a CPU, so their runs count as both cold and warm."""
    cold, warm = (f"cnn7_bn, two epochs on {count:,} images, {n} process" for n in ("cold", "warm"))
    if not bench.wants(cold, warm, epoch := "cnn7_bn second epoch"):
        return
    data = bench.workloads.folder(count)
    train = functools.partial(bench.train, data.path, *CNN7_BN, "--epochs=2")
    ours = {cold: functools.partial(train, cold=True)} if bench.wants(cold) else {}
    if bench.wants(warm, epoch):
        ours[warm] = train
        bench.train(data.path, *CNN7_BN, "--epochs=1")  # fills the caches
    job = Job("train", data.manifest)
    peers = bench.jobs(job, "pytorch") | bench.once(job, "keras")
    results = bench.measure(ours | peers)
    for title, own, figure in (
        (cold, cold, "seconds"),
        (warm, warm, "seconds"),
        (epoch, warm, RATE),
    ):
        if bench.wants(title):
            bench.row(title, figure, {"patchjet": results[own]} | {n: results[n] for n in peers})


def networks(bench: Bench) -> None:
    for job in _STEPS:
        title = f"{job.model} step, {'x'.join(map(str, job.shape))}, batch {job.batch_size}"
        if bench.wants(title):
            bench.rates(title, alike(job, "patchjet", "pytorch"))
    for name in ("dogs_vs_cats:reference", "pneumonia:reference"):
        _augmented_epoch(bench, name)
    if bench.wants(title := "30-model feature ablation"):
        _ablation(bench, title)


def _augmented_epoch(bench: Bench, recipe: str) -> None:
    config = recipes.configure(recipe)
    if not bench.wants(title := f"{config.model} augmented epoch"):
        return
    data = bench.workloads.folder(bench.examples or 640, ".jpg")
    augmentation = {
        "rotation_range": config.rotation,
        "width_shift_range": config.shift,
        "height_shift_range": config.shift,
        "shear_range": config.shear,
        "zoom_range": config.zoom,
        "horizontal_flip": True,
        "vertical_flip": config.flips == "both",
    }
    job = Job("train", data.manifest, config.model, config.image_size, config.channels)
    keras = bench.jobs(job._replace(optimizer=config.optimizer, augmentation=augmentation), "keras")
    ours = {"patchjet": lambda: bench.train(data.path, f"--config={recipe}", "--epochs=2")}
    bench.row(title, RATE, bench.measure(ours | keras))


def _ablation(bench: Bench, title: str) -> None:
    config = recipes.configure("wdbc:reference")
    index, table = recipes.find(config), bench.scratch / "wdbc.csv"
    rows = pd.DataFrame(tabular.values(index, tabular.features_of(index)))
    split = np.where(rows.index % 4, "train", "valid")
    rows.assign(label=(index["label"] == "M").astype(int), split=split).to_csv(table, index=False)
    job = Job("ablation", str(table), "mlp", batch_size=config.batch_size, epochs=config.epochs)
    flags = ("sweep", "--config=wdbc:reference", "--vary=drop_features=0..29", "--report=false")
    ours = {"patchjet": lambda: bench.command(*flags, f"--workdir={bench.fresh()}")}
    bench.row(title, "seconds", bench.measure(ours | bench.once(job, "keras")))
