"""Our networks: a backbone of stages and a head. `adapter.Adapted` answers the same questions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import flax.linen as nn
from jax import Array

from engine.errors import UserError, suggestion
from engine.models import layers
from engine.models.blueprints import BLUEPRINTS
from engine.models.jet import Jet, whole_centre_and_peak
from engine.models.resnet import DEPTHS, ResNet, average
from engine.models.sequential import GLOROT, Sequential

MODELS = ("jet", *DEPTHS, *BLUEPRINTS)


class Backbone(Protocol):
    @property
    def stages(self) -> int: ...

    def stage(self, number: int, x: Array, mode: layers.Mode) -> Array:
        """Makes and applies the layers of one stage, which is the unit of freezing."""


@dataclass(frozen=True)
class Head:
    """Pools a backbone's features, and scores them with the dense layer called `output`."""

    outputs: int
    pool: Callable[[Array], Array] | None = None
    # Zeros, so that a new head does not disturb pretrained weights with random gradients.
    kernel_init: nn.initializers.Initializer = nn.initializers.zeros
    output = "output"

    def __call__(self, x: Array) -> Array:
        dense = nn.Dense(self.outputs, kernel_init=self.kernel_init, name=self.output)
        return dense(self.pool(x) if self.pool else x)


class Network(nn.Module):
    backbone: Backbone
    head: Head
    cut: int | None = None  # ends after this many stages, with no head

    @nn.compact
    def __call__(self, x: Array, mode: layers.Mode) -> Array:
        for number in range(self.backbone.stages)[: self.cut]:
            x = self.backbone.stage(number, x, mode._replace(frozen=max(mode.frozen - number, 0)))
        return self.head(x) if self.cut is None else x.reshape(x.shape[0], -1)

    @property
    def output(self) -> str:
        """The layer that belongs to the targets, and so is replaced when they change."""
        return self.head.output

    def is_hidden(self, path: tuple[str, ...]) -> bool:
        return path[0] != self.output

    def layers_of(self, stages: int, traced: Callable[["Network"], list[str]]) -> list[str]:
        """Those of the leading `stages`. `traced` gives the layers with weights of any network."""
        return traced(self.clone(cut=stages))

    def feature_map(self, spatial: dict[str, nn.Module]) -> str:
        """Which of the layers with rows and columns Grad-CAM is taken at."""
        return next(name for name, x in spatial.items() if isinstance(x, layers.FeatureMap))


@dataclass(frozen=True)
class Architecture:
    model: str
    width: int
    stages: int

    def network(self, outputs: int) -> Network:
        if self.model == "jet":
            return Network(Jet(self.width, self.stages), Head(outputs, whole_centre_and_peak))
        if self.model in DEPTHS:
            return Network(ResNet(self.model, 1 + self.stages), Head(outputs, average))
        if self.model not in MODELS:
            raise UserError(f"There is no model {self.model}. {suggestion(self.model, MODELS)}")
        # The reference's table network has two softmax outputs where the others have one logit.
        outputs = max(outputs, 2) if self.model == "mlp" else outputs
        return Network(Sequential(BLUEPRINTS[self.model]), Head(outputs, kernel_init=GLOROT))
