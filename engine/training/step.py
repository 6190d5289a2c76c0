"""The training step: a pure function, and its data-parallel compiled form."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import NamedSharding

from engine.data.feeds.lanes import Batch, Seating
from engine.models.classifier import Classifier, Variables
from engine.models.groups import Groups
from engine.models.kernels import PORTABLE, Kernels
from engine.models.layers import Mode
from engine.models.network import LOCAL
from engine.training.augment import Augmentation
from engine.training.devices import AXIS, compiled
from engine.training.hooks import Hooks
from engine.training.optimizers import Optimizer, by_depth
from engine.training.packing import packed


class State(NamedTuple):
    variables: Variables
    optimizer: optax.OptState
    step: Any
    totals: Any  # float32 [3], over this epoch: weighted loss, weight, weighted correct answers
    seed: Any
    learning_rate: Any
    total_steps: Any


@dataclass(frozen=True)
class Learning:
    """The settings that are compiled into a step."""

    augmentation: Augmentation
    descent: Optimizer
    label_smoothing: float
    local_loss: float
    l2: float
    freeze: int
    layer_decay: float
    accumulate: int
    remat: bool


@dataclass(frozen=True)
class Step:
    """Runs with equal steps share their compiled programs."""

    model: Classifier
    learning: Learning
    hooks: Hooks = field(default_factory=Hooks)

    def __call__(self, seating: Seating, on: Kernels, state: State, batch: Batch) -> State:
        """One step, on one device's lanes of the batch."""
        model, learning, groups = self.model, self.learning, Groups(seating, AXIS)
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, groups.lanes)
        trained, hooks = self.trained(state.variables), self.hooks

        def loss_of(trained: dict[str, Any], part: Batch, keys: Array) -> tuple[Array, Any]:
            inputs, mode = part.inputs, Mode(on, keys, groups, learning.freeze, learning.remat)
            if model.preprocessing.augmented:
                inputs = learning.augmentation(on, keys, inputs)
            inputs = hooks.augmented(keys, inputs)
            variables = _with_weights(state.variables, trained)
            wanted = ["batch_stats", LOCAL] if learning.local_loss else ["batch_stats"]
            logits, changed = model.apply(variables, inputs, mode, mutable=wanted)
            changed = dict(changed)
            losses, local = self._losses(logits, changed.pop(LOCAL, None), part.labels)
            if learning.l2:
                losses += learning.l2 * sum(jnp.square(k).sum() for k in self.penalised(trained))
            correct = model.targets.correct(logits, part.labels)
            totals = (jnp.stack([losses, jnp.ones(len(keys)), correct]) * part.weights[None]).sum(1)
            return (totals[0] + (local * part.weights).sum()) / seating.lanes, (changed, totals)

        learn = functools.partial(jax.grad(loss_of, has_aux=True), trained)
        gradients, (changed, totals) = _in_parts(learning.accumulate, learn, batch, keys)
        if seating.groups > 1:  # each device has moved the running statistics by its own share
            before = {name: state.variables[name] for name in changed}
            shares = optax.tree.sub(changed, before)
            gradients, totals, moved = _summed(seating, gradients, totals, shares)
            changed = optax.tree.add(before, moved)
        else:
            gradients, totals = _summed(seating, gradients, totals)
        moves, optimizer = self.optimizer(on).update(gradients, state.optimizer, trained)
        rate = state.learning_rate * learning.descent.share((state.step + 0.5) / state.total_steps)
        if learning.layer_decay:
            moves = by_depth(moves, learning.layer_decay)
        trained = jax.tree.map(lambda weight, move: weight + rate * move, trained, moves)
        return state._replace(
            variables=_with_weights(state.variables | changed, trained),
            optimizer=optimizer,
            step=state.step + 1,
            totals=state.totals + totals,
        )

    def _losses(self, logits: Array, local: Any, labels: Array) -> tuple[Array, Array | int]:
        """[N] each: of the whole input, and of its spots, which gives each something to learn."""
        targets, smoothing = self.model.targets, self.learning.label_smoothing
        loss = functools.partial(targets.loss, smoothing=smoothing, own=self.hooks.loss)
        for outputs in jax.tree.leaves(local):
            logits = jax.vmap(targets.logits)(outputs.astype(jnp.float32))
            each = jax.vmap(loss, (1, None), 1)(logits, labels)
            return each[:, 0], self.learning.local_loss * each[:, 1:].mean(1)
        return loss(logits, labels), 0

    @property
    def augments(self) -> bool:
        return self.learning.augmentation.changes or bool(self.hooks.augment_example)

    def optimizer(self, on: Kernels = PORTABLE) -> optax.GradientTransformation:
        return self.learning.descent.build(self.model.network.is_hidden, self.model.dtype, on)

    def trained(self, variables: Variables) -> dict[str, Any]:
        """The weights of the layers that are not frozen."""
        frozen = self.model.layers_of(self.learning.freeze) if self.learning.freeze else []
        return {name: x for name, x in variables["params"]["network"].items() if name not in frozen}

    def penalised(self, trained: dict[str, Any]) -> list[Array]:
        """The kernels of hidden dense layers."""
        weights = jax.tree.leaves(trained | {self.model.network.output: None})
        return [weight for weight in weights if weight.ndim == 2]

    def first_state(self, variables: Variables, seed: int, rate: float, total_steps: int) -> State:
        optimizer, totals = _optimizer_start(self)(variables), np.zeros(3, np.float32)
        run = np.int32(seed), np.float32(rate), np.int32(total_steps)
        return State(variables, optimizer, np.int32(0), totals, *run)


