"""The training step: a pure function, and its data-parallel compiled form."""

import functools
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import NamedSharding

from engine import config as settings
from engine.config import Config
from engine.data.feeds.augment import augment
from engine.data.feeds.lanes import Batch
from engine.models import layers, primitives
from engine.models.classifier import Classifier, Variables
from engine.training import optimizers
from engine.training.devices import AXIS

_IN_THE_STEP = ("optimizer", "schedule", "momentum", "weight_decay", "l2", "label_smoothing")


@dataclass(frozen=True)
class Method:
    """All that is compiled into a step. Runs with equal methods share it."""

    model: Classifier
    config: Config

    @classmethod
    def of(cls, model: Classifier, config: Config) -> "Method":
        kept = (settings.AUGMENTATION, *_IN_THE_STEP, "image_size", "crop", "freeze", "pretrained")
        return cls(model, config.only(*kept))

    def is_frozen(self, module: str) -> bool:
        stage = re.match(r"stage(\d+)_", module)
        return stage is not None and int(stage[1]) < self.config.freeze

    def trained(self, variables: Variables) -> dict[str, Any]:
        modules = variables["params"]["network"]
        return {name: weights for name, weights in modules.items() if not self.is_frozen(name)}


class State(NamedTuple):
    variables: Variables
    optimizer: optax.OptState
    step: Any
    totals: Any  # float32 [3], over this epoch: weighted loss, weight, weighted correct answers
    seed: Any
    learning_rate: Any
    total_steps: Any


def initial_state(method: Method, variables: Variables, config: Config, total_steps: int) -> State:
    return State(
        variables=variables,
        optimizer=_optimizer_start(method)(method.trained(variables)),
        step=np.int32(0),
        totals=np.zeros(3, np.float32),
        seed=np.int32(config.seed),
        learning_rate=np.float32(config.learning_rate),
        total_steps=np.int32(total_steps),
    )


@functools.cache
def _optimizer_start(method: Method) -> Callable[[Any], optax.OptState]:
    return jax.jit(optimizers.build(method.config).init)


def update(method: Method, state: State, batch: Batch) -> State:
    """One step, on one device's lanes of the batch."""
    config, lanes = method.config, len(batch.labels)
    key = jax.random.fold_in(jax.random.key(state.seed), state.step)
    numbers = lax.axis_index(AXIS) * lanes + jnp.arange(lanes)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)
    inputs = augment(config, keys, batch.inputs)

    def loss_of(trained: dict[str, Any]) -> tuple[Array, tuple[Variables, Array]]:
        variables = _with_weights(state.variables, trained)
        with nn.intercept_methods(functools.partial(_as_on_one_device, method, keys)):
            logits, changed = method.model.apply(variables, inputs, True, mutable=["batch_stats"])
        targets = optax.smooth_labels(
            jax.nn.one_hot(batch.labels, logits.shape[1]), config.label_smoothing
        )
        losses = optax.softmax_cross_entropy(logits, targets)
        if config.l2:
            losses += config.l2 * sum(jnp.square(k).sum() for k in hidden_dense_kernels(trained))
        correct = logits.argmax(1) == batch.labels
        totals = (jnp.stack([losses, jnp.ones(lanes), correct]) * batch.weights[None]).sum(1)
        return totals[0] / (lanes * lax.axis_size(AXIS)), (dict(changed), totals)

    trained = method.trained(state.variables)
    gradients, (changed, totals) = jax.grad(loss_of, has_aux=True)(trained)
    gradients, totals = lax.psum((gradients, totals), AXIS)
    moves, optimizer = optimizers.build(config).update(gradients, state.optimizer, trained)
    progress = (state.step + 0.5) / state.total_steps
    rate = state.learning_rate * optimizers.schedule(config.schedule, progress)
    trained = jax.tree.map(lambda weight, move: weight + rate * move, trained, moves)
    return state._replace(
        variables=_with_weights(state.variables | changed, trained),
        optimizer=optimizer,
        step=state.step + 1,
        totals=state.totals + totals,
    )


def _with_weights(variables: Variables, trained: dict[str, Any]) -> Variables:
    return variables | {"params": {"network": variables["params"]["network"] | trained}}


def hidden_dense_kernels(modules: dict[str, Any]) -> list[Array]:
    hidden = {name: weights for name, weights in modules.items() if name != "output"}
    return [weight for weight in jax.tree.leaves(hidden) if weight.ndim == 2]


def _as_on_one_device(
    method: Method, keys: Array, call: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    """Makes BatchNorm global and Dropout independent of devices, in users' own models too."""
    module = context.module
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    if isinstance(module, layers.Norm | nn.BatchNorm):
        object.__setattr__(module, "axis_name", AXIS)
        if method.is_frozen(module.path[1]):
            object.__setattr__(module, "use_running_average", True)
    elif isinstance(module, nn.Dropout):
        salt, (x, *rest) = np.uint32(zlib.crc32("/".join(module.path).encode())), args

        def drop(example: Array, key: Array) -> Array:
            return call(example[None], *rest, **kwargs, rng=jax.random.fold_in(key, salt))[0]

        return jax.vmap(drop)(x, keys)
    return call(*args, **kwargs)


@functools.cache
def trainer(method: Method, sharding: NamedSharding) -> Any:
    """step(state, batch), which reuses the old state's memory."""
    step = jax.shard_map(
        functools.partial(update, method),
        mesh=sharding.mesh,
        in_specs=(jax.P(), sharding.spec),
        out_specs=jax.P(),
        check_vma=False,  # gradients are summed once, by hand
    )
    return jax.jit(step, donate_argnums=0, compiler_options=primitives.compiler_options())
