"""What a model is asked to tell. JAX is imported on use, since stored scores need none of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engine.data.labels.findings import PRESENT, UNKNOWN
from engine.evaluation.findings import EachFinding
from engine.evaluation.predictions import Decision

if TYPE_CHECKING:
    from jax import Array

    # A user's, of logits and wanted probabilities [N, classes], given the shape for each example.
    Loss = Callable[[Array, Array, tuple[int, ...]], Array]


@dataclass(frozen=True)
class OneClass:
    """Each example is of one of several classes. Labels are int32 [N], positions in `classes`."""

    classes: tuple[str, ...]

    task = "one class"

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

    def loss(
        self, logits: Array, labels: Array, smoothing: float, own: Loss | None = None
    ) -> Array:
        """Cross-entropy [N], with the share `smoothing` of each label spread over all classes."""
        import jax
        import optax

        wanted = optax.smooth_labels(jax.nn.one_hot(labels, len(self.classes)), smoothing)
        return own(logits, wanted, ()) if own else optax.softmax_cross_entropy(logits, wanted)

    def evidence(self, logits: Array, target: int) -> Array:
        """How far one example's logits speak for a class."""
        return logits[target] - logits.mean()

    def correct(self, logits: Array, labels: Array) -> Array:
        """[N], from 0 to 1."""
        return logits.argmax(1) == labels

    def decision(self, positive: str = "", threshold: Any = None) -> Decision:
        return Decision(self.classes, positive, threshold)


@dataclass(frozen=True)
class Findings:
    """Each example has any number of findings. Labels are int32 [N, findings], -1 if unknown."""

    classes: tuple[str, ...]

    task = "findings"

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def logits(self, outputs: Array) -> Array:
        return outputs

    def probabilities(self, logits: Array) -> Array:
        import jax

        return jax.nn.sigmoid(logits)

    def loss(
        self, logits: Array, labels: Array, smoothing: float, own: Loss | None = None
    ) -> Array:
        """Binary cross-entropy [N], as a mean over findings to which unknown ones add nothing."""
        import jax.numpy as jnp
        import optax

        wanted = (labels == PRESENT) * (1 - smoothing) + smoothing / 2
        usual = optax.sigmoid_binary_cross_entropy
        losses = own(logits, wanted, (self.outputs,)) if own else usual(logits, wanted)
        return jnp.where(labels == UNKNOWN, 0, losses).mean(1)

    def evidence(self, logits: Array, target: int) -> Array:
        return logits[target]

    def correct(self, logits: Array, labels: Array) -> Array:
        return ((logits >= 0) == labels).sum(1) / (labels != UNKNOWN).sum(1)

    def decision(self, positive: str = "", threshold: Any = None) -> Decision:
        return EachFinding(self.classes, positive, threshold)


Targets = OneClass | Findings
KINDS: dict[str, type[Targets]] = {OneClass.task: OneClass, Findings.task: Findings}