def _summed(seating: Seating, *trees: Any) -> Any:
    """Over all devices, in one exchange."""
    if seating.devices == 1:
        return trees
    parts, unpacked = packed(trees)
    return unpacked(lax.psum(parts, AXIS))


def _in_parts(least: int, learn: Callable[..., Any], batch: Batch, keys: Array) -> Any:
    """`learn` on equal parts of the lanes, one after another, with gradients and totals summed."""
    lanes = len(keys)
    count = next(n for n in range(min(least, lanes), lanes + 1) if lanes % n == 0)
    if count == 1:
        return learn(batch, keys)

    def add(sums: Any, part: Any) -> tuple[Any, None]:
        gradients, (_, totals) = learn(*part)
        return jax.tree.map(jnp.add, sums, (gradients, ({}, totals))), None

    parts = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), (batch, keys))
    gradients, (_, totals) = jax.eval_shape(learn, batch, keys)
    return lax.scan(add, jax.tree.map(jnp.zeros_like, (gradients, ({}, totals))), parts)[0]


def _with_weights(variables: Variables, trained: dict[str, Any]) -> Variables:
    return variables | {"params": {"network": variables["params"]["network"] | trained}}


@functools.cache
def _optimizer_start(step: Step) -> Any:
    return jax.jit(lambda variables: step.optimizer().init(step.trained(variables)))


@functools.cache
def trainer(step: Step, seating: Seating, sharding: NamedSharding) -> Any:
    """train(state, batch), which reuses the old state's memory."""
    work = functools.partial(step, seating)
    return _compiled(work, step, sharding, seating)


@functools.cache
def stretch_trainer(step: Step, seating: Seating, sharding: NamedSharding, steps: int) -> Any:
    """train(state, (block, order, bounds)): `steps` steps, each of which gathers its own batch.

    `bounds` [places, 2] has the steps at which `order` begins and the stretch ends. A GPU's loop
    asks the host whether to go on unless its length is fixed, so steps past the end change nothing.
    """

    def several(on: Kernels, state: State, work: tuple[Batch, Array, Array]) -> State:
        block, order, bounds = work
        origin, stop = bounds[0]

        def one(carried: Any, _: None) -> tuple[Any, None]:
            state = unpacked(carried)
            cells = lax.dynamic_index_in_dim(order, state.step - origin, 1, keepdims=False)
            after = packed(step(seating, on, state, block.at(cells)))[0]
            return optax.tree.where(state.step < stop, after, carried), None

        first, unpacked = packed(state)
        return unpacked(lax.scan(one, first, length=steps)[0])

    return _compiled(several, step, sharding, seating, steps)


def _compiled(work: Any, step: Step, sharding: NamedSharding, *variant: object) -> Any:
    identity = step.model.built_in and step.hooks == Hooks() and (step, *variant)
    return compiled(work, sharding, jax.P(), step.model.deterministic, identity, donate_argnums=0)
