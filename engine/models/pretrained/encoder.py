"""A published network as a function from pixels to features."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from engine.models.classifier import Variables
from engine.models.kernels import PORTABLE, Kernels
from engine.models.layers import Mode
from engine.models.network import Architecture, Network
from engine.models.pretrained import origin
from engine.models.vit import ViT


@dataclass(frozen=True)
class Encoder:
    """Equal encoders share compiled programs."""

    origin: origin.Origin
    image_size: int
    network: Network
    dtype: str

    def __call__(self, weights: Variables, images: Array, on: Kernels = PORTABLE) -> Array:
        """uint8 [N, image_size, image_size, 3 or 1] to float32 [N, D]."""
        x = (images.astype(jnp.float32) * (1 / 255)).astype(self.dtype)
        return jnp.asarray(self.network.apply(weights, x, Mode(on)), jnp.float32)


def load(
    pretrained: str,
    image_size: int = 0,
    pooling: str = "auto",
    stated: origin.Stated | None = None,
    dtype: str = "float32",
) -> tuple[Encoder, Variables]:
    """An `image_size` of 0 is the one that the model is meant for."""
    found, weights = origin.read(pretrained, stated or origin.Stated())
    image_size = image_size or found.image_size
    if isinstance(found.backbone, ViT):
        found.backbone.require_whole_patches(image_size)
    network = Architecture(found.model, 0, 4, pooling).network(0, found.backbone)
    return Encoder(found, image_size, network, dtype), weights
