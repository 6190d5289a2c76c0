"""Training one run, from its settings to a finished run folder."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash
from jax.sharding import NamedSharding

from engine import host, storage
from engine.config import Config
from engine.data.dataset import Dataset
from engine.data.feeds import feeds
from engine.data.feeds.lanes import Lanes
from engine.data.pixels import cache
from engine.errors import PatchjetError, UserError
from engine.evaluation import metrics
from engine.models import classifier, resnet
from engine.progress import Note, Progress, Stopwatch, quiet
from engine.training import checkpoints, cluster, devices, start, step, weights
from engine.training.checkpoints import Record
from engine.training.history import EpochLog
from engine.training.loop import Loop
from engine.workflows import publish, recipes, run_folder
from engine.workflows import study as studies
from engine.workflows.run_folder import Run
from engine.workflows.study import Study


def train(config: Config, progress: Progress = quiet) -> Run:
    """Trains, or resumes, the run in `config.workdir`. A finished run is left as it is."""
    if not config.workdir:
        raise UserError("Say where the run should go with --workdir.")
    if (Path(config.workdir) / "config.json").exists():  # before any slow work
        stored = run_folder.read(Path(config.workdir)).config
        sized = {name: getattr(stored, name) for name in start.SIZED if not getattr(config, name)}
        run_folder.require_same_settings(stored, config.replace(**sized))
    cluster.join(config)
    devices.prepare()
    devices.mention_idle_gpu(progress)
    stopwatch = Stopwatch()
    with stopwatch("decoding"):
        data, feed = load_data(config, progress)
    return Training(studies.plan(data, config.replace(feed=feed))).run(progress, stopwatch)


def load_data(config: Config, progress: Progress) -> tuple[Dataset, str]:
    """The data, and the feed that suits it."""
    if config.feed != "stream" and jax.process_count() == 1:  # else each needs only a part
        cache.read_ahead(config.part(cache.Decoding), host.free_memory() // 2)
    found = recipes.find(config)
    feed, free = config.feed, devices.free_bytes()
    if feed == "auto":
        needed = studies.pixel_bytes(found, config) if "kind" in found else 0
        feed = "resident" if cluster.gather(needed <= max(free, 10**8)).all() else "stream"
    data = studies.load(found, config, feed == "resident", progress)
    if config.feed == "auto" and not data.features:
        if cluster.gather(data.bytes > max(free, 10**8)).any():  # tiles are only counted now
            feed = "stream"
        sizes = (
            f"the images take {data.bytes / 1e9:.2f} GB, and {max(free, 0) / 1e9:.1f} GB is free"
        )
        progress(Note(f"Using the {feed} feed: {sizes}."))
    return data, feed


class Training:
    def __init__(self, study: Study) -> None:
        config = start.sized(study.config, len(study.train.rows))
        self.study, self.config = dataclasses.replace(study, config=config), config
        builder, decision = recipes.builder(config), study.decision
        self.described = Run(
            config,
            decision.classes,
            decision.positive,
            study.data.features,
            study.split_method,
            bool(builder),
        )
        model = classifier.build(
            config, len(decision.classes), devices.compute_type(config), builder
        )
        self.method = step.Method.of(model, config)
        packed = "kind" in study.examples and study.examples["kind"].iloc[0] == "shard"
        self.lanes = Lanes(
            len(study.train.rows), config.batch_size, feeds.SHARD_RUN if packed else 1
        )

    def run(self, progress: Progress, stopwatch: Stopwatch) -> Run:
        config, study, path = self.config, self.study, self.described.path
        if cluster.gather((path / "metrics.json").exists()).all():
            run_folder.begin(self.described, study.examples)
            progress(Note(f"{path} is already finished."))
            return run_folder.read(path)
        with stopwatch("compiling"):
            state = self.initial_state()
        cluster.require_same(xxhash.xxh3_64_intdigest(study.examples["digest"].to_numpy()), "data")
        with self.claimed(), _naming_memory(config):
            sharding = devices.by_lane(config.batch_size, 1 if study.data.features else None)
            progress(Note(self._summary(state, sharding)))
            training, validation = self._feeds(sharding)
            log = EpochLog(path, config.report)
            loop = Loop(
                config,
                self.method,
                sharding,
                training,
                validation,
                self.judge,
                log.write,
                progress,
                stopwatch,
            )
            record, probabilities = loop.run(state)
            if cluster.is_leader():
                log.write(record)
                self.finish(record, probabilities, stopwatch.seconds, progress)
            cluster.gather(0)
        return run_folder.read(path)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        path = self.described.path
        with run_folder.claimed(path) if cluster.is_leader() else contextlib.nullcontext():
            if cluster.is_leader():
                run_folder.begin(self.described, self.study.examples)
                if len(self.study.data.skipped):
                    storage.write_csv(path / "skipped.csv", self.study.data.skipped)
            cluster.gather(0)
            yield

    def initial_state(self) -> step.State:
        config, study = self.config, self.study
        variables = start.fresh_variables(self.method, config, study.data.inputs, study.train.rows)
        if config.pretrained and not checkpoints.exist(self.described.path / "checkpoints"):
            variables = start.with_pretrained(variables, *self._pretrained())
        return step.initial_state(self.method, variables, config, config.epochs * self.lanes.steps)

    def _pretrained(self) -> tuple[classifier.Variables, str, bool]:
        """The weights, where they are from, and whether their output layer has our classes."""
        source = self.config.pretrained
        if Path(source).is_dir():
            earlier = run_folder.read(Path(source))
            if earlier.features != self.described.features:
                raise UserError(f"--pretrained={source} was trained on other features.")
            return weights.read(earlier.path), source, earlier.classes == self.described.classes
        if self.config.model not in resnet.DEPTHS:
            raise UserError(
                f"--pretrained={source} is not a run, so it needs --model=resnet18 or resnet50."
            )
        file = resnet.imagenet_file(self.config.model) if source == "imagenet" else Path(source)
        return (
            {kind: {"network": tree} for kind, tree in resnet.read_timm(file).items()},
            source,
            False,
        )

    def _feeds(self, sharding: NamedSharding) -> tuple[feeds.Feed, feeds.Feed]:
        study, source = self.study, self.study.data.inputs
        kind = feeds.StreamFeed if self.config.feed == "stream" else feeds.ResidentFeed
        scoring = Lanes(
            len(study.valid.rows), devices.scoring_batch(source.shape) * sharding.mesh.size
        )
        return (
            kind(source, study.weighted(study.train), self.lanes, sharding),
            kind(source, study.weighted(study.valid), scoring, sharding),
        )

    def _summary(self, state: step.State, sharding: NamedSharding) -> str:
        config, study = self.config, self.study
        count = sum(leaf.size for leaf in jax.tree.leaves(state.variables["params"]))
        name = "your model" if self.described.own_model else config.model
        return (
            f"Training {name} ({count:,} weights) on {len(study.train.examples):,} examples, "
            f"batch {config.batch_size}, "
            f"on {sharding.mesh.size} {jax.default_backend().upper()} device(s). "
            f"Validating on {len(study.valid.examples):,}: {study.split_method}."
        )

    def judge(self, probabilities: np.ndarray) -> dict[str, Any]:
        return metrics.quick(self.study.valid.labels, self.study.by_example(probabilities))

    def finish(
        self, record: Record, by_input: np.ndarray, seconds: dict[str, float], progress: Progress
    ) -> None:
        config, study, path = self.config, self.study, self.described.path
        table, decision = study.predictions(by_input)
        tuned = ["the epoch"] * bool(config.patience)
        tuned += ["the threshold"] * bool(config.target_recall)
        scores = metrics.score(table, decision) | {
            "split": "valid",
            "split_method": study.split_method,
            "chosen_on_this_split": tuned,
            "skipped": len(study.data.skipped),
            "epoch": record.best_epoch,
            "seconds": seconds,
        }
        storage.write_csv(path / "predictions.csv", table)
        if config.report:
            publish.run_report(
                path, self.described, table, scores, study.examples, self.method.model, progress
            )
        storage.write_json(path / "metrics.json", scores)  # last: it marks the run as finished


@contextlib.contextmanager
def _naming_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, MemoryError) or any(
            s in str(error) for s in ("RESOURCE_EXHAUSTED", "Out of memory")
        ):
            raise PatchjetError(
                f"The device ran out of memory. Resume with --feed=stream, or start a new run with "
                f"--batch_size={max(1, config.batch_size // 2)}. Any checkpoint is intact."
            ) from None
        if jax.process_count() > 1:
            raise PatchjetError(
                f"Another process of the job has ended: {str(error)[:200]}"
            ) from None
        raise
