"""The compiled scoring step. It is apart from training, so that prediction imports less."""

import functools
from typing import Any

import jax
from jax.sharding import NamedSharding

from engine.models import primitives
from engine.models.classifier import Classifier, Variables, probabilities
from engine.training import devices


@functools.cache
def scorer(model: Classifier, views: int, sharding: NamedSharding) -> Any:
    """score(variables, inputs): probabilities [N, classes], which every process can read."""

    def in_batches(variables: Variables, inputs: jax.Array) -> jax.Array:
        score = functools.partial(probabilities, model, views, variables)
        size = devices.scoring_batch(inputs.shape[1:])
        if len(inputs) <= size:
            return score(inputs)
        scores = jax.lax.map(score, inputs.reshape(-1, size, *inputs.shape[1:]))
        return scores.reshape(len(inputs), -1)

    score = jax.shard_map(
        in_batches,
        mesh=sharding.mesh,
        in_specs=(jax.P(), sharding.spec),
        out_specs=sharding.spec,
        check_vma=False,
    )
    readable = devices.everywhere(sharding) if jax.process_count() > 1 else None
    return jax.jit(score, out_shardings=readable, compiler_options=primitives.compiler_options())
