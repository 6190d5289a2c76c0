"""Seconds to a model that holds on unseen patches. Results are remembered, so the suite resumes."""

import dataclasses
import functools
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
import xxhash

from engine import recipes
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


def held_out(bench: Bench) -> None:
    """On the clusters that recipes are tuned on."""
    _compare(bench, unseen.HELD_OUT)


def sealed(bench: Bench) -> None:
    """The same runs on the clusters that nothing is tuned on."""
    _compare(bench, unseen.SEALED)


def _compare(bench: Bench, part: str) -> None:
    trial = Trial(bench)
    contenders = {
        f"PyTorch ResNet-18, {epochs} epoch(s)": functools.partial(trial.peer, epochs)
        for epochs in PEER_EPOCHS
    } | {recipe: functools.partial(trial.ours, recipe) for recipe in RECIPES}
    for title, run in contenders.items():
        runs = {f"seed {seed}": run(seed)[part] for seed in range(bench.repeats)}
        for figure in runs["seed 0"]:
            mean = {figure: statistics.mean(own[figure] for own in runs.values())}
            bench.row(title, figure, {"mean": mean} | runs, compared=False)


class Trial:
    """All patches pooled and parted by cluster. Contenders never see the sealed ones' files."""

    def __init__(self, bench: Bench) -> None:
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
        scored = parts != unseen.TRAIN
        self._parts, self._labels = parts[scored], labels[scored]
        shifted = [list(map(shift, pixels[scored])) for shift in unseen.SHIFTS.values()]
        self._patches = bench.fresh() / "patches.npy"
        np.save(self._patches, np.concatenate([pixels[scored], *shifted]))

    def ours(self, recipe: str, seed: int) -> dict[str, Result]:
        """A whole process with empty caches, so decoding and compiling are included."""

        def measure() -> dict[str, Result]:
            run, flags = self._bench.fresh(), (f"--config={recipe}", f"--seed={seed}")
            trained = self._bench.train(str(self._folder), *flags, cold=True, run=run)
            return self._scores("patchjet", Job("score", saved=str(run)), trained["seconds"])

        settings = dataclasses.asdict(recipes.configure(recipe, seed=seed))
        source = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
        return processes.remembered(
            [settings, self._key, xxhash.xxh3_64_hexdigest(source)], measure
        )

    def peer(self, epochs: int, seed: int) -> dict[str, Result]:
        job = Job(
            "fine_tune", "", "resnet18", batch_size=64, epochs=epochs, views=_VIEWS, seed=seed
        )

        def measure() -> dict[str, Result]:
            own = job._replace(manifest=self._manifest, saved=str(self._bench.fresh() / "weights"))
            trained = self._bench.job(own, "pytorch", cold=True)
            if "missing" in trained:
                raise UserError(f"This suite compares with PyTorch: {trained['missing']}.")
            return self._scores("pytorch", own._replace(task="score"), trained["seconds"])

        return processes.remembered([job, self._key], measure)

    def _scores(self, contender: str, job: Job, seconds: float) -> dict[str, Result]:
        from sklearn.metrics import roc_auc_score

        given = self._bench.job(job._replace(manifest=str(self._patches)), contender)
        plain, *shifted = np.reshape(given["probabilities"], (-1, len(self._labels)))
        results = {}
        for part in (unseen.HELD_OUT, unseen.SEALED):
            own = self._parts == part
            truth, called = self._labels[own], plain[own] >= 0.5
            results[part] = {
                "auc": roc_auc_score(truth, plain[own]),
                "accuracy": np.mean(called == truth),
                "sensitivity": np.mean(called[truth == 1]),
                **{
                    f"auc under {name}": roc_auc_score(truth, scores[own])
                    for name, scores in zip(unseen.SHIFTS, shifted, strict=True)
                },
                "seconds": seconds,
            }
        return results
