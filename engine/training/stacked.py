"""Many small models trained as one: the usual step, mapped over models, scanned over an epoch."""

import functools
from typing import Any

import jax

from engine.data.feeds.lanes import Batch
from engine.models.classifier import probabilities
from engine.training.devices import AXIS
from engine.training.step import Method, State, update


@functools.cache
def epoch_trainer(method: Method) -> Any:
    """epoch(states, blocks, orders, held_out), each with a leading axis of models.

    A block is [lanes, cells, ...] and an order [lanes, steps], as in the resident feed.
    """

    def epoch(state: State, block: Batch, order: jax.Array, held_out: jax.Array) -> Any:
        lanes = jax.numpy.arange(len(order))

        def step(state: State, cells: jax.Array) -> tuple[State, None]:
            return update(method, state, jax.tree.map(lambda x: x[lanes, cells], block)), None

        state, _ = jax.lax.scan(step, state._replace(totals=0 * state.totals), order.T)
        return state, probabilities(method.model, 1, state.variables, held_out)

    on_one_device = jax.vmap(epoch, None, None, axis_name=AXIS, axis_size=1)
    return jax.jit(jax.vmap(on_one_device))
