"""Your own CSV of numbers: a label column, and a feature in every other."""

from engine.data.sources import find_rows as find  # noqa: F401

RECIPES = {
    "default": {
        "model": "mlp",
        "optimizer": "adamw",
        "learning_rate": 0.01,
        "batch_size": 32,
    },
}
