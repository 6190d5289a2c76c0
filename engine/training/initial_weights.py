"""The weights that training begins with: fresh, or pretrained."""

import functools
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from engine.data import stores
from engine.errors import UserError, some
from engine.models.classifier import Classifier, Variables
from engine.training.devices import repeatable
from engine.training.step import Step


def fresh(step: Step, seed: int, source: stores.Store, rows: np.ndarray) -> Variables:
    """Random weights, and scaling fitted on the training `rows`."""
    sample = step.model.preprocessing.sample(functools.partial(stores.read, source), rows)
    try:
        variables = jax.device_get(_initialiser(step.model)(np.int32(seed), sample))
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"This --model cannot take inputs of shape {list(source.shape)}: {str(error)[:200]}"
        ) from None
    trained = step.trained(variables)
    if step.learning.freeze and len(trained) == len(variables["params"]["network"]):
        raise UserError("--freeze needs layers whose names begin with stage0_, stage1_ and so on.")
    if step.learning.l2 and not step.penalised(trained):
        raise UserError("--l2 needs a hidden dense layer that is trained. Use --weight_decay.")
    if step.learning.accumulate > 1 and trained.keys() & variables.get("batch_stats", {}).get(
        "network", {}
    ):
        raise UserError("--accumulate would change what BatchNorm sees. Use --remat instead.")
    return variables


@functools.cache
def _initialiser(model: Classifier) -> Any:
    def initialise(seed: jax.Array, sample: jax.Array) -> Variables:
        # The keys of "rbg" compile in a quarter of the default's time.
        return dict(model.init(jax.random.key(seed, impl="rbg"), sample))

    return jax.jit(initialise, compiler_options=repeatable(model.deterministic))


def with_pretrained(own: Variables, pretrained: Variables, source: str, new: str) -> Variables:
    """`pretrained` wherever the network has a place for it, except in the layer called `new`."""
    wanted, offered = (traverse_util.flatten_dict(tree) for tree in (own, pretrained))
    needed = [path for path in wanted if path[1] == "network" and path[2] != new]
    fitting = [p for p in wanted if p in offered and offered[p].shape == wanted[p].shape]
    if misfits := [path[2] for path in needed if path not in fitting]:
        raise UserError(
            f"--pretrained={source} is another network: it has no fitting weights for "
            f"{some(dict.fromkeys(misfits))}. Check --model and --width."
        )
    taken = needed + [path for path in fitting if path[1] != "network"]  # and the input's scaling
    return traverse_util.unflatten_dict(
        wanted | {p: offered[p].astype(np.float32, copy=False) for p in taken}
    )
