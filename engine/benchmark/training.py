"""Training speed beside Keras and PyTorch, on the same network, batch and data."""

import numpy as np
import pandas as pd

from engine import recipes
from engine.benchmark.bench import Bench, Contenders
from engine.benchmark.job import RATE, Job
from engine.data.sources import tabular

CNN7_BN = ("--config=pcam:reference", "--balanced_subset=0", "--patience=0")
_STEPS = (
    Job("step", batch_size=256),
    Job("step", image_size=75, channels=1),
    Job("step", model="cnn7"),
    Job("step", model="cnn2_32", image_size=64),
    Job("step", model="cnn2_64", image_size=128, channels=1, optimizer="sgd"),
    Job("step", model="resnet18", batch_size=64),
)


def reference(bench: Bench) -> None:
    """cnn7_bn at batch 32: the step alone, an epoch, and the whole process."""
    steps = bench.measure(bench.jobs(Job("step"), "patchjet", "pytorch", "keras"))
    bench.row("cnn7_bn step, batch 32", RATE, steps)
    data = bench.workloads.folder(bench.examples or 1920)
    job, size = Job("train", data.manifest), f"{data.count:,} images"

    def contenders(cold: bool) -> Contenders:
        ours = {"patchjet": lambda: bench.train(data.path, *CNN7_BN, "--epochs=2", cold=cold)}
        return ours | bench.jobs(job, "pytorch", "keras", cold=cold)

    bench.row(f"two epochs on {size}, cold process", "seconds", bench.measure(contenders(True), 1))
    bench.train(data.path, *CNN7_BN, "--epochs=1")  # fills the caches
    results = bench.measure(contenders(False))
    bench.row(f"two epochs on {size}, warm process", "seconds", results)
    bench.row("cnn7_bn second epoch", RATE, results)


def networks(bench: Bench) -> None:
    for name in ("dogs_vs_cats:reference", "pneumonia:reference"):
        _augmented_epoch(bench, name)
    _ablation(bench)
    for job in _STEPS:
        title = f"{job.model} step, {'x'.join(map(str, job.shape))}, batch {job.batch_size}"
        bench.row(title, RATE, bench.measure(bench.jobs(job, "patchjet", "pytorch")))


def _augmented_epoch(bench: Bench, recipe: str) -> None:
    config, data = recipes.configure(recipe), bench.workloads.folder(bench.examples or 640, ".jpg")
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
    bench.row(f"{config.model} augmented epoch", RATE, bench.measure(ours | keras))


def _ablation(bench: Bench) -> None:
    config = recipes.configure("wdbc:reference")
    index, table = recipes.find(config), bench.scratch / "wdbc.csv"
    rows = pd.DataFrame(tabular.values(index, tabular.features_of(index)))
    split = np.where(rows.index % 4, "train", "valid")
    rows.assign(label=(index["label"] == "M").astype(int), split=split).to_csv(table, index=False)
    job = Job("ablation", str(table), "mlp", batch_size=config.batch_size, epochs=config.epochs)
    flags = ("sweep", "--config=wdbc:reference", "--vary=drop_features=0..29", "--report=false")
    ours = {"patchjet": lambda: bench.command(*flags, f"--workdir={bench.fresh()}")}
    results = bench.measure(ours) | bench.measure(bench.jobs(job, "keras"), 1)
    bench.row("30-model feature ablation", "seconds", results)
