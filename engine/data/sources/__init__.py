"""From --data to an index: one row per example, with id, label, group, split and location."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from engine.config import Config
from engine.data import files
from engine.data.labels import folders as layout
from engine.data.labels import reading as labels
from engine.data.labels import tables
from engine.data.sources import hdf5, shards
from engine.errors import UserError, some

FEATURE = "feature:"  # starts the name of each column that holds a table's numbers


def data_path(config: Config) -> Path:
    if not config.data:
        raise UserError("Say where the data is with --data.")
    return Path(config.data).expanduser()


def listing(config: Config) -> pd.DataFrame:
    """The files of --data. A label table or an HDF5 file brings the folder that it is in."""
    path = data_path(config)
    needs_company = path.suffix.lower() in tables.SUFFIXES or re.search(hdf5.IMAGES, path.name)
    return files.list_files(
        path.parent if needs_company and path.is_file() else path, config.cache_dir
    )


def find_images(
    config: Config, found: pd.DataFrame | None = None, *, label_table: str = r"\.(csv|tsv)$"
) -> pd.DataFrame:
    """The index of any image source. `label_table` matches the names of tables that hold labels."""
    path = data_path(config)
    if shards.is_source(config.data):
        return shards.find(config)
    found = listing(config) if found is None else found
    images = files.images_in(found)
    if path.suffix.lower() in tables.SUFFIXES:
        table = tables.read(files.of_file(path, path.name))
        by_folder = layout.from_folders(_with_outside_files(images, table, config))
        return labels.attach(by_folder, table, config)
    single = re.search(hdf5.IMAGES, path.name)
    arrays = found[found["id"] == path.name] if single else files.named(found, hdf5.IMAGES)
    if len(arrays):
        return hdf5.find(found, arrays, config.cache_dir)
    if images.empty:
        raise UserError(f"{path} holds no images. Check --data.")
    by_folder = layout.from_folders(images)
    in_classes = len(set(by_folder["label"].unique()) - {""}) > 1
    candidates = files.named(files.named(found, tables.NAMES), label_table)
    chosen = _label_table(candidates, config, optional=in_classes)
    return labels.attach(by_folder, chosen, config) if chosen else by_folder


def _label_table(candidates: pd.DataFrame, config: Config, optional: bool) -> tables.Table | None:
    """The one table of labels among the data's files. It outranks class folders."""
    candidates = candidates.drop(files.named(candidates, "submission").index)
    usable = []
    for location in files.locations(candidates):
        table = tables.read(location)
        names = set(table.cells.columns)
        has_id = names & {tables.key(config.id_column), *labels.IDS}
        has_label = names & {tables.key(config.label_column), *labels.LABELS}
        if (has_id and has_label) or (len(candidates) == 1 and not optional):
            usable.append(table)
    if len(usable) > 1:
        raise UserError(
            f"Labels could come from {some(t.name for t in usable)}. Give one as --data."
        )
    if not usable and (config.label_column or config.group_column or config.split_column):
        raise UserError(f"Columns were named, but {config.data} holds no label table with them.")
    return usable[0] if usable else None


def _with_outside_files(images: pd.DataFrame, table: tables.Table, config: Config) -> pd.DataFrame:
    """A table may name files beyond its own folder, by absolute paths or with '..'."""
    names = table.cells[table.required(config.id_column, labels.IDS, "id_column")]
    paths = names.str.replace("\\", "/").drop_duplicates()
    folder = data_path(config).parent.absolute()
    outside = [
        files.of_file(folder / path, path)
        for path in paths[paths.str.match(r"/|\.\./")]
        if not path.startswith(f"{folder}/")
    ]
    present = [location for location in outside if location.kind == "file"]
    return pd.concat([images, files.as_index(present)], ignore_index=True) if present else images


def find_unlabelled(config: Config) -> pd.DataFrame:
    """The images to predict. Labels are not looked for, so a fault in them is no obstacle."""
    if not config.data.lower().endswith(tables.SUFFIXES):
        return find_images(config.only("data", "cache_dir"), label_table="^$")
    table = read_table(config)
    names = table.filled(table.required(config.id_column, labels.IDS, "id_column")).tolist()
    images = _with_outside_files(files.images_in(listing(config)), table, config)
    found = files.locations(images)
    positions = labels.match(names, images["id"].tolist(), table.name)
    return files.as_index(
        [
            found[position] if position >= 0 else files.Location(name, "missing", "", 0, 0, 0)
            for name, position in zip(names, positions, strict=True)
        ]
    )


def read_table(config: Config) -> tables.Table:
    """The CSV that --data is, or the only one in it."""
    found = files.list_files(data_path(config), config.cache_dir)
    candidates = files.named(found, tables.NAMES)
    if len(candidates) != 1:
        raise UserError(
            f"{config.data} must be a CSV file or hold just one; it has {len(candidates)}."
        )
    return tables.read(files.locations(candidates)[0])


def find_rows(config: Config, table: tables.Table | None = None) -> pd.DataFrame:
    """The index of a table of numbers. Every column that has no other role is a feature."""
    table = table or read_table(config)
    rows = labels.annotations(table, config)
    roles = labels.columns(table, config).values()
    names = [name for name in table.cells if name not in (*roles, *labels.GROUPS, *labels.IDS)]
    if not names:
        raise UserError(f"{table.name} has no columns of features.")
    columns = [FEATURE + name for name in names]
    features = pd.DataFrame(table.numbers(names), index=rows.index, columns=columns)
    return labels.without_repeats(rows.join(features), table.name).reset_index(drop=True)


def feature_values(index: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    """float32 [N, features]"""
    return np.ascontiguousarray(index[[FEATURE + name for name in names]], np.float32)


def feature_names(index: pd.DataFrame) -> tuple[str, ...]:
    return tuple(name.removeprefix(FEATURE) for name in index if name.startswith(FEATURE))
