"""The plain ResNets of timm and torchvision."""

from dataclasses import dataclass

import flax.linen as nn
from jax import Array

from engine.models import layers

DEPTHS = {
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
}
BASIC = ("resnet18", "resnet34")  # two convolutions to a block, where the others have three


@dataclass(frozen=True)
class ResNet:
    variant: str
    stages: int = 5  # with the stem
    mean: layers.Colour = (0.485, 0.456, 0.406)
    deviation: layers.Colour = (0.229, 0.224, 0.225)

    def stage(self, number: int, x: Array, mode: layers.Mode) -> Array:
        def conv(x: Array, name: str, filters: int, size: int, stride: int = 1) -> Array:
            margins = ((size // 2, size // 2),) * 2
            x = layers.Conv(filters, size, stride, margins, name=name.format("conv"))(x, mode)
            return layers.Norm(name=name.format("bn"))(x, mode)

        if number == 0:
            x = layers.standardised(x, self.mean, self.deviation)
            return nn.relu(mode.kernels.overlapping_max_pool(conv(x, "stage0_{}1", 64, 7, 2)))
        width = 32 << number
        for block in range(DEPTHS[self.variant][number - 1]):
            name, stride = f"stage{number}_{block}_{{}}", 2 if number > 1 and block == 0 else 1
            if self.variant in BASIC:
                y = nn.relu(conv(x, name + "1", width, 3, stride))
                y = conv(y, name + "2", width, 3)
            else:
                y = nn.relu(conv(x, name + "1", width, 1))
                y = nn.relu(conv(y, name + "2", width, 3, stride))
                y = conv(y, name + "3", 4 * width, 1)
            if y.shape != x.shape:
                x = conv(x, name + "_shortcut", y.shape[3], 1, stride)
            x = nn.relu(x + y)
        return layers.FeatureMap()(x) if number == self.stages - 1 else x


def average(x: Array) -> Array:
    return x.mean((1, 2))
