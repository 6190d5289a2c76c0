"""Wisconsin diagnostic breast cancer: 30 measures of nuclei (Wolberg, Mangasarian and Street)."""

import re

import pandas as pd

from engine.config import Config
from engine.data import sources
from engine.data.labels import tables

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
    from sklearn.datasets import load_breast_cancer

    rows = load_breast_cancer(as_frame=True).frame
    diagnosis = rows.pop("target").map({0: "M", 1: "B"})
    cells = rows.astype(str).rename(columns=_kaggle_name).assign(diagnosis=diagnosis)
    return sources.find_rows(config, tables.Table("scikit-learn's WDBC", cells))


def _kaggle_name(name: str) -> str:
    return tables.key(re.sub(r"^(mean|worst) (.*)", r"\2 \1", name).replace("error", "se"))
