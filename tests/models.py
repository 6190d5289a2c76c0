"""Models built straight from settings, and pictures whose classes differ only in shape."""

import numpy as np
from samples import save

from engine.models.adapter import Adapted
from engine.models.classifier import Classifier
from engine.models.network import Architecture
from engine.models.preprocessing import Pictures
from engine.targets import OneClass

SHAPES = {
    "bars": np.ones((2, 8)),
    "blocks": np.ones((4, 4)),
    "rings": np.pad(np.zeros((3, 3)), 1, constant_values=1),
}


def classifier(config, classes=2, dtype="float32", module=None, preprocessing=None):
    targets = OneClass(tuple(map(str, range(classes))))
    network = Adapted(module) if module else config.part(Architecture).network(targets.outputs)
    return Classifier(preprocessing or config.part(Pictures), network, targets, dtype)


def drawn(rng, shape, side=16):
    """Sixteen dark pixels, anywhere, on a noisy ground of any tint: no colour tells the class."""
    mask = np.rot90(SHAPES[shape], rng.integers(2))
    top, left = rng.integers(1, side - np.array(mask.shape))
    image = rng.normal(rng.uniform(170, 220, 3), 6, (side, side, 3))
    image[top : top + mask.shape[0], left : left + mask.shape[1]] -= 130 * mask[..., None]
    return image.clip(0, 255).astype(np.uint8)


def shape_folders(root, shapes, count):
    rng = np.random.default_rng(0)
    for shape in shapes:
        for number in range(count):
            save(root / shape / f"{shape}{number}.png", drawn(rng, shape))
    return root
