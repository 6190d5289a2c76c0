"""What the loop drives: one model over any devices, or many small ones as a single program."""

import collections
import functools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from engine import parallel
from engine.data.feeds.feeds import Stretch, place
from engine.data.feeds.lanes import Batch, Lanes, Seating
from engine.data.stores import read
from engine.models import kernels
from engine.models.classifier import Classifier
from engine.progress import Advance, EpochEnded, Progress
from engine.training import devices, scoring
from engine.training.step import State, Step, stretch_trainer, trainer
from engine.training.trainee import Trainee

_MOST_VALUES = 2**27  # of the stacked tables
_MOST_MODELS = 200  # each holds a lock file open
# Input values times weights that a GPU gets through in well under a second, in bfloat16. Small
# networks are bound by memory, so they count as larger ones.
_MOST_WORK, _LEAST_WEIGHTS = 5e15, 10**7


def steps_per_dispatch(
    model: Classifier, weights: Any, seating: Seating, sharding: NamedSharding, depth: int
) -> int:
    """Few enough that a signal is soon heard, and such that few of a block's `depth` are idle."""
    count = max(sum(leaf.size for leaf in jax.tree.leaves(weights)), _LEAST_WEIGHTS)
    work = seating.places * math.prod(model.preprocessing.shape) * count
    affordable = int(_MOST_WORK / work / (1 if model.dtype == "bfloat16" else 8))
    most = max(1, min(kernels.for_devices(sharding).steps_per_dispatch, affordable, depth))
    return min(range(most, most // 2, -1), key=lambda steps: -depth % steps)


def program(
    step: Step, seating: Seating, sharding: NamedSharding, steps: int, blank: Batch, depth: int
) -> tuple[Any, Any]:
    """train(state, work) for so many `steps`, and its work's likeness. `blank` is a batch's."""
    if steps == 1:
        return trainer(step, seating, sharding), blank
    like, places = functools.partial(jax.ShapeDtypeStruct, sharding=sharding), blank.labels.shape[0]
    block = Batch(*(like((places, depth, *x.shape[1:]), x.dtype) for x in blank))
    work = block, like((places, depth), np.int32), like((places, 2), np.int32)
    return stretch_trainer(step, seating, sharding, steps), work


def as_work(stretch: Stretch, before: int, sharding: NamedSharding) -> Any:
    """For each dispatch of a stretch, in the epoch that begins after `before` steps."""
    bounds = np.array([stretch.origin, stretch.stop], np.int32) + before
    return stretch.block, stretch.order, place(np.tile(bounds, (len(stretch.order), 1)), sharding)


class Alone:
    """A dispatch is several steps on a block from the feed, or on a CPU one step on a batch."""

    def __init__(self, *trainees: Trainee) -> None:
        self.trainees, self.first = trainees, trainees[0]
        feed, weights = self.first.training, self.first.state.variables["params"]
        self.sharding = feed.sharding
        self.steps = steps_per_dispatch(
            self.first.step.model, weights, feed.seating, self.sharding, feed.depth
        )

    def placed(self, trees: list[Any]) -> Any:
        """From one tree on the host for each trainee, to what the programs take."""
        everywhere = devices.everywhere(self.sharding)
        return jax.tree.map(lambda leaf: place(np.array(leaf), everywhere), trees[0])

    def fetched(self, tree: Any) -> list[Any]:
        """The way back. It copies, since the step reuses its memory."""
        return [jax.tree.map(np.array, jax.device_get(tree))]

    def load(self) -> None:
        self.first.training.wait()
        self.first.validation.wait()

    def trainer(self) -> tuple[Any, Any]:
        """train(state, work), and the likeness of the work that `dispatches` yields."""
        feed, step = self.first.training, self.first.step
        return program(step, feed.seating, self.sharding, self.steps, feed.blank, feed.depth)

    def dispatches(self, epoch: int, start: int, timed: Any = iter) -> Iterator[Any]:
        """`timed` wraps the iterator that may have to wait for input."""
        feed = self.first.training
        stretches = timed(feed.stretches(int(self.first.state.seed), epoch, start))
        if self.steps == 1:
            yield from feed.one_by_one(stretches)
            return
        for stretch in stretches:
            work = as_work(stretch, epoch * feed.lanes.steps, self.sharding)
            yield from (work for _ in range(stretch.start, stretch.stop, self.steps))

    def scorer(self, views: int) -> tuple[Any, Any]:
        """score(variables, inputs), and the likeness of the inputs that `held_out` yields."""
        score = scoring.scorer(self.first.step.model, views, self.sharding)
        return score, self.first.validation.blank.inputs

    def held_out(self) -> Iterator[Any]:
        return (batch.inputs for batch in self.first.validation.batches())

    def collect(self, scores: np.ndarray) -> list[np.ndarray]:
        """Each trainee's probabilities, from the scores of all that `held_out` yielded."""
        return [self.first.validation.lanes.collect(scores)]

    def report(self, progress: Progress, epoch: int, steps: int | None) -> None:
        """After `steps` of an epoch, or without them, after its validation."""
        lanes, epochs = self.first.training.lanes, self.first.timetable.epochs
        if steps is None:
            progress(EpochEnded(self.first.record.history[-1], epochs))
        else:
            seen = min(steps * lanes.lanes, lanes.count)
            progress(Advance(f"epoch {epoch}/{epochs}", seen, lanes.count))


class SideBySide(Alone):
    """A dispatch is the rest of an epoch of every model. Arrays have a leading axis of models."""

    def __init__(self, *trainees: Trainee) -> None:
        super().__init__(*trainees)
        self._blocks = self.placed([trainee.training.on_host() for trainee in trainees])
        held = [read(t.validation.store, t.validation.examples.inputs) for t in trainees]
        shape = max(rows.shape for rows in held)
        self._held_out = self.placed([np.resize(rows, shape) for rows in held])

    def placed(self, trees: list[Any]) -> Any:
        return super().placed([jax.tree.map(lambda *leaves: np.stack(leaves), *trees)])

    def fetched(self, tree: Any) -> list[Any]:
        (stack,) = super().fetched(tree)
        return [jax.tree.map(operator.itemgetter(n), stack) for n in range(len(self.trainees))]

    def load(self) -> None:
        """The tables are already there."""

    def trainer(self) -> tuple[Any, Any]:
        train = _stacked_trainer(self.first.step, self.first.training.seating, self.sharding)
        return train, next(self.dispatches(0, 0))

    def dispatches(self, epoch: int, start: int, timed: Any = iter) -> Iterator[Any]:
        shuffled = functools.cache(Lanes.order)  # models of one seed and split share theirs
        orders = [shuffled(t.training.lanes, int(t.state.seed), epoch) for t in self.trainees]
        yield self._blocks, self.placed([order[:, start:] for order in orders])

    def scorer(self, views: int) -> tuple[Any, Any]:
        return _stacked_scorer(self.first.step.model, views), self._held_out

    def held_out(self) -> Iterator[Any]:
        yield self._held_out

    def collect(self, scores: np.ndarray) -> list[np.ndarray]:
        pairs = zip(scores[0], self.trainees, strict=True)
        return [padded[: trainee.validation.lanes.count] for padded, trainee in pairs]

    def report(self, progress: Progress, epoch: int, steps: int | None) -> None:
        if steps is None:
            title = f"{len(self.trainees)} runs side by side"
            progress(Advance(title, epoch, self.first.timetable.epochs, "epochs"))


@functools.cache
def _stacked_trainer(step: Step, seating: Seating, sharding: NamedSharding) -> Any:
    on = kernels.for_devices(sharding)

    def steps(state: State, work: tuple[Batch, jax.Array]) -> State:
        def one(state: State, cells: jax.Array) -> tuple[State, None]:
            return step(seating, on, state, block.at(cells)), None

        block, order = work
        return jax.lax.scan(one, state, order.T)[0]

    each = jax.vmap(jax.vmap(steps, None, None, axis_name=devices.AXIS, axis_size=1))
    return jax.jit(each, compiler_options=devices.repeatable(step.model.deterministic))


@functools.cache
def _stacked_scorer(model: Classifier, views: int) -> Any:
    each = jax.vmap(functools.partial(model.described, views=views))
    return jax.jit(each, compiler_options=devices.repeatable(model.deterministic))


def grouped(trainees: Iterable[Trainee]) -> Iterator[Alone]:
    """Side by side those that can share every step. The others are passed on as they come."""
    alike = collections.defaultdict(list)
    for trainee in trainees:
        step, lanes, record = trainee.step, trainee.training.lanes, trainee.record
        if not step.model.preprocessing.tiny or trainee.timetable.patience or record.finished:
            yield Alone(trainee)
        else:
            position = int(trainee.state.step), len(record.history)
            alike[step, trainee.timetable, lanes.lanes, lanes.steps, position].append(trainee)
    for members in alike.values():
        count = members[0].training.lanes.count + members[0].validation.lanes.count
        values = count * math.prod(members[0].step.model.preprocessing.shape)
        for group in parallel.chunks(members, min(max(1, _MOST_VALUES // values), _MOST_MODELS)):
            yield SideBySide(*group)
