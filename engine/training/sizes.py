"""Sizes that suit the data. Only the data counts, so any machine trains the same model."""

import math
from typing import Any

import numpy as np

from engine.training.optimizers import USUAL_RATES


def suited(examples: int, optimizer: str) -> dict[str, Any]:
    """Values for settings that were left at 0."""
    scale = examples / 20_000
    return {
        "batch_size": int(np.clip(2 ** round(math.log2(examples / 256)), 16, 512)),
        "epochs": int(np.clip(round(10 * scale**-0.6), 10, 60)),
        "width": 8 * int(np.clip(round(2 * scale**0.5), 2, 6)),
        "learning_rate": USUAL_RATES[optimizer],
    }


def for_vit(usual: dict[str, Any], optimizer: str, stages: int, freeze: int) -> dict[str, Any]:
    """Fine-tuning needs fewer and gentler steps, and the early stages hardly any."""
    return usual | {
        "batch_size": min(usual["batch_size"], 64),
        "epochs": usual["epochs"] // 3,
        "learning_rate": USUAL_RATES[optimizer] * (3 if freeze >= stages else 0.03),
        "layer_decay": round(0.05 ** (1 / stages), 2),
    }
