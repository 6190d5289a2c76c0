"""Arrays and DataFrames from Python. They are saved in the cache under a hash of their content,
and are from then on data like any other, which a run can find again."""

import os
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pandas as pd
import xxhash

from engine import host, storage
from engine.data.labels import tables
from engine.data.pixels import arrays
from engine.data.pixels.problems import Unreadable
from engine.data.sources import npy
from engine.errors import UserError, some

IMAGES, ROWS = "images", "rows"
Roles = dict[str, Any]  # under label, group and split: values, or the name of a column


def saved(data: Any, roles: Roles, takes: str, root: str, cache_dir: str) -> dict[str, str]:
    """The settings that name the data, for a config that `takes` IMAGES, ROWS or "" for either.

    Relative paths start at `root`.
    """
    if isinstance(data, str | os.PathLike):
        raise UserError("A path is a setting: engine.configure(NAME, data=PATH).")
    first: Any = next(iter(data), None) if np.iterable(data) else None
    if isinstance(data, pd.DataFrame):
        table = data.reset_index(drop=True).rename(columns=str)
    elif isinstance(first, str | os.PathLike):
        table = pd.DataFrame({"file": list(data)})
    elif np.ndim(first) == 1:
        table = pd.DataFrame(np.asarray(data) if hasattr(data, "shape") else data).add_prefix("x")
    elif takes == ROWS:
        raise UserError("This config takes rows of numbers. For images, use configure('images').")
    else:
        images, named = _saved_images(data, roles, cache_dir), npy.findings_of(roles["label"])
        return {"data": images} | ({"label_columns": ",".join(named)} if named else {})
    paths = {} if takes == ROWS else _whole_paths(table, root)
    if takes == IMAGES and not paths:
        raise UserError(
            "The data names no file that exists. Give whole paths, or their folder as the setting "
            "`data`. For rows of numbers, use configure('table')."
        )
    table, columns = _with_roles(table.assign(**paths), roles)
    if "id" not in map(tables.key, table.columns):  # or numbers as names would seem no header
        table = table.assign(id=table.index)
    folder = _written({"table.csv": storage.as_text(table).to_csv(index=False).encode()}, cache_dir)
    needed = isinstance(data, pd.DataFrame) or "label_columns" in columns
    return {"data": str(folder / "table.csv")} | (columns if needed else {})


def _with_roles(table: pd.DataFrame, roles: Roles) -> tuple[pd.DataFrame, dict[str, str]]:
    columns = {}
    for role, values in roles.items():
        if isinstance(values, str):
            if values not in table:
                raise UserError(f"There is no column {values} among {some(table.columns, 20)}.")
            columns[f"{role}_column"] = values
            continue
        texts, given = npy.described(role, values, len(table)), pd.DataFrame(values)
        if hasattr(values, "iloc"):  # or a column of labels would stay among the features
            table = table.drop(columns=given.columns, errors="ignore")
        if named := npy.findings_of(given):
            table = table.join(pd.DataFrame(given.to_numpy(int), columns=named))
            columns["label_columns"] = ",".join(named)
        else:
            table, columns[f"{role}_column"] = table.assign(**{role: texts}), role
    return table, columns


def _whole_paths(table: pd.DataFrame, root: str) -> dict[str, pd.Series]:
    """The columns that name files."""
    start = root if os.path.isdir(root) else ""

    def whole(path: Any) -> str:
        return os.path.abspath(os.path.join(start, os.path.expanduser(str(path))))

    found = (name for name in table if any(map(os.path.isfile, map(whole, table[name][:20]))))
    return {str(name): table[name].map(whole) for name in found}


def _saved_images(data: Any, roles: Roles, cache_dir: str) -> str:
    if "label" not in roles:
        raise UserError("Give the images' labels too: train(config, data=images, labels=labels).")
    try:
        images = arrays.split(data[..., None] if getattr(data, "ndim", 0) == 3 else data)
    except Unreadable as problem:
        raise UserError(f"An image cannot be used: {problem}.") from None
    if len({(image.shape, image.dtype) for image in images}) != 1:
        raise UserError("Give images of one size and type, or else their files' paths.")
    parts = {"images.npy": np.ascontiguousarray(images)}
    for role, values in roles.items():
        parts[f"{role}s.npy"] = npy.described(role, values, len(images)).astype(str)
    return str(_written(parts, cache_dir))


def _written(parts: dict[str, Any], cache_dir: str) -> Path:
    """The folder with these files, each of which is bytes or an array."""
    digest = xxhash.xxh3_128()
    for name, part in parts.items():
        digest.update(repr((name, getattr(part, "shape", ""), getattr(part, "dtype", ""))).encode())
        digest.update(part)
    folder = host.cache_folder(cache_dir, "arrays") / digest.hexdigest()
    with filelock.FileLock(f"{folder}.lock"):
        for name, part in parts.items():
            if not (folder / name).exists():
                with storage.replacing(folder / name) as partial, partial.open("wb") as file:
                    file.write(part) if isinstance(part, bytes) else np.save(file, part)
    return folder
