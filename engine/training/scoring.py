"""The compiled scoring step. It is apart from training, so that prediction imports less."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from engine import parallel
from engine.evaluation.calibration import Calibration
from engine.evaluation.familiarity import Familiar
from engine.models import kernels
from engine.models.classifier import Classifier, Variables
from engine.models.layers import Mode
from engine.training import devices


def batch_size(model: Classifier, sharding: NamedSharding) -> int:
    """Inputs that these devices score at once. The scorer takes fewer, or any multiple."""
    return model.preprocessing.scoring_batch(kernels.for_devices(sharding)) * sharding.mesh.size


@functools.cache
def scorer(model: Classifier, views: int, sharding: NamedSharding) -> Any:
    """score(variables, inputs): scores [N, classes] and features, which every process can read."""

    def in_batches(on: kernels.Kernels, variables: Variables, inputs: jax.Array) -> Any:
        score = functools.partial(model.described, variables, views=views, mode=Mode(on))
        size = model.preprocessing.scoring_batch(on)
        if len(inputs) <= size:
            return score(inputs)
        scores = jax.lax.map(score, inputs.reshape(-1, size, *inputs.shape[1:]))
        return jax.tree.map(lambda own: jax.lax.collapse(own, 0, 2), scores)

    readable = devices.everywhere(sharding) if jax.process_count() > 1 else None
    identity = model.built_in and (model, views)
    return devices.compiled(
        in_batches, sharding, sharding.spec, model.deterministic, identity, out_shardings=readable
    )


@dataclass(frozen=True)
class Scorer:
    """Trained networks of one design, whose probabilities are averaged and then calibrated."""

    model: Classifier
    members: Sequence[Variables]
    views: int
    calibration: Calibration = field(default_factory=Calibration)
    familiar: Sequence[Familiar] = ()  # for each member, or for none
    _placed: dict[NamedSharding, Any] = field(default_factory=dict, init=False)

    def __call__(self, chunks: Iterable[np.ndarray], most: int) -> np.ndarray:
        """[N, classes] for inputs that arrive in chunks of any size, `most` of them at most."""
        return self.marked(chunks, most)[0]

    def marked(self, chunks: Iterable[np.ndarray], most: int) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities, and whether each input is unfamiliar to the members on average."""
        in_float64, width = (
            self.model.targets.decision().in_float64,
            len(self.model.targets.classes),
        )
        means, marks = [np.empty((0, width))], [np.empty(0, bool)]
        for scores, distances in self._batches(chunks, most):
            means.append(np.mean(list(map(in_float64, scores)), 0))
            marks.append(sum(distances, np.zeros(len(means[-1]))) > len(distances))
        return self.calibration(np.concatenate(means)), np.concatenate(marks)

    def among(self, numbers: Sequence[int]) -> "Scorer":
        familiar = [self.familiar[n] for n in numbers if self.familiar]
        return replace(self, members=[self.members[n] for n in numbers], familiar=familiar)

    def outputs(self, chunks: Iterable[np.ndarray], most: int) -> Iterator[list[np.ndarray]]:
        """Each member's scores, batch by batch."""
        return (scores for scores, _ in self._batches(chunks, most))

    def _batches(self, chunks: Iterable[np.ndarray], most: int) -> Iterator[Any]:
        # Three sizes in all, so that three compiled programs serve every request.
        sharding = devices.by_lane(1 if most <= 4 else jax.device_count())
        size = 1 if most <= 4 else batch_size(self.model, sharding)
        size *= devices.batches_per_call(most // size)
        score = scorer(self.model, self.views, sharding)
        if sharding not in self._placed:
            both = self.members, self.familiar
            self._placed[sharding] = jax.device_put(both, devices.everywhere(sharding))
        members, familiar = self._placed[sharding]
        # For a few pictures, NumPy has finished before JAX has traced.
        familiar, far = (self.familiar, _on_host) if size == 1 else (familiar, _distances)

        def queued() -> Iterator[tuple[Any, int]]:
            for batch, real in _rebatched(chunks, size):
                placed = jax.device_put(batch, sharding)
                scores, features = zip(*(score(own, placed) for own in members), strict=True)
                pairs = zip(familiar, features, strict=False)
                yield (scores, [far(known, placed, own) for known, own in pairs]), real

        for by_member, real in parallel.ahead(queued(), 3):  # so that the devices never wait
            yield [[np.asarray(own)[:real] for own in kind] for kind in by_member]


@jax.jit
def _distances(familiar: Familiar, pixels: jax.Array, features: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return familiar.distances(pixels, features)


def _on_host(familiar: Familiar, pixels: jax.Array, features: jax.Array) -> np.ndarray:
    return familiar.distances(*jax.device_get((pixels, features)))


def _rebatched(chunks: Iterable[np.ndarray], size: int) -> Iterator[tuple[np.ndarray, int]]:
    """Batches of exactly `size`, each with the number of its inputs that are not padding."""
    left: list[np.ndarray] = []
    for chunk in chunks:
        while len(chunk):
            room = size - sum(map(len, left))
            left.append(chunk[:room])
            chunk = chunk[room:]
            if len(left[-1]) == room:
                yield left[0] if len(left) == 1 else np.concatenate(left), size
                left = []
    if real := sum(map(len, left)):
        padding = np.zeros((size - real, *left[0].shape[1:]), left[0].dtype)
        yield np.concatenate([*left, padding]), real
