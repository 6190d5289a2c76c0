"""A whole model: preprocessing, a network, and the targets that its outputs stand for."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from engine.models import attention
from engine.models.adapter import Adapted
from engine.models.layers import SCORE, Mode
from engine.models.network import Network
from engine.models.preprocessing import Embedded, Preprocessing
from engine.targets import Targets

Variables = dict[str, Any]


class Classifier(nn.Module):
    """Inputs [N, ...] to float32 logits [N, classes]. Equal models share compiled programs."""

    preprocessing: Preprocessing
    network: Network | Adapted
    targets: Targets
    dtype: str = "float32"
    deterministic: bool = False  # whether its programs must give the same bits every time
    raw: bool = False  # gives the network's own outputs

    @nn.compact
    def __call__(self, x: Array, mode: Mode = SCORE) -> Array:
        x = self.preprocessing(self, x.astype(jnp.float32), self.dtype)
        outputs = self.network(x, mode).astype(jnp.float32)
        return outputs if self.raw else self.targets.logits(outputs)

    @nn.nowrap
    def headless(self) -> "Classifier":
        """Gives the features [N, D] that the output layer takes."""
        assert isinstance(self.network, Network)
        return self.clone(network=self.network.headless(), raw=True)

    @nn.nowrap
    def head_alone(self, shape: tuple[int, ...]) -> "Classifier":
        assert isinstance(self.network, Network)
        return self.clone(preprocessing=Embedded(shape), network=self.network.head_alone())

    @nn.nowrap
    def scores(self, weights: Variables, x: Array, views: int, mode: Mode = SCORE) -> Array:
        """Probabilities, or features, or for the parts of bags what `bag_parts.pooled` takes."""
        if not (self.raw or self.preprocessing.in_parts):
            return self.probabilities(weights, x, views, mode)
        outputs, sown = self.apply(weights, x, mode, mutable=attention.SOWN)
        return jnp.column_stack([*jax.tree.leaves(sown), outputs])

    @nn.nowrap
    def shapes(self) -> Variables:
        """Of the variables, found without computing any."""
        blank = jax.ShapeDtypeStruct((1, *self.preprocessing.shape), jnp.float32)
        return jax.eval_shape(lambda x: dict(self.init(jax.random.key(0), x)), blank)

    @nn.nowrap
    def layers_of(self, stages: int) -> list[str]:
        """The names of the layers with weights in the leading `stages`."""
        return self.network.layers_of(
            stages, lambda network: list(self.clone(network=network).shapes()["params"]["network"])
        )

    @nn.nowrap
    def probabilities(self, weights: Variables, x: Array, views: int, mode: Mode = SCORE) -> Array:
        """float32 [N, classes], averaged over the first `views` flips and turns."""

        def score(inputs: Array) -> Array:
            return self.targets.probabilities(jnp.asarray(self.apply(weights, inputs, mode)))

        seen = self.preprocessing.views(x, views)
        # A loop compiles the network once, and keeps the activations as small as for one view.
        return jax.lax.map(score, jnp.stack(seen)).mean(0) if len(seen) > 1 else score(x)
