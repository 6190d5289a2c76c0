"""Epochs of steps, with validation, early stopping and checkpoints."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from engine import parallel
from engine.config import Config
from engine.data.feeds.feeds import Feed, place
from engine.data.feeds.lanes import Batch
from engine.errors import Interrupted, PatchjetError
from engine.models.classifier import Variables
from engine.progress import Advance, EpochEnded, Note, Progress, Stopwatch
from engine.training import checkpoints, cluster, devices, scoring, step
from engine.training.checkpoints import Record
from engine.training.signals import StopRequest
from engine.training.step import Method, State

_CHUNK_SECONDS = 0.5  # between the moments at which the host waits for the devices
_EPOCH_SAVE_SECONDS = 1.0  # epochs shorter than this share a checkpoint
_PROFILED_STEPS = 5
_VALIDATED_AT_ONCE = 8  # batches, between looks at the stop signal


def epoch_row(
    epoch: int, totals: np.ndarray, scores: dict[str, Any], count: int, seconds: float
) -> dict[str, Any]:
    loss, weight, correct = map(float, totals)
    return {
        "epoch": epoch,
        "loss": loss / weight,
        "accuracy": correct / weight,
        **{f"valid_{name}": score for name, score in scores.items()},
        "images_per_second": count / seconds,
    }


def require_finite(values: Any, where: str) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(values)):
        raise PatchjetError(
            f"The loss is no longer finite {where}. Any earlier checkpoint is kept. "
            "Start a new run with a lower --learning_rate."
        )


@dataclass
class Loop:
    config: Config
    method: Method
    sharding: NamedSharding
    training: Feed
    validation: Feed
    judge: Callable[[np.ndarray], dict[str, Any]]  # validation probabilities to loss and scores
    on_save: Callable[[Record], None]
    progress: Progress
    stopwatch: Stopwatch
    _stop: StopRequest = field(default_factory=StopRequest)

    def run(self, start: State) -> tuple[Record, np.ndarray]:
        """Trains on from the last checkpoint. Also scores validation data with the kept weights."""
        self._folder = Path(self.config.workdir) / "checkpoints"
        restored = checkpoints.restore(self._folder, start)
        state, self._best, self._record = restored or (start, None, Record())
        self._done = int(state.step)
        cluster.require_same(self._done, "run folder")
        for activity, seconds in self._record.seconds.items():
            self.stopwatch.add(activity, seconds)
        if restored and not self._record.finished:
            self.progress(Note(f"Resuming at step {self._done:,} of {int(state.total_steps):,}."))
        self._state = self._replicated(state)
        self._get_ready()
        self._chunk, self._saved_at = 1, time.monotonic()
        latest = None
        with self._stop:
            while not self._record.finished:
                self._train_epoch()
                latest = self._end_epoch()
            if latest is None or self._best is not None:
                kept = self._replicated(self._best) if self._best else self._state.variables
                latest = self._validate(kept, self.config.views)
        return self._record, latest

    def _get_ready(self) -> None:
        """Compiles while the feeds load, so that neither counts as part of the first epoch."""
        state, inputs = self._state, self.validation.blank.inputs
        trainer = step.trainer(self.method, self.sharding)
        programs = [] if self._record.finished else [(trainer, (state, self.training.blank))]
        for views in sorted({self._views(1), self.config.views}):
            programs.append((self._scorer(views), (state.variables, inputs)))
        with self.stopwatch("compiling"):
            # Tracing needs Python's lock, but XLA does not: it works while the next is traced.
            compiling = [parallel.in_background(f.lower(*like).compile) for f, like in programs]
            with self.stopwatch("decoding"):
                self.training.wait()
                self.validation.wait()
            for program in compiling:
                program.result()
            cluster.gather(0)  # or the first step's time would include waiting for the slowest

    def _scorer(self, views: int) -> Any:
        return scoring.scorer(self.method.model, views, self.sharding)

    def _views(self, epoch: int) -> int:
        """Further views cost as much as the first, so they wait for an epoch that may be kept."""
        return self.config.views if self.config.patience or epoch == self.config.epochs else 1

    def _replicated(self, tree: Any) -> Any:
        everywhere = devices.everywhere(self.sharding)
        return jax.tree.map(lambda leaf: place(np.array(leaf), everywhere), tree)

    def _train_epoch(self) -> None:
        epoch, lanes = len(self._record.history), self.training.lanes
        first = epoch * lanes.steps
        batches = self._timed(self.training.batches(self.config.seed, epoch, self._done - first))
        trainer = step.trainer(self.method, self.sharding)
        while self._done < first + lanes.steps:
            profiling = self.config.profile and self._done == 1
            started = time.monotonic()
            with self.stopwatch("training"), self._trace(profiling):
                for batch in itertools.islice(
                    batches, _PROFILED_STEPS if profiling else self._chunk
                ):
                    self._state = trainer(self._state, batch)
                    self._done += 1
                require_finite(np.array(self._state.totals), f"by step {self._done:,}")
            seconds = time.monotonic() - started
            self._record.epoch_seconds += seconds
            seen = min((self._done - first) * lanes.lanes, lanes.count)
            self.progress(Advance(f"epoch {epoch + 1}/{self.config.epochs}", seen, lanes.count))
            pace = 2 if seconds < _CHUNK_SECONDS / 2 else 0.5 if seconds > 2 * _CHUNK_SECONDS else 1
            chunk = np.clip(int(self._chunk * pace), 1, devices.most_queued_steps())
            self._pause(self.config.checkpoint_seconds, chunk)

    def _timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            # While steps are still queued, the host's wait costs the devices nothing.
            idle = self._state.step.is_ready()
            self.stopwatch.add("waiting for input", idle * (time.perf_counter() - asked))
            yield batch
            asked = time.perf_counter()

    def _trace(self, wanted: bool) -> Any:
        folder = Path(self.config.workdir) / "tensorboard"
        return (
            jax.profiler.trace(folder)
            if wanted and cluster.is_leader()
            else contextlib.nullcontext()
        )

    def _validate(self, variables: Variables, views: int) -> np.ndarray:
        scorer, results = self._scorer(views), []
        with self.stopwatch("validating"):
            for number, batch in enumerate(self.validation.batches(), 1):
                results.append(scorer(variables, batch.inputs))
                if number % _VALIDATED_AT_ONCE == 0:
                    results[-1].block_until_ready()
                    self._pause(np.inf, self._chunk)
            return self.validation.lanes.collect(np.stack(jax.device_get(results)))

    def _end_epoch(self) -> np.ndarray:
        config, record = self.config, self._record
        epoch = len(record.history) + 1
        probabilities = self._validate(self._state.variables, self._views(epoch))
        require_finite(probabilities, f"on validation data after epoch {epoch}")
        totals, count = np.array(self._state.totals), self.training.lanes.count
        row = epoch_row(epoch, totals, self.judge(probabilities), count, record.epoch_seconds)
        losses = [earlier["valid_loss"] for earlier in record.history]
        if not config.patience or row["valid_loss"] < min(losses, default=np.inf):
            record.best_epoch = epoch
            self._best = jax.tree.map(np.array, self._state.variables) if config.patience else None
        record.history.append(row)
        record.epoch_seconds = 0.0
        record.finished = epoch == config.epochs or 0 < config.patience <= epoch - record.best_epoch
        self._state = self._state._replace(totals=self._replicated(np.zeros_like(totals)))
        self._pause(
            0 if record.finished else min(_EPOCH_SAVE_SECONDS, config.checkpoint_seconds),
            self._chunk,
        )
        self.progress(EpochEnded(row, config.epochs))
        return probabilities

    def _pause(self, save_after: float, chunk: int) -> None:
        """The processes agree whether to save or stop, and how far to run until they next do."""
        due = time.monotonic() - self._saved_at >= save_after
        votes = cluster.gather(self._stop.signal, due, chunk)
        stop, (due, self._chunk) = int(votes[:, 0].max()), votes[0, 1:].tolist()
        if stop or due:
            self._save()
        if stop:
            cluster.gather(0)  # nobody leaves before the checkpoint is written
            raise Interrupted(
                f"Stopped and saved at step {self._done:,}. The same command resumes.", stop
            )

    def _save(self) -> None:
        with self.stopwatch("saving"):
            state = jax.tree.map(np.array, self._state)  # a copy, since the step reuses its memory
            require_finite(state, f"by step {self._done:,}")
            if cluster.is_leader():
                self._record.seconds = dict(self.stopwatch.seconds)
                checkpoints.save(self._folder, state, self._best, self._record)
                self.on_save(self._record)
        self._saved_at = time.monotonic()
