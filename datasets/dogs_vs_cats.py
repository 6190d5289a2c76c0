"""Asirra's photos of cats and dogs, in class folders or flat as cat.0.jpg."""

import pandas as pd

from engine.config import Config
from engine.data import sources

RECIPES = {
    "default": {"image_size": 96, "flips": "horizontal", "jitter": 8, "contrast": 0.2, "views": 2},
    "reference": {
        "model": "cnn2_32",
        "image_size": 64,
        "resize": "nearest",
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "schedule": "constant",
        "batch_size": 32,
        "epochs": 200,
        "shear": 0.1,
        "zoom": 0.1,
        "flips": "horizontal",
    },
}


def find(config: Config) -> pd.DataFrame:
    index = sources.find_images(config)
    by_name = index["id"].str.extract(r"(?i)(?:^|/)(cat|dog)\.\d+\.\w+$")[0]
    names = (
        index["label"].str.lower().map({"cat": "cat", "cats": "cat", "dog": "dog", "dogs": "dog"})
    )
    return index.assign(label=names.fillna(by_name).str.capitalize().fillna(index["label"]))
