"""Our networks: a backbone of stages and a head. `adapter.Adapted` answers the same questions."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from engine.errors import UserError, suggestion
from engine.models import attention, layers
from engine.models.blueprints import BLUEPRINTS
from engine.models.jet import Jet, whole_centre_and_peak
from engine.models.resnet import DEPTHS, ResNet, average
from engine.models.sequential import GLOROT, Sequential
from engine.models.vit import ViT

MODELS = ("jet", *DEPTHS, *BLUEPRINTS, *attention.MODELS)
WITH_SPOTS = ("jet", *DEPTHS)  # whose heads pool a feature map
LOCAL = "local"
_BIAS_GAIN = 10  # so that a short run reaches the odds of a rare class


class Backbone(Protocol):
    @property
    def stages(self) -> int: ...

    def stage(self, number: int, x: Array, mode: layers.Mode) -> Array:
        """Makes and applies the layers of one stage, which is the unit of freezing."""


class ScaledDense(nn.Module):
    """Standardises its features first, by values that `frozen` fits before training."""

    outputs: int
    kernel_init: nn.initializers.Initializer

    @nn.compact
    def __call__(self, x: Array) -> Array:
        mean = self.variable(layers.FITTED, "mean", jnp.zeros, x.shape[1]).value
        gain = self.variable(layers.FITTED, "gain", jnp.ones, x.shape[1]).value
        kernel = self.param("kernel", self.kernel_init, (x.shape[1], self.outputs))
        bias = self.param("bias", nn.initializers.zeros, (self.outputs,))
        return ((x - mean[None]) * gain[None]) @ kernel + _BIAS_GAIN * bias[None]


@dataclass(frozen=True)
class Head:
    """Pools a backbone's features, and scores them with the dense layer called `output`."""

    outputs: int  # 0 gives the pooled features themselves
    pool: Callable[[Array], Array] | None = None
    # Zeros, so that a new head does not disturb pretrained weights with random gradients.
    kernel_init: nn.initializers.Initializer = nn.initializers.zeros
    scaled: bool = False
    output = "output"

    def __call__(self, x: Array, owner: nn.Module) -> Array:
        """If `owner` is asked for LOCAL, it gets [N, 1 + spots, outputs]: the whole, then each."""
        pooled = self.pool(x) if self.pool else x
        if not self.outputs:
            return pooled
        kind = ScaledDense if self.scaled else nn.Dense
        dense = kind(self.outputs, kernel_init=self.kernel_init, name=self.output)
        if self.pool and owner.is_mutable_collection(LOCAL) and not owner.is_initializing():
            spots = self.pool(x.reshape(-1, 1, 1, x.shape[3])).reshape(len(x), -1, pooled.shape[1])
            outputs = dense(jnp.concatenate([pooled[:, None], spots], 1))  # in one launch
            owner.sow(LOCAL, LOCAL, outputs)
            return outputs[:, 0]
        return dense(pooled)


class Network(nn.Module):
    backbone: Backbone
    head: Head
    cut: int | None = None  # ends after this many stages, with no head
    first: int = 0  # the stage that the inputs are for
    has_features = True

    @nn.compact
    def __call__(self, x: Array, mode: layers.Mode) -> Array:
        def stage(network: Network, x: Array, number: int) -> Array:
            frozen = max(mode.frozen - number, 0)
            return network.backbone.stage(number, x, mode._replace(frozen=frozen))

        for number in range(self.backbone.stages)[self.first : self.cut]:
            run = functools.partial(stage, number=number)
            x = (nn.remat(run) if mode.remat else run)(self, x)
        x = jax.tree.leaves(x)[0]  # a stage may hand on more than its output
        return self.head(x, self) if self.cut is None else x.reshape(x.shape[0], -1)

    @property
    def output(self) -> str:
        """The layer that belongs to the targets, and so is replaced when they change."""
        return self.head.output

    def headless(self) -> "Network":
        return self.clone(head=replace(self.head, outputs=0))

    def head_alone(self) -> "Network":
        """For the features that `headless` gives."""
        return self.clone(head=replace(self.head, pool=None), first=self.backbone.stages)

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
    pooling: str = "auto"

    def network(self, outputs: int, published: ViT | ResNet | None = None) -> Network:
        """`published` is the backbone that pretrained weights were made for."""
        if isinstance(published, ViT):
            if self.stages != 4:
                raise UserError("--stages does not cut a ViT. Use --freeze to train less of it.")
            pooling = "cls" if self.pooling == "auto" else self.pooling
            head = Head(outputs, scaled=pooling == "depths")
            return Network(replace(published, pooling=pooling), head)
        if self.model == "vit":
            raise UserError("A ViT needs weights, such as --pretrained=hf:facebook/dinov2-small.")
        if self.model in attention.MODELS:
            return Network(
                attention.Attention(self.width, self.model == "attention"), Head(outputs)
            )
        if self.pooling not in ("auto", "mean" if self.model in DEPTHS else "auto"):
            raise UserError(f"--pooling={self.pooling} is for a ViT, and this is {self.model}.")
        if self.model == "jet":
            return Network(Jet(self.width, self.stages), Head(outputs, whole_centre_and_peak))
        if self.model in DEPTHS:
            whole = published or ResNet(self.model)
            return Network(replace(whole, stages=1 + self.stages), Head(outputs, average))
        if self.model not in MODELS:
            raise UserError(f"There is no model {self.model}. {suggestion(self.model, MODELS)}")
        # The reference's table network has two softmax outputs where the others have one logit.
        outputs = max(outputs, 2) if self.model == "mlp" else outputs
        return Network(Sequential(BLUEPRINTS[self.model]), Head(outputs, kernel_init=GLOROT))
