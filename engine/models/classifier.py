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
_MOST_FEATURES = 1024  # that describe an input, since their covariance is kept
_TAKEN = "taken"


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

    @property
    def built_in(self) -> bool:
        """Whether its repr says all about it. A user's model may call any code."""
        return isinstance(self.network, Network)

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
    def described(self, weights: Variables, x: Array, views: int, mode: Mode = SCORE) -> Any:
        """`scores`, and from the same pass what the output layer took in the first view, [N, D].

        D is 0 unless these are probabilities of pictures, from a layer called `output`.
        """
        nothing = jnp.zeros((len(x), 0))
        if self.raw or not self.preprocessing.described:
            return self.scores(weights, x, views, mode), nothing

        def keep(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            if args and context.module.path == ("network", self.network.output):
                context.module.sow(_TAKEN, _TAKEN, args[0], lambda _, last: last)
            return call(*args, **kwargs)

        def score(inputs: Array) -> tuple[Array, Array]:
            with nn.intercept_methods(keep):
                logits, sown = self.apply(weights, inputs, mode, mutable=_TAKEN)
            taken = [own for own in jax.tree.leaves(sown) if own.shape[:1] == x.shape[:1]]
            features = jnp.concatenate([nothing, *(own.reshape(len(x), -1) for own in taken)], 1)
            every = max(1, -(-features.shape[1] // _MOST_FEATURES))
            return self.targets.probabilities(logits), features[:, ::every]

        probabilities, features = self._by_view(score, x, views)
        return probabilities.mean(0), features[0]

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

        return self._by_view(score, x, views).mean(0)

    @nn.nowrap
    def _by_view(self, score: Any, x: Array, views: int) -> Any:
        seen = self.preprocessing.views(x, views)
        # A loop compiles the network once, and keeps the activations as small as for one view.
        if len(seen) > 1:
            return jax.lax.map(score, jnp.stack(seen))
        return jax.tree.map(lambda own: own[None], score(x))
