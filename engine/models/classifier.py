"""A network with everything that must travel with it: input scaling, cropping and views."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from engine.config import Config
from engine.errors import UserError, suggestion
from engine.models import blueprints, jet, layers, resnet, sequential

Variables = dict[str, Any]
Builder = Callable[[Config, int], nn.Module]
MODELS = ("jet", *resnet.DEPTHS, *blueprints.BLUEPRINTS)


def built_in(config: Config, outputs: int) -> nn.Module:
    if config.model == "jet":
        return jet.Jet(config.width, config.stages, outputs)
    if config.model in resnet.DEPTHS:
        return resnet.ResNet(config.model, config.stages, outputs)
    if config.model not in blueprints.BLUEPRINTS:
        raise UserError(f"There is no model {config.model}. {suggestion(config.model, MODELS)}")
    # The reference's table network has two softmax outputs where the others have one logit.
    outputs = max(outputs, 2) if config.model == "mlp" else outputs
    return sequential.Sequential(blueprints.BLUEPRINTS[config.model], outputs)


class Classifier(nn.Module):
    """Pixels from 0 to 255 [N, H, W, C], or rows [N, F], to float32 logits [N, classes]."""

    network: nn.Module
    crop: int = 0
    normalise_stain: bool = False
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = x.astype(jnp.float32)
        if x.ndim == 2:
            fitted = self.variable(layers.FITTED, "scaling", _fit_scaling, x).value
            x = (x - fitted["mean"][None]) * fitted["gain"][None]
        else:
            if self.crop:
                margin = (x.shape[1] - self.crop) // 2
                x = x[:, margin : margin + self.crop, margin : margin + self.crop]
            x = (self._stain_matched(x) if self.normalise_stain else x) * (1 / 255)
            x = x.astype(self.dtype)
        logits = self.network(x, train).astype(jnp.float32)
        return jnp.pad(logits, ((0, 0), (1, 0))) if logits.shape[1] == 1 else logits

    def _stain_matched(self, x: Array) -> Array:
        """Scales each colour's optical density so that tissue has the training data's mean."""
        density = jnp.log(256 / (x + 1))
        tissue = (density.max(3, keepdims=True) > 0.15) + 1e-6
        own = (density * tissue).sum((1, 2), keepdims=True) / tissue.sum((1, 2), keepdims=True)
        target = self.variable(layers.FITTED, "stain", lambda: own.mean(0, keepdims=True)).value
        return 256 * jnp.exp(-density * jnp.clip(target / (own + 1e-6), 1 / 3, 3)) - 1


def _fit_scaling(rows: Array) -> dict[str, Array]:
    """A feature that is constant in training gets a gain of 0, and so is never used."""
    varies = rows.max(0) > rows.min(0)
    return {"mean": rows.mean(0), "gain": jnp.where(varies, 1 / rows.std(0), 0)}


def build(config: Config, classes: int, dtype: str, builder: Builder | None = None) -> Classifier:
    network = (builder or built_in)(config, 1 if classes == 2 else classes)
    return Classifier(network, config.crop, config.normalise_stain, dtype)


def _view(images: Array, number: int) -> Array:
    """Of [N, H, W, C]. Bit 1 mirrors left and right, bit 2 top and bottom; bit 4 transposes."""
    images = images[:, :: -1 if number & 2 else 1, :: -1 if number & 1 else 1]
    return images.swapaxes(1, 2) if number & 4 else images


def probabilities(model: Classifier, views: int, variables: Variables, x: Array) -> Array:
    """float32 [N, classes], averaged over the first `views` flips and turns."""

    def score(inputs: Array) -> Array:
        return jax.nn.softmax(jnp.asarray(model.apply(variables, inputs, False)))

    if views == 1 or x.ndim == 2:
        return score(x)
    # A loop compiles the network once, and keeps the activations as small as for one view.
    return jax.lax.map(score, jnp.stack([_view(x, n) for n in range(views)])).mean(0)
