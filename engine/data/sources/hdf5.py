"""Images in HDF5: NAME_x.h5 holds x [N, H, W, C], and NAME_y.h5 beside it holds the labels y."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from engine.data import files
from engine.data.labels import splitnames
from engine.errors import UserError

IMAGES = r"_x\.h5(\.gz)?$"


def find(listing: pd.DataFrame, image_files: pd.DataFrame, cache_dir: str) -> pd.DataFrame:
    """One row per image, with the id NAME_ROW."""
    parts = {}
    for location in files.locations(image_files):
        name = re.sub(IMAGES, "", location.id)
        if name in parts:  # both the download and its unpacked copy
            continue
        stored = files.of_file(files.local_path(location, cache_dir), location.id)
        images = files.array(stored, "x")
        if images.ndim != 4 or images.shape[3] not in (1, 3):
            raise UserError(f"x in {location.id} has shape {images.shape}, not [N, H, W, 1 or 3].")
        labels: Any = ""
        partners = files.named(listing, rf"^{re.escape(name)}_y\.h5(\.gz)?$")
        for beside in files.locations(partners[:1]):
            unpacked = files.of_file(files.local_path(beside, cache_dir), beside.id)
            labels = files.array(unpacked, "y")[:].astype(int).ravel().astype(str)
            if len(labels) != len(images):
                raise UserError(f"{beside.id} has {len(labels)} labels for {len(images)} images.")
        words = re.split(r"[^a-z]+", Path(name).name.lower())
        columns = stored._replace(kind="hdf5", size=images[0].nbytes)._asdict()
        columns["offset"] = np.arange(len(images))
        parts[name] = pd.DataFrame(columns).assign(
            id=[f"{name}_{row}" for row in range(len(images))],
            label=labels,
            label_source=f"{name}_y.h5",
            group="",
            split=next(
                (splitnames.SPLITS[word] for word in words if word in splitnames.SPLITS), ""
            ),
        )
    return pd.concat(parts.values(), ignore_index=True)
