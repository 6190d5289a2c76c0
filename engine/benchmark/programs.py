"""The programs of a run at PCam's full size, from its settings alone, for any devices."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from engine import assembly
from engine.config import Config
from engine.data.feeds.lanes import Batch, Lanes, Seating
from engine.models.pretrained.origin import Origin
from engine.models.resnet import ResNet
from engine.models.vit import ViT
from engine.targets import OneClass
from engine.training import devices, dispatch, scoring, sizes
from engine.training.step import Learning, Step

EXAMPLES = 176_020  # that are trained on, of Kaggle's 220,025
_REST = (False, True, 1e-6, ResNet.mean, ResNet.deviation)
_TRANSFORMERS = {  # patch, grid, antialias, registers, width, depth, heads, hidden
    "dinov2-small": ViT(14, 37, False, 0, 384, 12, 6, 1536, *_REST),
    "vit-large": ViT(16, 14, True, 0, 1024, 24, 16, 4096, *_REST),
}


@dataclass
class Programs:
    config: Config
    sharding: NamedSharding
    examples: int = EXAMPLES  # on the devices
    transformer: str = ""  # one of _TRANSFORMERS, in place of published weights

    def __post_init__(self) -> None:
        suited = sizes.suited(EXAMPLES, self.config.optimizer)
        config = self.config.replace(**{n: getattr(self.config, n) or suited[n] for n in suited})
        vit = _TRANSFORMERS.get(self.transformer)
        origin, targets = vit and Origin("", "", 224, (), vit), OneClass(("0", "1"))
        model = assembly.classifier(config, assembly.inputs(config), targets, None, origin)
        self.config, self.step = config, Step(model, config.part(Learning))
        self.lanes = Lanes(self.examples, config.batch_size).in_groups(config.norm_group, 0)
        self.seating = Seating(config.batch_size, self.lanes.groups, self.sharding.mesh.size)
        shapes = jax.eval_shape(lambda own: self.step.first_state(own, 0, 0, 1), model.shapes())
        everywhere = devices.everywhere(self.sharding)
        self._state = jax.tree.map(lambda x: x.update(sharding=everywhere, weak_type=False), shapes)
        weights, depth = shapes.variables["params"], self.lanes.steps
        self.steps = dispatch.steps_per_dispatch(model, weights, self.seating, self.sharding, depth)

    def _blank(self, count: int) -> Batch:
        kinds = (self.step.model.preprocessing.shape, np.uint8), ((), np.int32), ((), np.float32)
        return Batch(
            *(jax.ShapeDtypeStruct((count, *x), kind, sharding=self.sharding) for x, kind in kinds)
        )

    def train(self) -> tuple[Any, Any, Any]:
        """The dispatch of a resident feed, and the likenesses of its two arguments."""
        seating, blank = self.seating, self._blank(self.seating.devices * self.seating.places)
        program, work = dispatch.program(
            self.step, seating, self.sharding, self.steps, blank, self.lanes.steps
        )
        return program, self._state, work

    def score(self) -> tuple[Any, Any, Any]:
        """A transformer's is that of `embed`."""
        model = self.step.model.headless() if self.transformer else self.step.model
        inputs = self._blank(scoring.batch_size(model, self.sharding)).inputs
        program = scoring.scorer(model, self.config.views, self.sharding)
        return program, self._state.variables, inputs
