"""The groups of a batch that BatchNorm takes its statistics over, as one device sees them."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from engine.data.feeds.lanes import Seating
from engine.models.kernels import Kernels
from engine.models.kernels.norms import by_group


@dataclass(frozen=True)
class Groups:
    seating: Seating
    axis: str | None = None  # of the devices that share the batch

    @property
    def lanes(self) -> Array:
        """int32 [N]: the lane in each of this device's places, and -1 in an empty one."""
        return jnp.asarray(self.seating.lane_at().reshape(self.seating.devices, -1))[self._device]

    @property
    def _device(self) -> Array | int:
        return lax.axis_index(self.axis) if self.seating.devices > 1 and self.axis else 0

    def moments(self, on: Kernels, x: Array) -> Array:
        """float32 [2, this device's groups, C]: the means of [N, ..., C] and of its square."""
        seating, values = self.seating, x.astype(jnp.float32)
        if seating.span > 1 and seating.padded:
            values = jnp.where(lax.broadcast_in_dim(self.lanes >= 0, x.shape, [0]), values, 0)
        count = math.prod(x.shape[:-1]) // seating.places * (seating.lanes // seating.groups)
        sums = on.sum_and_squares(by_group(values, seating.groups_per_device))
        parts = on.settled(jnp.stack(sums) / count)
        if seating.span == 1:
            return parts
        own = jnp.minimum(self._device // seating.span, seating.groups - 1)
        return lax.psum(jnp.zeros((seating.groups, *parts.shape)).at[own].set(parts), self.axis)[
            own
        ]

    def share(self, values: Array) -> Array:
        """[C] from [this device's groups, C]. The step adds up the shares of several groups."""
        seating = self.seating
        if seating.groups == 1:
            return values[0]
        if seating.padded or seating.span > 1:
            real = (self.lanes >= 0).reshape(len(values), -1).sum(1, keepdims=True)
            return (values * real).sum(0) / seating.lanes
        return values.sum(0) / seating.groups
