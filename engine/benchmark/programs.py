"""The programs of a run at PCam's full size, from its settings alone, for any devices."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from engine import assembly
from engine.config import Config
from engine.data.feeds.lanes import Batch, Lanes, Seating
from engine.targets import OneClass
from engine.training import devices, dispatch, scoring, sizes
from engine.training.step import Learning, Step

EXAMPLES = 176_020  # that are trained on, of Kaggle's 220,025


@dataclass
class Programs:
    config: Config
    sharding: NamedSharding
    examples: int = EXAMPLES  # on the devices

    def __post_init__(self) -> None:
        suited = sizes.suited(EXAMPLES, self.config.optimizer)
        config = self.config.replace(**{n: getattr(self.config, n) or suited[n] for n in suited})
        model = assembly.classifier(config, assembly.inputs(config), OneClass(("0", "1")))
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
        model = self.step.model
        inputs = self._blank(scoring.batch_size(model, self.sharding)).inputs
        program = scoring.scorer(model, self.config.views, self.sharding)
        return program, self._state.variables, inputs
