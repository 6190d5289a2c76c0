"""Seconds to a model that holds on unseen patches. Models are kept, so the suite resumes."""

import dataclasses
import functools
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
import xxhash

from engine import host, recipes
from engine.benchmark import processes, unseen
from engine.benchmark.bench import Bench
from engine.benchmark.job import Job, Result
from engine.data import files
from engine.data.pixels import decode
from engine.errors import UserError

RECIPES = ("pcam:quick", "pcam:fast", "pcam", "pcam:best")
PEER_EPOCHS = (1, 3)
_VIEWS = 4  # for our recipes and the ResNet alike
_LEAST_PATCHES = 1000
_MOST_SHIFTED = 1000  # patches, under each shift


def held_out(bench: Bench) -> None:
    """On the clusters that recipes are tuned on."""
    _compare(bench, Trial(bench, unseen.HELD_OUT))


def sealed(bench: Bench) -> None:
    """The same runs on the clusters that nothing is tuned on."""
    _compare(bench, Trial(bench, unseen.SEALED))


def _compare(bench: Bench, trial: "Trial") -> None:
    contenders = {
        f"PyTorch ResNet-18, {epochs} epoch(s)": functools.partial(trial.peer, epochs)
        for epochs in PEER_EPOCHS
    } | {recipe: functools.partial(trial.ours, recipe) for recipe in RECIPES}
    for title, run in contenders.items():
        if not bench.wants(title):
            continue
        runs = {f"seed {seed}": run(seed) for seed in range(bench.repeats)}
        for figure in runs["seed 0"]:
            mean = {figure: statistics.mean(own[figure] for own in runs.values())}
            bench.row(title, figure, {"mean": mean} | runs, compared=False)


class Trial:
    """All patches pooled and parted by cluster. Contenders never see the sealed ones' files."""

    def __init__(self, bench: Bench, part: str) -> None:
        if not bench.data or len(index := bench.workloads.index) < _LEAST_PATCHES:
            raise UserError(
                f"This suite needs --data with {_LEAST_PATCHES:,} real patches or more."
            )
        index = index.sort_values("id", ignore_index=True)
        found = files.locations(index)
        pixels = decode.decode(found, decode.PixelFormat(96, 3, "area", 0)).pixels
        parts, labels = unseen.parts(pixels), index["label"].to_numpy()
        self._bench, self._folder = bench, bench.fresh()
        self._key = xxhash.xxh3_64_hexdigest(pixels.tobytes() + labels.tobytes() + parts.tobytes())
        rows = []
        for number in np.flatnonzero(parts != unseen.SEALED):
            name = f"{parts[number]}/{labels[number]}/{number}{Path(found[number].id).suffix}"
            (path := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files.read_bytes(found[number]))
            rows.append((path, labels[number], parts[number]))
        self._manifest = str(bench.fresh() / "manifest.csv")
        pd.DataFrame(rows, columns=["path", "label", "split"]).to_csv(self._manifest, index=False)
        scored, self._labels = pixels[parts == part], labels[parts == part]
        self._shifted = slice(None, None, 1 + len(scored) // _MOST_SHIFTED)
        self._shifts = unseen.SHIFTS if part == unseen.HELD_OUT else {}
        shifted = [list(map(shift, scored[self._shifted])) for shift in self._shifts.values()]
        self._patches = bench.fresh() / "patches.npy"
        np.save(self._patches, np.concatenate([scored, *shifted]))

    def ours(self, recipe: str, seed: int) -> Result:
        """A whole process with empty caches, so decoding and compiling are included."""
        flags = f"--config={recipe}", f"--seed={seed}"
        settings = dataclasses.asdict(recipes.configure(recipe, seed=seed))
        run, trained = processes.remembered(
            [settings, self._key, host.code_digest()],
            lambda run: self._bench.train(str(self._folder), *flags, cold=True, run=run),
        )
        return self._scores("patchjet", Job("score", saved=str(run)), trained["seconds"])

    def peer(self, epochs: int, seed: int) -> Result:
        job = Job(
            "fine_tune", "", "resnet18", batch_size=64, epochs=epochs, views=_VIEWS, seed=seed
        )

        def train(weights: Path) -> Result:
            own = job._replace(manifest=self._manifest, saved=str(weights))
            if "missing" in (result := self._bench.job(own, "pytorch", cold=True)):
                raise UserError(f"This suite compares with PyTorch: {result['missing']}.")
            return result

        weights, trained = processes.remembered([job, self._key], train)
        scoring = job._replace(task="score", saved=str(weights))
        return self._scores("pytorch", scoring, trained["seconds"])

    def _scores(self, contender: str, job: Job, seconds: float) -> Result:
        from sklearn.metrics import roc_auc_score

        given = self._bench.job(job._replace(manifest=str(self._patches)), contender)
        plain, shifted = np.split(np.array(given["probabilities"]), [len(self._labels)])
        truth, few = self._labels, self._labels[self._shifted]
        called = np.array(given["called"][: len(truth)])
        return {
            "auc": roc_auc_score(truth, plain),
            "accuracy": np.mean(called == truth),
            "sensitivity": np.mean(called[truth == 1]),
            **{
                f"auc under {name}": roc_auc_score(few, scores)
                for name, scores in zip(self._shifts, shifted.reshape(-1, len(few)), strict=True)
            },
            "seconds": seconds,
        }
