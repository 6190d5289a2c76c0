"""Training one run, from its settings to a finished run folder."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import xxhash

from engine import assembly, recipes, storage, suiting
from engine.config import Config
from engine.data import files
from engine.data.dataset import Dataset
from engine.data.feeds import feeds
from engine.data.feeds.lanes import Lanes
from engine.errors import PatchjetError, UserError, is_out_of_memory
from engine.evaluation import metrics
from engine.evaluation.scored import Scored, origin
from engine.models import classifier
from engine.models.network import WITH_SPOTS
from engine.progress import Note, Progress, Stopwatch, quiet
from engine.reports import documents
from engine.runs import checkpoints, folder, outputs, weights
from engine.runs.checkpoints import Record
from engine.runs.folder import Run
from engine.runs.formats import FORMAT
from engine.runs.history import EpochLog
from engine.runs.origins import Start
from engine.training import cluster, devices, familiar, frozen, initial_weights, scoring, sizes
from engine.training.dispatch import Alone
from engine.training.loop import Loop
from engine.training.sharing import Share
from engine.training.step import Learning, State, Step
from engine.training.trainee import Timetable, Trainee

_LEAST_ROOM = 10**8  # bytes
_BY_PROCESS = ("process_id", "coordinator", "config", "data", "cache_dir", "download", "report")


class FinishedRun(Run):
    @property
    def config(self) -> Config:
        return recipes.of(self)


def train(
    config: Config,
    progress: Progress = quiet,
    *,
    data: Any = None,
    labels: Any = None,
    groups: Any = None,
    splits: Any = None,
) -> FinishedRun:
    """Trains, or resumes, the run in `config.workdir`. A finished run is left as it is.

    `data` is an array, a list of images or paths, or a DataFrame, in place of `config.data`.
    `labels`, `groups` and `splits` have a value for each example, or name a DataFrame's column.
    """
    if not config.workdir:
        raise UserError("Say where the run should go with --workdir.")
    config = recipes.with_data(config, data, label=labels, group=groups, split=splits)
    cluster.join(config.coordinator, config.num_processes, config.process_id)
    devices.prepare()
    begun = folder.begun(Path(config.workdir))  # before the leader can begin it
    shared = vars(config) | {"workdir": os.path.abspath(config.workdir)}
    cluster.require_same_settings({n: v for n, v in shared.items() if n not in _BY_PROCESS})
    devices.mention_idle_gpu(progress)
    stopwatch = Stopwatch()
    settings = recipes.resumed(config, begun) if begun else config
    with stopwatch("decoding"):
        planned = PlannedRun(*load_data(settings, progress, begun), config, begun, begun)
    planned.run(progress, stopwatch)
    return FinishedRun(**vars(folder.read(planned.path)))


def load_data(config: Config, progress: Progress, like: Run | None) -> tuple[Dataset, Config]:
    """The data as `like` read it, and the settings with the feed and the scales that suit it."""
    cached = assembly.pictures(config).slot()
    if config.feed != "stream" and jax.process_count() == 1:  # else each needs only a part
        cached.read_ahead()
    (found, inputs), free = assembly.find(config, like), devices.free_bytes()
    chosen = {}
    if suiting.applies(config) and (seen := suiting.glance(config, found)):
        if chosen := suiting.chosen(config, seen):
            progress(Note(suiting.described(chosen, seen)))
        inputs = assembly.pictures(config := config.replace(**chosen))
        cached = inputs.slot()

    def fits(size: int) -> bool:
        if config.feed != "auto":
            return config.feed == "resident"
        return bool(cluster.gather(size <= max(free, _LEAST_ROOM)).all())

    keep = bool(cluster.gather(cached.has_room(inputs.least_bytes(found))).all())
    data, fitted = assembly.load(config, found, keep, progress, fit=not like)
    suiting.require_weights(config, chosen)
    feed = "resident" if fits(data.bytes) else "stream"  # tiles are only counted now
    if config.feed == "auto" and inputs.least_bytes(found):
        needs = f"{data.bytes / 1e9:.2f} GB, and {max(free, 0) / 1e9:.1f} GB is free"
        progress(Note(f"Using the {feed} feed: the images take {needs}."))
    return data, fitted.replace(feed=feed, from_data="")


class PlannedRun:
    def __init__(
        self, data: Dataset, config: Config, given: Config, begun: Run | None, like: Run | None
    ) -> None:
        """`given` is what the user asked for, and `like` the run whose reading the data has."""
        self.holdout = holdout = assembly.holdout(config, data, begun)
        suited = sizes.suited(holdout.nominal_inputs, config.optimizer)
        self.published = published = config.part(Start).origin()
        config = config.replace(model=published.model) if published else config
        if config.local_loss and (recipes.builder(config) or config.model not in WITH_SPOTS):
            if "local_loss" not in given.open:
                raise UserError("--local_loss needs jet or a ResNet.")
            config = config.replace(local_loss=0)
        if published and config.model == "vit":
            stages = published.backbone.stages
            suited = sizes.for_vit(suited, config.optimizer, stages, config.freeze, config.pooling)
        if (config.model, config.optimizer, config.pretrained) == ("jet", "muon", ""):
            suited = suited if recipes.builder(config) else sizes.for_fresh_jet(suited)
        usual_batch = recipes.configure(config.config).batch_size or suited["batch_size"]
        suited["learning_rate"] *= sizes.rate_gain(config.batch_size, usual_batch)
        config = config.replace(**{name: getattr(config, name) or suited[name] for name in suited})
        if config.data and not config.data.startswith("tfds:"):
            config = config.replace(data=os.path.abspath(os.path.expanduser(config.data)))
        self._room = devices.free_bytes()
        self.config, self.path = config, Path(config.workdir)
        self.inputs, builder = assembly.inputs(config, data.features), recipes.builder(config)
        hooks = recipes.hooks(config)
        source = config.pretrained or config.encoder
        ancestors = [source] if source else []
        if ancestors and folder.can_be_parent(parent := Path(source)):
            ancestors = [os.path.abspath(parent), *folder.read(parent).ancestors]
        self.described = Run(
            path=self.path,
            classes=holdout.decision.classes,
            positive_class=holdout.decision.positive,
            features=data.features,
            split_method=holdout.split_method,
            labels_from=origin(holdout.examples, "label"),
            own_model=bool(builder),
            ancestors=ancestors,
            read_as=like.read_as if like else FORMAT,
            changed=recipes.changed(given),
            settings=vars(config),
            task=assembly.targets(data.index).task,
            hooks=hooks.digests(),
            origin=dataclasses.asdict(published) if published else None,
        )
        model = assembly.classifier(
            config, self.inputs, self.described.targets, builder, published, data.store.shape
        )
        self.step, self._log = (
            Step(model, config.part(Learning), hooks),
            EpochLog(self.path, config.report),
        )
        neighbours = feeds.SHARD_RUN if files.neighbours(holdout.examples) else 1
        self.lanes = Lanes(len(holdout.train.rows), config.batch_size, neighbours)
        self.held_out: dict[str, Scored] = {}  # as `Run.held_out`, once it has finished here

    def run(self, progress: Progress, stopwatch: Stopwatch, share: Share | None = None) -> None:
        config, holdout, path = self.config, self.holdout, self.path
        if cluster.gather((path / "metrics.json").exists()).all():
            self._begin()
            progress(Note(f"{path} is already finished."))
            return
        progress(Note(holdout.overview()))
        if self.published:
            progress(Note(str(self.published)))
        with stopwatch("compiling"):
            state = self.initial_state()
        if jax.process_count() > 1:
            rows = pd.util.hash_pandas_object(holdout.examples[["digest", "label", "split"]])
            cluster.require_same(xxhash.xxh3_64_intdigest(rows.to_numpy()), "data")
        with self.claimed(), _naming_memory(config):
            trainee = self.trainee(state, progress, share.devices if share else ())
            progress(Note(self._summary(trainee, state)))
            self._mention_hungry_gpus(trainee, progress)
            profile = path / "tensorboard" if config.profile else None
            loop = Loop(Alone(trainee), progress, stopwatch, profile, share and share.stop)
            (probabilities,) = loop.run()
            with stopwatch("validating"):
                known = familiar.fitted(trainee, loop.kept, holdout.data.store)
            if cluster.is_leader():
                weights.write_familiar(path, known)
                self.finish(trainee.record, probabilities, stopwatch.seconds, progress)
            cluster.gather(0)

    def trainee(
        self, state: State, progress: Progress = quiet, among: Sequence[Any] = ()
    ) -> Trainee:
        config, holdout, model, path = self.config, self.holdout, self.step.model, self.path
        sharding = devices.by_lane(
            config.batch_size, 1 if model.preprocessing.tiny else None, among
        )
        part = (len(among) or jax.device_count()) / jax.device_count()
        crowded = part < 1 and holdout.data.bytes > max(part * self._room, _LEAST_ROOM)
        feed = feeds.StreamFeed if config.feed == "stream" or crowded else feeds.ResidentFeed
        held_out = Lanes(len(holdout.valid.rows), scoring.batch_size(model, sharding))
        in_groups = "batch_stats" in state.variables and not self.described.own_model
        lanes = self.lanes.in_groups(config.norm_group if in_groups else 0, config.seed)
        train = feed(holdout.data.store, holdout.weighted(holdout.train), lanes, sharding)
        valid = feed(holdout.data.store, holdout.weighted(holdout.valid), held_out, sharding)
        saved = checkpoints.restore(path / "checkpoints", state) or (state,)
        timetable = config.part(Timetable)
        own = Trainee(path.name, self.step, timetable, train, valid, self.judge, self.save, *saved)
        content = xxhash.xxh3_64_hexdigest(
            holdout.data.index[["digest", "first"]].to_numpy("u8").tobytes()
        )
        return frozen.on_features(own, config.cache_dir, content, progress)

    def save(self, state: State, best: Any, record: Record) -> None:
        if record.finished:
            weights.write(self.path, best or state.variables)
        checkpoints.save(self.path / "checkpoints", state, best, record)
        self._log.write(record)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        with contextlib.ExitStack() as claim:
            if cluster.is_leader():
                claim.enter_context(outputs.claimed(self.path, "config.json"))
                self._begin()
                if len(self.holdout.data.skipped):
                    storage.write_csv(self.path / "skipped.csv", self.holdout.data.skipped)
            cluster.gather(0)
            yield

    def _begin(self) -> None:
        """Describes a new run, or checks that the one in the folder is this very run."""
        if not (stored := folder.begun(self.path)):
            folder.begin(self.described, self.holdout.examples)
            return
        recipes.resumed(self.config, stored)  # another job may have begun it meanwhile
        if stored.read_as == FORMAT:
            folder.require_same_examples(stored, self.holdout.examples, self.described.features)
        if differing := set(stored.hooks.items()) ^ set(self.described.hooks.items()):
            if stored.metrics or checkpoints.exist(self.path / "checkpoints"):
                raise UserError(
                    f"{self.path} began with another {min(differing)[0]} than {self.config.config} "
                    "has now. Restore it to resume, or choose another --workdir."
                )
            folder.begin(self.described, self.holdout.examples)  # a faulty one has been mended

    def initial_state(self) -> State:
        config, data, rows = self.config, self.holdout.data, self.holdout.train.rows
        variables = initial_weights.fresh(self.step, config.seed, data.store, rows)
        if config.pretrained and not checkpoints.exist(self.path / "checkpoints"):
            found, new = self._pretrained(config.pretrained)
            variables = initial_weights.with_pretrained(variables, found, config.pretrained, new)
        steps = config.epochs * self.lanes.steps
        return self.step.first_state(variables, config.seed, config.learning_rate, steps)

    def _pretrained(self, source: str) -> tuple[classifier.Variables, str]:
        """The weights, and the name of the output layer if theirs is for other classes."""
        output = self.step.model.network.output
        if folder.can_be_parent(Path(source)):
            earlier = folder.read(Path(source))
            if tuple(earlier.features) != self.described.features:
                raise UserError(f"--pretrained={source} was trained on other features.")
            same_classes = earlier.targets == self.described.targets
            return weights.read(earlier.path), "" if same_classes else output
        return self.config.part(Start).weights(self.published), output

    def _summary(self, trainee: Trainee, state: State) -> str:
        config, holdout, mesh = self.config, self.holdout, trainee.training.sharding.mesh
        count = sum(leaf.size for leaf in jax.tree.leaves(state.variables["params"]))
        name = "your model" if self.described.own_model else config.model
        return (
            f"Training {name} ({count:,} weights) on {len(holdout.train.examples):,} examples, "
            f"batch {config.batch_size}, on {mesh.size} {jax.default_backend().upper()} device(s). "
            f"Validating on {len(holdout.valid.examples):,}: {holdout.split_method}."
        )

    def _mention_hungry_gpus(self, trainee: Trainee, progress: Progress) -> None:
        feed, shape = trainee.training, self.step.model.preprocessing.shape
        if jax.default_backend() != "cpu" and (
            advice := sizes.to_feed(feed.seating, self.config.norm_group, shape, feed.lanes.count)
        ):
            progress(Note(advice))

    def judge(self, probabilities: np.ndarray) -> dict[str, Any]:
        by_example = self.holdout.by_example(
            self.inputs.combined(probabilities, self.holdout), self.holdout.rules[0]
        )
        pairs = self.holdout.decision.pairs(self.holdout.valid.labels, by_example)
        return metrics.means([metrics.quick(*pair) for pair in pairs], ["loss", "accuracy", "auc"])

    def finish(
        self, record: Record, by_input: np.ndarray, seconds: dict[str, float], progress: Progress
    ) -> None:
        config, holdout, path = self.config, self.holdout, self.path
        self._log.write(record)
        run = folder.read(path)
        combined = self.inputs.combined(by_input, holdout)
        self.held_out = by_rule = holdout.scored(combined, run.inherited())
        rule, decision = holdout.settled([by_rule])
        scored = by_rule[rule].calibrated(decision)
        scores = scored.scores() | {"choices": holdout.choices, "verdict": rule}
        scores |= {"epoch": record.best_epoch, "seconds": seconds}
        storage.write_csv(path / "predictions.csv", scored.table)
        if len(by_rule) > 1 or decision.calibration:  # a sweep settles both for all its folds
            tables = {name: own.probabilities for name, own in by_rule.items()}
            folder.write_arrays(path / "verdicts.npz", tables)
        if config.report:
            gallery = self.inputs.gallery(holdout.examples)
            trained = run, self.step.model, recipes.command(run, config.shareable)
            results = documents.Results(scored, scores, gallery, config.shareable)
            documents.of_run(path, results, trained, progress)
        storage.write_json(path / "metrics.json", scores)  # last: it marks the run as finished


@contextlib.contextmanager
def _naming_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
        if is_out_of_memory(error):
            raise PatchjetError(
                "The device ran out of memory. Any checkpoint is intact. Resume with --feed=stream "
                f"or --remat, or start anew with --batch_size={max(1, config.batch_size // 2)}."
            ) from None
        if jax.process_count() > 1 and str(error).partition(":")[0].isupper():  # XLA's status
            raise PatchjetError(
                f"Another process of the job has ended: {str(error)[:200]}"
            ) from None
        raise
