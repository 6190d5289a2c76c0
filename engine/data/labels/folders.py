"""Classes and splits from folder names, as in train/Cat/1.jpg."""

import re

import pandas as pd

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "dev"), "valid"),
    **dict.fromkeys(("test", "testing", "test1"), "test"),
}


def from_folders(images: pd.DataFrame) -> pd.DataFrame:
    """Adds label, group and split. A file outside any class folder gets the label ""."""
    folders = [name.rpartition("/")[0] for name in images["id"].tolist()]
    splits, above, below = {}, {}, {}
    for folder in set(folders):
        parts = folder.split("/") if folder else []
        named = [_split_of(part) for part in parts]
        at = max((i for i, split in enumerate(named) if split), default=len(parts))
        splits[folder] = named[at] if at < len(parts) else ""
        above[folder] = [part for part in parts[:at] if not _split_of(part)]
        below[folder] = parts[at + 1 :]
    if any(below.values()):
        labels = {folder: "".join(parts[:1]) for folder, parts in below.items()}
    else:
        labels = _first_difference(above)
    return images.assign(
        label=[labels[folder] for folder in folders],
        group="",
        split=[splits[folder] for folder in folders],
    )


def _split_of(folder: str) -> str:
    return SPLITS.get(re.sub(r"[_ -]?(set|data|images)$", "", folder.lower()), "")


def _first_difference(paths: dict[str, list[str]]) -> dict[str, str]:
    """The first folder of each path below those that wrap them all."""
    leaves = [parts for parts in paths.values() if parts]
    wrapping = 0
    while leaves and len({parts[wrapping] for parts in leaves}) == 1:
        leaves = [parts for parts in leaves if len(parts) > wrapping + 1]
        wrapping += bool(leaves)
    return {folder: "".join(parts[wrapping : wrapping + 1]) for folder, parts in paths.items()}
