"""What a model is asked to tell. JAX is imported on use, since stored scores need none of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from engine.evaluation.predictions import Decision

if TYPE_CHECKING:
    from jax import Array


@dataclass(frozen=True)
class OneClass:
    """Each example is of one of several classes. Labels are int32 [N], positions in `classes`."""

    classes: tuple[str, ...]

    @property
    def outputs(self) -> int:
        """One number is enough to tell two classes apart."""
        return 1 if len(self.classes) == 2 else len(self.classes)

    def logits(self, outputs: Array) -> Array:
        """[N, classes] from a network's [N, outputs], or from one output for each class."""
        import jax.numpy as jnp

        return jnp.pad(outputs, ((0, 0), (1, 0))) if outputs.shape[1] == 1 else outputs

    def probabilities(self, logits: Array) -> Array:
        import jax

        return jax.nn.softmax(logits)

    def loss(self, logits: Array, labels: Array, smoothing: float) -> Array:
        """Cross-entropy [N], with the share `smoothing` of each label spread over all classes."""
        import jax
        import optax

        wanted = optax.smooth_labels(jax.nn.one_hot(labels, len(self.classes)), smoothing)
        return optax.softmax_cross_entropy(logits, wanted)

    def correct(self, logits: Array, labels: Array) -> Array:
        """[N], from 0 to 1."""
        return logits.argmax(1) == labels

    def decision(self, positive: str, threshold: float | None = None) -> Decision:
        return Decision(self.classes, positive, threshold)


Targets = OneClass
