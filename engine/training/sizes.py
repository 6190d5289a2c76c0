"""Sizes that suit the data. Only the data counts, so any machine trains the same model."""

import math
from typing import Any

import numpy as np

from engine.data.feeds.lanes import Seating
from engine.training.optimizers import USUAL_RATES

_FEEDING_VALUES = 256 * 96 * 96 * 3  # on each GPU; with fewer, launches outweigh the work
_LEAST_STEPS = 32  # in an epoch, for a batch to be worth advising


def rate_gain(batch_size: int, usual: int) -> float:
    """A batch above the usual one takes fewer steps and has less noise, so they are longer."""
    return min(max(batch_size / usual, 1) ** 0.5, 4)


def to_feed(seating: Seating, group: int, shape: tuple[int, ...], examples: int) -> str:
    """Advice, if several GPUs get too few images each, or a tenth of their places stay empty."""
    gpus, unit = seating.devices, group if seating.groups > 1 else 1
    enough = min(256, max(1, _FEEDING_VALUES // math.prod(shape)))
    if gpus == 1 or seating.lanes >= 0.9 * gpus * max(enough, seating.places):
        return ""
    wanted = gpus * unit * math.ceil(max(enough, seating.places) / unit)
    found = f"A batch of {seating.lanes} leaves {gpus} GPUs partly idle."
    if examples < _LEAST_STEPS * wanted:
        return (
            f"{found} --batch_size={wanted} would feed them, but leaves this data few steps to "
            "learn in. Fewer GPUs, or a sweep, may serve better."
        )
    return f"{found} --batch_size={wanted} would feed them; the default learning rate follows it."


def suited(examples: int, optimizer: str) -> dict[str, Any]:
    """Values for settings that were left at 0."""
    scale = examples / 20_000
    return {
        "batch_size": int(np.clip(2 ** round(math.log2(examples / 256)), 16, 512)),
        "epochs": int(np.clip(round(10 * scale**-0.6), 10, 60)),
        "width": 8 * int(np.clip(round(2 * scale**0.5), 2, 6)),
        "learning_rate": USUAL_RATES[optimizer],
    }


def for_fresh_jet(usual: dict[str, Any]) -> dict[str, Any]:
    """Under Muon it learns best with longer steps, once its batch is large enough to bear them."""
    gain = min(rate_gain(usual["batch_size"], 16), 2)
    return usual | {"learning_rate": gain * usual["learning_rate"]}


def for_vit(
    usual: dict[str, Any], optimizer: str, stages: int, freeze: int, pooling: str
) -> dict[str, Any]:
    """Fine-tuning needs fewer and gentler steps, and the early stages hardly any."""
    if freeze >= stages and pooling == "depths":  # stopping here is what regularises the head
        return usual | {"batch_size": 16, "epochs": 20, "learning_rate": 0.01}
    return usual | {
        "batch_size": min(usual["batch_size"], 64),
        "epochs": usual["epochs"] // 3,
        "learning_rate": USUAL_RATES[optimizer] * (3 if freeze >= stages else 0.03),
        "layer_decay": round(0.05 ** (1 / stages), 2),
    }
