"""Wisconsin diagnostic breast cancer: 30 measures of nuclei (Wolberg, Mangasarian and Street)."""

import importlib.metadata

import pandas as pd

from engine.config import Config
from engine.data import sources
from engine.data.labels import tables

_MEASURES: tuple[str, ...] = ("radius", "texture", "perimeter", "area", "smoothness")
_MEASURES += ("compactness", "concavity", "concave_points", "symmetry", "fractal_dimension")
RECIPES = {
    "default": {
        "model": "mlp",
        "optimizer": "adamw",
        "learning_rate": 0.01,
        "weight_decay": 1.0,
        "batch_size": 32,
        "epochs": 30,
    },
    "reference": {
        "model": "mlp",
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "schedule": "constant",
        "batch_size": 8,
        "epochs": 60,
        "valid_fraction": 0.25,
    },
}


def find(config: Config) -> pd.DataFrame:
    """Kaggle's CSV, or without --data, scikit-learn's copy under Kaggle's names."""
    if config.data:
        return sources.find_rows(config)
    # Importing scikit-learn for it would take longer than training does.
    folder = importlib.metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data")
    names = [f"{measure}_{kind}" for kind in ("mean", "se", "worst") for measure in _MEASURES]
    cells = pd.read_csv(f"{folder}/breast_cancer.csv", skiprows=1, names=[*names, "diagnosis"])
    cells = cells.assign(diagnosis=cells["diagnosis"].map({0: "M", 1: "B"})).astype(str)
    return sources.find_rows(config, tables.Table("scikit-learn's WDBC", cells))
