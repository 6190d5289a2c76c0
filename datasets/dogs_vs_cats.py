"""Asirra's photos of cats and dogs, in class folders or flat as cat.0.jpg."""

import pandas as pd

from engine.config import Config
from engine.data import sources

_PHOTOS = {"flips": "horizontal", "label_smoothing": 0.1, "views": 2, "positive_class": "Dog"}
RECIPES = {
    "default": _PHOTOS
    | {
        "image_size": 64,
        "width": 24,
        "batch_size": 32,
        "epochs": 40,
        "rotation": 15,
        "shift": 0.12,
        "zoom": 0.25,
        "contrast": 0.3,
    },
    "best": _PHOTOS
    | {
        "model": "vit",
        "pretrained": "hf:facebook/dinov2-small",
        "freeze": 13,  # it knows cats and dogs, so only the output layer is trained
        "pooling": "depths",
        "augment": False,
        "image_size": 140,
        "views": 1,
    },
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
