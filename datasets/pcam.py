"""PatchCamelyon: metastases in 96x96 patches of lymph nodes (Veeling et al., 2018)."""

import re

import pandas as pd

from engine.config import Config
from engine.data import files, sources
from engine.data.labels import tables
from engine.errors import UserError

_PATCHES = {"image_size": 96, "resize": "none", "microns_per_pixel": 0.972, "labelled_centre": 32}
_REFERENCE = _PATCHES | {
    "model": "cnn7_bn",
    "optimizer": "adam",
    "learning_rate": 1e-3,
    "schedule": "constant",
    "batch_size": 32,
    "norm_group": 0,
    "epochs": 10,
    "patience": 3,
    "balanced_subset": 40_000,  # the training part of 50,000 per class
}
_DEFAULT = _PATCHES | {
    "flips": "dihedral",
    "stain": 0.1,
    "contrast": 0.15,
    "jitter": 4,
    "label_smoothing": 0.1,
    "local_loss": 4,
    "miss_cost": 2,  # on new slides, models miss far more tumours than they raise false alarms
    "views": 4,
    "from_data": "local_loss,miss_cost",  # they lapse where they cannot act
}
RECIPES = {
    "default": _DEFAULT,
    "quick": _DEFAULT | {"crop": 48, "stages": 3, "epochs": 1, "learning_rate": 0.01},
    "fast": _DEFAULT | {"epochs": 4, "label_smoothing": 0},
    "best": _DEFAULT
    | {
        "model": "resnet18",
        "pretrained": "imagenet",
        "stages": 3,
        "epochs": 6,
        "local_loss": 2,
        "learning_rate": 3e-3,
    },
    "reference": _REFERENCE,
    "reference_sgd": _REFERENCE | {"optimizer": "sgd", "momentum": 0.5, "patience": 5},
    "reference_rmsprop": _REFERENCE | {"optimizer": "rmsprop"},
    "reference_cnn7": _REFERENCE | {"model": "cnn7", "optimizer": "rmsprop", "patience": 0},
}


def find(config: Config) -> pd.DataFrame:
    if not config.data:
        try:
            return sources.find_images(config.replace(data="tfds:patch_camelyon"))
        except UserError as error:
            raise UserError(
                f"{error} Kaggle's histopathologic-cancer-detection works as it comes."
            ) from None
    index = sources.find_images(config)
    if not index["label_source"].str.endswith(".h5").any():
        return index
    listing = config.part(sources.Source).listing()
    for location in files.locations(files.named(listing, r"_meta\.csv$")):
        index = _with_official_slides(index, tables.read(location))
    return index


def _with_official_slides(index: pd.DataFrame, table: tables.Table) -> pd.DataFrame:
    name = re.escape(table.name.removesuffix("_meta.csv"))
    rows = index["id"].str.fullmatch(rf"{name}_\d+")
    slides = table.filled("wsi")
    if rows.any():
        if len(slides) != rows.sum():
            raise UserError(f"{table.name} has {len(slides):,} rows for {rows.sum():,} images.")
        index.loc[rows, "group"] = slides.to_numpy()
        index.loc[rows, "group_source"] = f"column wsi of {table.name}"
    return index
