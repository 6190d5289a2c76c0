"""When training ends, where its pictures lie in the network's features."""

import jax
import numpy as np

from engine.data import stores
from engine.data.feeds.feeds import Feed, place
from engine.evaluation.familiarity import BEYOND, Familiar, ellipsoid, looks
from engine.models.classifier import Variables
from engine.training import scoring
from engine.training.trainee import Trainee

_LEAST, _MOST_TRAINED, _MOST_HELD_OUT = 256, 1024, 512
_PER_FEATURE = 4  # pictures


def fitted(trainee: Trainee, variables: Variables, pictures: stores.Store) -> Familiar | None:
    """With the program that validation compiled. `variables` are on its devices."""
    model, sharding = trainee.step.model, trainee.validation.sharding
    if not model.preprocessing.described:
        return None
    score, size = scoring.scorer(model, 1, sharding), trainee.validation.blank.inputs.shape[0]

    def sample(feed: Feed, most: int) -> list[np.ndarray]:
        rows = np.sort(np.random.default_rng(0).permutation(feed.examples.inputs)[:most])
        batches = []
        for batch in np.resize(rows, (-(-len(rows) // size), size)):
            _, features = score(variables, place(stores.read(feed.store, batch), sharding))
            batches.append((looks(stores.read(pictures, batch)), jax.device_get(features)))
        return [np.concatenate(space)[: len(rows)] for space in zip(*batches, strict=True)]

    width = score.eval_shape(variables, trainee.validation.blank.inputs)[1].shape[1]
    most = int(np.clip(_PER_FEATURE * width, _LEAST, _MOST_TRAINED))
    both = sample(trainee.training, most), sample(trainee.validation, min(most, _MOST_HELD_OUT))
    by_looks, by_features = map(ellipsoid, *both, BEYOND)
    return Familiar(*by_looks, *by_features)
