"""Epochs of steps, with validation, early stopping and checkpoints."""

import contextlib
import copy
import itertools
import time
from collections.abc import Iterator
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from engine import parallel
from engine.errors import Interrupted
from engine.models.classifier import Variables
from engine.progress import Note, Progress, Stopwatch
from engine.training import cluster, devices
from engine.training.dispatch import Alone
from engine.training.signals import StopRequest

_EPOCH_SAVE_SECONDS = 1.0  # for each model: epochs shorter than this share a checkpoint
_PROFILED_DISPATCHES = 5
_VALIDATED_AT_ONCE = 8  # batches, between looks at the stop signal


@dataclass
class Loop:
    """Trains a group to its end. Its trainees keep in step, so the first speaks for them all."""

    group: Alone
    progress: Progress
    stopwatch: Stopwatch
    profile: Path | None = None  # the folder for a trace of a few steps
    stop: StopRequest | None = None  # that the caller has entered

    def run(self) -> list[np.ndarray]:
        """Each trainee's validation probabilities, under the weights that it keeps."""
        self._all, first = self.group.trainees, self.group.first
        self._timetable, self._record = first.timetable, first.record
        self._done = int(first.state.step)
        cluster.require_same(self._done, "run folder")
        for activity, seconds in self._record.seconds.items():
            self.stopwatch.add(activity, seconds * len(self._all))
        if self._done and not self._record.finished:
            self.progress(Note(f"Resuming at step {self._done:,} of {first.state.total_steps:,}."))
        self._state = self.group.placed([trainee.state for trainee in self._all])
        self._train, self._work = self.group.trainer()
        self._get_ready()
        self._chunk, latest = 1, None
        listening = contextlib.nullcontext(self.stop) if self.stop else StopRequest()
        with listening as self._stop, self._writer():
            while not self._record.finished:
                epoch = len(self._record.history) + 1
                self._train_epoch(epoch)
                latest = self._end_epoch(epoch)
            self.kept = self.group.placed([first.best]) if first.best else self._state.variables
            if latest is None or first.best:
                latest = self._validate(self.kept, self._timetable.views)
        return latest

    def _get_ready(self) -> None:
        """Compiles while the feeds load, so that neither counts as part of the first epoch."""
        loading = parallel.in_background(self.group.load)
        views = sorted({self._views(1), self._timetable.views})
        programs = [(self._state.variables, *self.group.scorer(count)) for count in views]
        if not self._record.finished:  # last, since it takes longest to trace
            programs.append((self._state, self._train, self._work))
        with self.stopwatch("compiling"):
            # Tracing needs Python's lock, but XLA does not: it works while the next is traced.
            compiling = [parallel.in_background(f.lower(own, x).compile) for own, f, x in programs]
            with self.stopwatch("decoding"):
                loading.result()
            for program in compiling:
                program.result()
            cluster.gather(0)  # or the first step's time would include waiting for the slowest

    def _views(self, epoch: int) -> int:
        """Further views cost as much as the first, so they wait for an epoch that may be kept."""
        timetable = self._timetable
        return timetable.views if timetable.patience or epoch == timetable.epochs else 1

    def _train_epoch(self, epoch: int) -> None:
        steps = self.group.first.training.lanes.steps
        before = (epoch - 1) * steps
        dispatches = self.group.dispatches(epoch - 1, self._done - before, self._timed)
        while self._done < before + steps:
            profiling = self.profile is not None and 0 < self._done <= self.group.steps
            count = _PROFILED_DISPATCHES if profiling else self._chunk
            started, taken = time.monotonic(), 0
            with self.stopwatch("training"), self._trace(profiling):
                for work in itertools.islice(dispatches, count):
                    self._state = self._train(self._state, work)
                    taken += 1
                reached = self.group.fetched((self._state.step, self._state.totals))
            seconds, self._done = time.monotonic() - started, int(reached[0][0])
            for trainee, (_, totals) in zip(self._all, reached, strict=True):
                trainee.require_finite(totals, f"by step {self._done:,}")
                trainee.record.epoch_seconds += seconds / len(self._all)
            self.group.report(self.progress, epoch, self._done - before)
            self._chunk = min(2 * self._chunk, devices.next_queue(taken, seconds))
            self._pause(self._timetable.checkpoint_seconds)

    def _timed(self, stretches: Iterator[Any]) -> Iterator[Any]:
        asked = time.perf_counter()
        for stretch in stretches:
            # While steps are still queued, the host's wait costs the devices nothing.
            idle = self._state.step.is_ready()
            self.stopwatch.add("waiting for input", idle * (time.perf_counter() - asked))
            yield stretch
            asked = time.perf_counter()

    def _trace(self, wanted: bool) -> Any:
        wanted &= cluster.is_leader()
        return jax.profiler.trace(str(self.profile)) if wanted else contextlib.nullcontext()

    def _validate(self, variables: Variables, views: int) -> list[np.ndarray]:
        (score, _), results = self.group.scorer(views), []
        with self.stopwatch("validating"):
            for number, inputs in enumerate(self.group.held_out(), 1):
                results.append(score(variables, inputs)[0])
                if number % _VALIDATED_AT_ONCE == 0:
                    results[-1].block_until_ready()
                    self._pause(np.inf)
            return self.group.collect(np.stack(jax.device_get(results)))

    def _end_epoch(self, epoch: int) -> list[np.ndarray]:
        scores = self._validate(self._state.variables, self._views(epoch))
        totals = self.group.fetched(self._state.totals)
        for trainee, own_totals, probabilities in zip(self._all, totals, scores, strict=True):
            trainee.end_epoch(own_totals, probabilities)
        if self._timetable.patience and self._record.best_epoch == epoch:
            (self.group.first.best,) = self.group.fetched(self._state.variables)
        self._state = self._state._replace(totals=self.group.placed(list(np.zeros_like(totals))))
        soon = min(_EPOCH_SAVE_SECONDS * len(self._all), self._timetable.checkpoint_seconds)
        self._pause(0 if self._record.finished else soon)
        self.group.report(self.progress, epoch, None)
        return scores

    def _pause(self, save_after: float) -> None:
        """The processes agree whether to save or stop, and how far to run until they next do."""
        written = self._writing.done()
        due = (time.monotonic() - self._writing.result() if written else 0) >= save_after
        votes = cluster.gather(self._stop.signal, due, self._chunk)
        stop, (due, self._chunk) = int(votes[:, 0].max()), votes[0, 1:].tolist()
        if stop or due:
            self._save()
        if stop:
            self._wait_for_the_checkpoint()
            cluster.gather(0)  # nobody leaves before the checkpoint is written
            raise Interrupted(
                f"Stopped and saved at step {self._done:,}. The same command resumes.", stop
            )

    def _save(self) -> None:
        """Training waits for the copy to the host, but not for the disk."""
        shares = {name: total / len(self._all) for name, total in self.stopwatch.seconds.items()}
        self._wait_for_the_checkpoint()
        writes = []
        with self.stopwatch("saving"):
            for trainee, state in zip(self._all, self.group.fetched(self._state), strict=True):
                trainee.require_finite(state, f"by step {self._done:,}")
                trainee.record.seconds = shares
                writes.append((trainee.save, state, trainee.best, copy.deepcopy(trainee.record)))
        self._start_writing(writes if cluster.is_leader() else [])

    def _start_writing(self, writes: list[Any]) -> None:
        def write() -> float:
            for save, *what in writes:
                save(*what)
            return time.monotonic()

        self._writing = parallel.in_background(write)

    def _wait_for_the_checkpoint(self) -> None:
        with self.stopwatch("saving"):
            self._writing.result()

    @contextlib.contextmanager
    def _writer(self) -> Iterator[None]:
        """However training ends, the checkpoint that is being written is completed first."""
        self._start_writing([])
        try:
            yield
            self._wait_for_the_checkpoint()
        finally:
            futures.wait([self._writing])
