"""The compiled scoring step. It is apart from training, so that prediction imports less."""

import functools
from typing import Any

import jax
from jax.sharding import NamedSharding

from engine.models import primitives
from engine.models.classifier import Classifier, probabilities
from engine.training.devices import everywhere


@functools.cache
def scorer(model: Classifier, views: int, sharding: NamedSharding) -> Any:
    """score(variables, inputs): probabilities [N, classes], which every process can read."""
    score = jax.shard_map(
        functools.partial(probabilities, model, views),
        mesh=sharding.mesh,
        in_specs=(jax.P(), sharding.spec),
        out_specs=sharding.spec,
        check_vma=False,
    )
    readable = everywhere(sharding) if jax.process_count() > 1 else None
    return jax.jit(score, out_shardings=readable, compiler_options=primitives.compiler_options())
