"""The compiled scoring step. It is apart from training, so that prediction imports less."""

import functools
from typing import Any

import jax
from jax.sharding import NamedSharding

from engine.models import kernels
from engine.models.classifier import Classifier, Variables
from engine.models.layers import Mode
from engine.training import devices


def batch_size(model: Classifier, sharding: NamedSharding) -> int:
    """Inputs that these devices score at once. The scorer takes fewer, or any multiple."""
    return model.preprocessing.scoring_batch(kernels.for_devices(sharding)) * sharding.mesh.size


@functools.cache
def scorer(model: Classifier, views: int, sharding: NamedSharding) -> Any:
    """score(variables, inputs): probabilities [N, classes], which every process can read."""

    def in_batches(on: kernels.Kernels, variables: Variables, inputs: jax.Array) -> jax.Array:
        score = functools.partial(model.probabilities, variables, views=views, mode=Mode(on))
        size = model.preprocessing.scoring_batch(on)
        if len(inputs) <= size:
            return score(inputs)
        scores = jax.lax.map(score, inputs.reshape(-1, size, *inputs.shape[1:]))
        return scores.reshape(len(inputs), -1)

    readable = devices.everywhere(sharding) if jax.process_count() > 1 else None
    return devices.compiled(in_batches, sharding, sharding.spec, out_shardings=readable)
