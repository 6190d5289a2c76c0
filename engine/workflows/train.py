"""Training one run, from its settings to a finished run folder."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import xxhash

from engine import host, storage
from engine.config import Config
from engine.data.dataset import Dataset
from engine.data.feeds import feeds
from engine.data.feeds.lanes import Lanes
from engine.data.pixels import cache
from engine.errors import PatchjetError, UserError
from engine.evaluation import metrics
from engine.evaluation.scored import settled
from engine.models import classifier, resnet
from engine.progress import Note, Progress, Stopwatch, quiet
from engine.runs import folder, outputs
from engine.runs.folder import Run
from engine.runs.formats import FORMAT
from engine.training import checkpoints, cluster, devices, initial_weights, scoring, sizes, weights
from engine.training.checkpoints import Record
from engine.training.dispatch import Alone
from engine.training.history import EpochLog
from engine.training.loop import Loop
from engine.training.step import Learning, State, Step
from engine.training.trainee import Timetable, Trainee
from engine.workflows import loading, publish, recipes
from engine.workflows import study as studies
from engine.workflows.model import assemble
from engine.workflows.study import Study

_BY_PROCESS = ("process_id", "coordinator", "config", "data", "cache_dir", "download", "report")


class FinishedRun(Run):
    @property
    def config(self) -> Config:
        return recipes.of(self)


def train(config: Config, progress: Progress = quiet) -> FinishedRun:
    """Trains, or resumes, the run in `config.workdir`. A finished run is left as it is."""
    if not config.workdir:
        raise UserError("Say where the run should go with --workdir.")
    cluster.join(config.coordinator, config.num_processes, config.process_id)
    devices.prepare()
    begun = folder.begun(Path(config.workdir))  # before the leader can begin it
    shared = dataclasses.asdict(config) | {"workdir": os.path.abspath(config.workdir)}
    cluster.require_same_settings({n: v for n, v in shared.items() if n not in _BY_PROCESS})
    devices.mention_idle_gpu(progress)
    stopwatch = Stopwatch()
    with stopwatch("decoding"):
        data, fitted = load_data(
            recipes.resumed(config, begun) if begun else config, progress, begun
        )
    training = Training(studies.plan(data, fitted, begun), config, begun)
    training.run(progress, stopwatch)
    return FinishedRun(**vars(folder.read(training.described.path)))


def load_data(config: Config, progress: Progress, like: Run | None) -> tuple[Dataset, Config]:
    """The data as `like` read it, and the settings with the feed and the scales that suit it."""
    if config.feed != "stream" and jax.process_count() == 1:  # else each needs only a part
        cache.read_ahead(config.part(cache.Decoding), host.free_memory() // 2)
    found = loading.find(config, like)
    feed, free = config.feed, devices.free_bytes()
    if feed == "auto":
        images = int((found["label"] != "").sum()) if "kind" in found else 0
        needed = images * config.image_size**2 * config.channels
        feed = "resident" if cluster.gather(needed <= max(free, 10**8)).all() else "stream"
    data, fitted = loading.load(found, config, feed == "resident", progress, fit=not like)
    if config.feed == "auto" and not data.features:
        if cluster.gather(data.bytes > max(free, 10**8)).any():  # tiles are only counted now
            feed = "stream"
        needs = f"{data.bytes / 1e9:.2f} GB, and {max(free, 0) / 1e9:.1f} GB is free"
        progress(Note(f"Using the {feed} feed: the images take {needs}."))
    return data, fitted.replace(feed=feed)


class Training:
    def __init__(self, study: Study, given: Config, like: Run | None) -> None:
        """`given` is what the user asked for, and `like` the run whose reading the data has."""
        suited = sizes.suited(study.nominal_inputs, study.config.optimizer)
        config = study.config.replace(**{n: getattr(study.config, n) or suited[n] for n in suited})
        self.study, self.config = dataclasses.replace(study, config=config), config
        builder, decision = recipes.builder(config), study.decision
        parent = Path(config.pretrained)
        ancestors = [config.pretrained] if config.pretrained else []
        if ancestors and parent.is_dir():
            ancestors = [os.path.abspath(parent), *folder.read(parent).ancestors]
        self.described = Run(
            path=Path(config.workdir),
            classes=decision.classes,
            positive_class=decision.positive,
            features=study.data.features,
            split_method=study.split_method,
            labels_from=studies.origin(study.examples, "label"),
            own_model=bool(builder),
            ancestors=ancestors,
            read_as=like.read_as if like else FORMAT,
            changed=recipes.changed(given),
            settings=dataclasses.asdict(config),
        )
        model = assemble(config, decision.classes, study.data.features, builder)
        self.step = Step(model, config.part(Learning))
        self._log = EpochLog(self.described.path, config.report)
        packed = "kind" in study.examples and study.examples["kind"].iloc[0] == "shard"
        neighbours = feeds.SHARD_RUN if packed else 1
        self.lanes = Lanes(len(study.train.rows), config.batch_size, neighbours)

    def run(self, progress: Progress, stopwatch: Stopwatch) -> None:
        config, study, path = self.config, self.study, self.described.path
        if cluster.gather((path / "metrics.json").exists()).all():
            self._begin()
            progress(Note(f"{path} is already finished."))
            return
        progress(Note(study.overview()))
        with stopwatch("compiling"):
            state = self.initial_state()
        if jax.process_count() > 1:
            rows = pd.util.hash_pandas_object(study.examples[["digest", "label", "split"]])
            cluster.require_same(xxhash.xxh3_64_intdigest(rows.to_numpy()), "data")
        with self.claimed(), _naming_memory(config):
            trainee = self.trainee(state)
            progress(Note(self._summary(trainee)))
            profile = path / "tensorboard" if config.profile else None
            (probabilities,) = Loop(Alone(trainee), progress, stopwatch, profile).run()
            if cluster.is_leader():
                self.finish(trainee.record, probabilities, stopwatch.seconds, progress)
            cluster.gather(0)

    def trainee(self, state: State) -> Trainee:
        config, study, model, path = self.config, self.study, self.step.model, self.described.path
        sharding = devices.by_lane(config.batch_size, 1 if model.preprocessing.tiny else None)
        feed = feeds.StreamFeed if config.feed == "stream" else feeds.ResidentFeed
        held_out = Lanes(len(study.valid.rows), scoring.batch_size(model, sharding))
        train = feed(study.data.inputs, study.weighted(study.train), self.lanes, sharding)
        valid = feed(study.data.inputs, study.weighted(study.valid), held_out, sharding)
        saved = checkpoints.restore(path / "checkpoints", state) or (state,)
        timetable = config.part(Timetable)
        return Trainee(path.name, self.step, timetable, train, valid, self.judge, self.save, *saved)

    def save(self, state: State, best: Any, record: Record) -> None:
        checkpoints.save(self.described.path / "checkpoints", state, best, record)
        self._log.write(record)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        path = self.described.path
        with (
            outputs.claimed(path, "config.json")
            if cluster.is_leader()
            else contextlib.nullcontext()
        ):
            if cluster.is_leader():
                self._begin()
                if len(self.study.data.skipped):
                    storage.write_csv(path / "skipped.csv", self.study.data.skipped)
            cluster.gather(0)
            yield

    def _begin(self) -> None:
        """Describes a new run, or checks that the one in the folder is this very run."""
        if not (stored := folder.begun(self.described.path)):
            folder.begin(self.described, self.study.examples)
            return
        recipes.resumed(self.config, stored)  # another job may have begun it meanwhile
        if stored.read_as == FORMAT:
            folder.require_same_examples(stored, self.study.examples, self.described.features)

    def initial_state(self) -> State:
        config, data, rows = self.config, self.study.data, self.study.train.rows
        variables = initial_weights.fresh(self.step, config.seed, data.inputs, rows)
        if config.pretrained and not checkpoints.exist(self.described.path / "checkpoints"):
            found, new = self._pretrained(config.pretrained)
            variables = initial_weights.with_pretrained(variables, found, config.pretrained, new)
        steps = config.epochs * self.lanes.steps
        return self.step.first_state(variables, config.seed, config.learning_rate, steps)

    def _pretrained(self, source: str) -> tuple[classifier.Variables, str]:
        """The weights, and the name of the output layer if theirs is for other classes."""
        output = self.step.model.network.output
        if Path(source).is_dir():
            earlier = folder.read(Path(source))
            if tuple(earlier.features) != self.described.features:
                raise UserError(f"--pretrained={source} was trained on other features.")
            same_classes = tuple(earlier.classes) == self.described.classes
            return weights.read(earlier.path), "" if same_classes else output
        if self.config.model not in resnet.DEPTHS:
            raise UserError(
                f"--pretrained={source} is not a run, so it needs --model=resnet18 or resnet50."
            )
        file = resnet.imagenet_file(self.config.model) if source == "imagenet" else Path(source)
        return {kind: {"network": tree} for kind, tree in resnet.read_timm(file).items()}, output

    def _summary(self, trainee: Trainee) -> str:
        config, study, mesh = self.config, self.study, trainee.training.sharding.mesh
        count = sum(leaf.size for leaf in jax.tree.leaves(trainee.state.variables["params"]))
        name = "your model" if self.described.own_model else config.model
        return (
            f"Training {name} ({count:,} weights) on {len(study.train.examples):,} examples, "
            f"batch {config.batch_size}, on {mesh.size} {jax.default_backend().upper()} device(s). "
            f"Validating on {len(study.valid.examples):,}: {study.split_method}."
        )

    def judge(self, probabilities: np.ndarray) -> dict[str, Any]:
        return metrics.quick(
            self.study.valid.labels, self.study.by_example(probabilities, self.study.rules[0])
        )

    def finish(
        self, record: Record, by_input: np.ndarray, seconds: dict[str, float], progress: Progress
    ) -> None:
        config, study, path = self.config, self.study, self.described.path
        self._log.write(record)
        run = folder.read(path)
        by_rule = study.scored(by_input, run.inherited())
        rule, decision = settled([by_rule], config.target_recall, config.tiles)
        scored = by_rule[rule].under(decision)
        scores = scored.scores() | {"choices": study.choices, "verdict": rule}
        scores |= {"epoch": record.best_epoch, "seconds": seconds}
        storage.write_csv(path / "predictions.csv", scored.table)
        if len(by_rule) > 1:  # a sweep chooses one rule for all its folds
            tables = {name: s.table[decision.columns].to_numpy() for name, s in by_rule.items()}
            folder.write_arrays(path / "verdicts.npz", tables)
        if config.report:
            publish.run_report(
                path, run, config, scored, scores, study.examples, self.step.model, progress
            )
        storage.write_json(path / "metrics.json", scores)  # last: it marks the run as finished


@contextlib.contextmanager
def _naming_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        cause = str(error)
        if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", cause):
            raise PatchjetError(
                f"The device ran out of memory. Resume with --feed=stream, or start a new run with "
                f"--batch_size={max(1, config.batch_size // 2)}. Any checkpoint is intact."
            ) from None
        if jax.process_count() > 1:
            raise PatchjetError(f"Another process of the job has ended: {cause[:200]}") from None
        raise
