"""`images` without flags, beside a fine-tuned ResNet-18, on data sets of a few hundred images."""

import math
import statistics
from pathlib import Path

from engine import recipes, suiting
from engine.benchmark.bench import Bench, Results
from engine.benchmark.job import Job
from engine.errors import UserError

_PEER = "pytorch, fine-tuned"
_BATCH, _LEAST_EPOCHS, _LEAST_STEPS = 16, 8, 80  # of the peer


def suite(bench: Bench) -> None:
    """Each is a whole process with empty caches, so decoding and compiling are included."""
    folders = [own.parent for own in sorted(Path(bench.data).glob("*/valid")) if bench.data]
    if not folders:
        raise UserError("This suite needs --data=FOLDER, with SET/train and SET/valid in it.")
    jobs, each = [_peers_job(folder, bench.fresh() / "manifest.csv") for folder in folders], []
    for folder, job in zip(folders, jobs, strict=True):
        ours = bench.train(str(folder), "--config=images", cold=True)
        each.append({"patchjet": ours, _PEER: bench.job(job, _PEER, cold=True)})
        _rows(bench, folder.name, each[-1])
    means = {
        name: {n: statistics.mean(own[name][n] for own in each) for n in ("auc", "seconds")}
        for name, first in each[0].items()
        if "missing" not in first
    }
    _rows(bench, "Mean", means)


def _rows(bench: Bench, title: str, results: Results) -> None:
    for figure in ("auc", "seconds"):
        bench.row(title, figure, results)


def _peers_job(folder: Path, manifest: Path) -> Job:
    config = recipes.configure("images", data=folder)
    index = recipes.find(config).query("label != '' and split in ['train', 'valid']")
    seen, (labels, classes) = suiting.glance(config, index), index["label"].factorize()
    if not seen or len(classes) != 2:
        raise UserError(f"{folder} needs images of two classes.")
    index.assign(path=index["file"], label=labels).to_csv(manifest, index=False)
    steps = math.ceil((index["split"] == "train").sum() / _BATCH)
    epochs, size = max(_LEAST_EPOCHS, _LEAST_STEPS // steps), 160 if seen.side >= 160 else 112
    return Job("few_images", str(manifest), "resnet18", size, 3, _BATCH, epochs, views=2)
