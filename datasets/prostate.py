"""Cancer in H&E cores of prostate tissue, or in patches of them (Jain, Kulkarni and Rastogi)."""

import pandas as pd

from engine.config import Config
from engine.data import sources

_STAINED = {"flips": "dihedral", "stain": 0.1, "optimizer": "adamw"}
_PATCHES = {
    "image_size": 48,
    "model": "jet",
    "flips": "dihedral",
    "stain": 0.1,
    "balance_classes": True,
}
RECIPES = {
    "default": _STAINED
    | {
        "tiles": True,
        "image_size": 96,
        "verdict": "mean",
        "model": "resnet18",
        "pretrained": "imagenet",
    },
    "patches": _PATCHES,
    "reference": {
        "tiles": True,
        "image_size": 50,
        "model": "dense1",
        "optimizer": "adam",
        "schedule": "constant",
        "epochs": 20,
        "batch_size": 32,
    },
}
_CLASSES = {
    "red": "cancer",
    "green": "benign",
    "cancer": "cancer",
    "no_cancer": "benign",
    "benign": "benign",
}


def find(config: Config) -> pd.DataFrame:
    """Cores are N_red or N_green. A patch is N_COLOUR_ROW_COLUMN, and its folder is its label."""
    index = sources.find_images(config)
    parts = index["id"].str.extract(
        r"(?:^|/)(?P<core>\d+_(?P<colour>red|green))(?P<place>_\d+_\d+)?\.\w+$"
    )
    is_patch, is_core = parts["place"].notna(), parts["core"].notna() & parts["place"].isna()
    folder = index["id"].str.extract(r"([^/]+)/[^/]+$")[0].map(_CLASSES)
    label = (
        index["label"]
        .mask(is_core, parts["colour"].map(_CLASSES))
        .mask(is_patch, folder.fillna(""))
    )
    if is_core.any() and is_patch.any():  # they are at different scales, so take one kind
        label = label.mask(is_patch if config.tiles else is_core, "")
    return index.assign(label=label, group=parts["core"].fillna(index["group"]))
