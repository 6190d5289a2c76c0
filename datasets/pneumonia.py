"""Children's chest X-rays (Kermany, Zhang and Goldbaum, 2018)."""

import pandas as pd

from engine.config import Config
from engine.data import sources
from engine.errors import UserError

# The test X-rays differ from the training ones, and strong augmentation is what carries over.
_DEFAULT = {
    "channels": 1,
    "valid_fraction": 0.1,
    "balance_classes": True,
    "keep_balance": True,  # the three in four that are ill in training say nothing of a clinic
    "label_smoothing": 0.1,
    "image_size": 96,
    "batch_size": 32,
    "epochs": 20,
    "rotation": 40,
    "shift": 0.2,
    "shear": 10,
    "zoom": 0.4,
    "contrast": 0.7,
    "flips": "both",
    "views": 4,
}
_REFERENCE = {
    "model": "cnn2_64",
    "image_size": 128,
    "channels": 1,
    "resize": "nearest",
    "optimizer": "sgd",
    "learning_rate": 0.01,
    "momentum": 0,
    "schedule": "constant",
    "batch_size": 32,
    "epochs": 200,
    "l2": 1e-3,
    "rotation": 40,
    "shift": 0.2,
    "shear": 0.2,
    "zoom": 0.2,
    "flips": "both",
}
RECIPES = {
    "default": _DEFAULT,
    "best": _DEFAULT
    | {
        "model": "resnet18",
        "pretrained": "imagenet",
        "stages": 3,
        "freeze": 2,
        "image_size": 128,
        "epochs": 3,
        "learning_rate": 3e-3,
    },
    "subtype": _DEFAULT,
    "reference": _REFERENCE,
    "reference_dense1": _REFERENCE | {"model": "dense1", "l2": 0},
    "reference_dense3": _REFERENCE | {"model": "dense3"},
    "reference_dropout": _REFERENCE | {"model": "cnn2_64_dropout"},
}
_FEWEST_TO_VALIDATE = 100  # the download's val folder has 16 images


def find(config: Config) -> pd.DataFrame:
    index = sources.find_images(config)
    name = index["id"].str.rpartition("/")[2]
    if ((index["split"] == "valid") & (index["label"] != "")).sum() < _FEWEST_TO_VALIDATE:
        index["split"] = index["split"].replace("valid", "train")
    # Numbers restart in each split. They may also restart for each cause, but joining is safer.
    patient = name.str.extract(r"^(person\d+|(?:NORMAL2-)?IM-\d+|(?:BACTERIA|VIRUS|NORMAL)-\d+)")[0]
    index["group"] = index["group"].where(
        ~index["group_source"].isin(["", "file names"]), (index["split"] + ":" + patient).fillna("")
    )
    if config.config.endswith(":subtype"):
        cause = (
            name.str.lower()
            .str.extract("(bacteria|virus)")[0]
            .map({"bacteria": "BACTERIAL", "virus": "VIRAL"})
        )
        ill = index["label"] == "PNEUMONIA"
        for unknown in index["id"][ill & cause.isna()][:1]:
            raise UserError(f"The name of {unknown} says neither bacteria nor virus.")
        index["label"] = index["label"].where(~ill, cause)
    return index
