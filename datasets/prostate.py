"""Cancer in H&E cores of prostate tissue, or in patches of them (Jain, Kulkarni and Rastogi)."""

import pandas as pd

from engine.config import Config
from engine.data import sources

_STAINED = {"flips": "dihedral", "stain": 0.2, "contrast": 0.15, "label_smoothing": 0.1, "views": 4}
_CORES = _STAINED | {"tiles": True, "batch_size": 32, "epochs": 12}
RECIPES = {
    "default": _CORES | {"image_size": 96, "verdict": "mean"},
    "best": {
        "model": "vit",
        "pretrained": "hf:facebook/dinov2-small",
        "freeze": 13,
        "pooling": "depths",
        "tiles": True,
        "image_size": 266,
        "verdict": "mean",
        "label_smoothing": 0.1,
    },
    "patches": _STAINED | {"image_size": 48, "balance_classes": True},
    # The original's patch size, and its rule that one cancerous patch decides the core.
    "reference": _CORES | {"image_size": 50, "verdict": "max"},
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
        label = label.mask(is_patch if config.tiles or config.bags else is_core, "")
    return index.assign(label=label, group=parts["core"].fillna(index["group"]))
