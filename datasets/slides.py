"""Your own slides, or their feature files, with a label for each slide."""

RECIPES = {
    "default": {
        "bags": True,
        "model": "attention",
        "width": 256,
        "optimizer": "adamw",
        "learning_rate": 1e-3,
        "batch_size": 8,
        "epochs": 20,
    },
}
