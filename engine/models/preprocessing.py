"""What a network is given, and how that is scaled. The scaling is fitted once and travels along."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from engine.errors import UserError
from engine.models.kernels.portable import Kernels
from engine.models.layers import FITTED

Reader = Callable[[np.ndarray], np.ndarray]  # from row numbers to inputs


@dataclass(frozen=True)
class Pictures:
    """Pixels from 0 to 255, [N, H, W, C]."""

    image_size: int
    channels: int
    crop: int
    normalise_stain: bool
    image_width: int = 0
    augmented = True
    described = True  # whether its features tell familiar inputs from others
    in_parts = False  # whether an input is only some of an example's tiles
    tiny = False  # whether a step costs less than its dispatch, or than sharing it among devices

    @property
    def shape(self) -> tuple[int, ...]:
        return self.image_size, self.image_width or self.image_size, self.channels

    def __call__(self, owner: nn.Module, x: Array, dtype: str) -> Array:
        if self.crop:
            margin = (x.shape[1] - self.crop) // 2
            x = x[:, margin : margin + self.crop, margin : margin + self.crop]
        return ((_stain_matched(owner, x) if self.normalise_stain else x) * (1 / 255)).astype(dtype)

    def sample(self, read: Reader, rows: np.ndarray) -> np.ndarray:
        """Of the training `rows`, enough to fit whitening and stains on."""
        return read(rows[np.linspace(0, len(rows) - 1, 256).astype(int)])

    def views(self, x: Array, count: int) -> list[Array]:
        """Bit 1 of a view's number mirrors left and right, 2 top and bottom; 4 transposes."""
        mirrored = [x[:, :: -1 if n & 2 else 1, :: -1 if n & 1 else 1] for n in range(count)]
        return [view.swapaxes(1, 2) if n & 4 else view for n, view in enumerate(mirrored)]

    def scoring_batch(self, kernels: Kernels) -> int:
        """Inputs that one device scores at once."""
        return max(1, kernels.scoring_pixels // (self.shape[0] * self.shape[1]))


def _stain_matched(owner: nn.Module, x: Array) -> Array:
    """Scales each colour's optical density so that tissue has the training data's mean."""
    density = jnp.log(256 / (x + 1))
    tissue = (density.max(3, keepdims=True) > 0.15) + 1e-6
    own = (density * tissue).sum((1, 2), keepdims=True) / tissue.sum((1, 2), keepdims=True)
    target = owner.variable(FITTED, "stain", lambda: own.mean(0, keepdims=True)).value
    return 256 * jnp.exp(-density * jnp.clip(target / (own + 1e-6), 1 / 3, 3)) - 1


@dataclass(frozen=True)
class Rows:
    """Numbers, [N, features]. They stay float32 on any device."""

    features: int
    drop_features: int = field(default=0, compare=False)  # no compiled program depends on it
    augmented = described = in_parts = False
    tiny = True

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.features,)

    def __call__(self, owner: nn.Module, x: Array, dtype: str) -> Array:
        fitted = owner.variable(FITTED, "scaling", _fit_scaling, x).value
        return (x - fitted["mean"][None]) * fitted["gain"][None]

    def sample(self, read: Reader, rows: np.ndarray) -> np.ndarray:
        if self.drop_features >= self.features:
            raise UserError(f"--drop_features must be less than the {self.features} features.")
        return np.where(np.arange(self.features) < self.drop_features, 0, read(rows))

    def views(self, x: Array, count: int) -> list[Array]:
        return [x]

    def scoring_batch(self, kernels: Kernels) -> int:
        return 256


def _fit_scaling(rows: Array) -> dict[str, Array]:
    """A feature that is constant in training gets a gain of 0, and so is never used."""
    varies = rows.max(0) > rows.min(0)
    return {"mean": rows.mean(0), "gain": jnp.where(varies, 1 / rows.std(0), 0)}


@dataclass(frozen=True)
class Bag:
    """Rows of `BagParts`, [N, tiles, features + 1]."""

    shape: tuple[int, ...]
    augmented = described = False
    in_parts = True

    @property
    def tiny(self) -> bool:
        return math.prod(self.shape) <= 2**16

    def __call__(self, owner: nn.Module, x: Array, dtype: str) -> Array:
        tiles, real = x[..., :-1], x[..., -1:]
        fitted = owner.variable(FITTED, "scaling", _fit_gentle_scaling, tiles[:, 0]).value
        scaled = (tiles - fitted["mean"][None, None]) * fitted["gain"][None, None]
        return jnp.concatenate([scaled * real, real], 2).astype(dtype)

    def sample(self, read: Reader, rows: np.ndarray) -> np.ndarray:
        parts = (read(row[None])[0] for row in rows[:: 1 + len(rows) // 256])
        tiles = (part[part[:, -1] > 0] for part in parts)
        return np.resize(
            np.concatenate([t[:: 1 + len(t) // 32] for t in tiles]), (8192, 1, self.shape[1])
        )

    def views(self, x: Array, count: int) -> list[Array]:
        return [x]

    def scoring_batch(self, kernels: Kernels) -> int:
        return max(1, 512 // self.shape[0])


def _fit_gentle_scaling(tiles: Array) -> dict[str, Array]:
    """A feature that hardly varied in the sample must not become huge when it does."""
    variance = tiles.var(0)
    floored = variance + 0.01 * jnp.median(variance)
    return {"mean": tiles.mean(0), "gain": jnp.where(variance > 0, floored**-0.5, 0)}


@dataclass(frozen=True)
class Embedded:
    """A frozen backbone's features of each view of a picture, [N, views, features]."""

    shape: tuple[int, ...]
    augmented = in_parts = tiny = False
    described = True

    def __call__(self, owner: nn.Module, x: Array, dtype: str) -> Array:
        return x[:, 0]

    def sample(self, read: Reader, rows: np.ndarray) -> np.ndarray:
        return read(rows[:1])

    def views(self, x: Array, count: int) -> list[Array]:
        return [x[:, view, None] for view in range(count)]

    def scoring_batch(self, kernels: Kernels) -> int:
        return 256


Preprocessing = Pictures | Rows | Bag | Embedded
