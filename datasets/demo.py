"""Synthetic tissue-like patches, so that patchjet can be tried without any data."""

import pandas as pd

from engine import host
from engine.config import Config
from engine.data import sources
from engine.data.sources import synthetic

RECIPES = {
    "default": {
        "image_size": 64,
        "resize": "none",
        "flips": "dihedral",
        "stages": 3,
        "width": 16,
        "epochs": 6,
        "batch_size": 32,
    },
}


def find(config: Config) -> pd.DataFrame:
    folder = config.data or synthetic.generated(
        host.cache_folder(config.cache_dir, "generated"), 3000, 64
    )
    return sources.find_images(config.replace(data=folder))
