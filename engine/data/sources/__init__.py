"""From --data to an index: one row per example, with id, label, group, split and location."""

import re
from pathlib import Path

import pandas as pd

from engine.config import Config
from engine.data import files
from engine.data.labels import annotation, tables
from engine.data.labels.columns import Reading
from engine.data.labels.folders import Layout
from engine.data.labels.linking import Linker
from engine.data.labels.metadata import CANDIDATES, no_match
from engine.data.sources import extras, hdf5, shards, tabular
from engine.errors import UserError

_OUTSIDE = r"/|\.\./"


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


def find_images(config: Config, found: pd.DataFrame | None = None) -> pd.DataFrame:
    """The index of any image source, or of the files that were `found` in it."""
    if shards.is_source(config.data):
        return shards.find(config)
    found = listing(config) if found is None else found
    images, named = _images(config, found)
    if "label" in images:
        return images
    why = extras.reasons(images)
    others = files.named(found, CANDIDATES)
    others = others[others["id"] != named.name] if named else others
    index = annotation.annotated(
        images[why == ""].reset_index(drop=True),
        files.locations(others),
        named,
        config.part(Reading),
    )
    texts = dict.fromkeys(("label", "label_source", "group", "group_source", "split"), "")
    aside = images[why != ""].assign(**texts, left_out=why[why != ""])
    return pd.concat([index, aside]).sort_values("id", ignore_index=True)


def find_unlabelled(config: Config) -> pd.DataFrame:
    """The images to predict. Labels are not looked for, so a fault in them is no obstacle."""
    if shards.is_source(config.data):
        return shards.find(config)
    images, table = _images(config, listing(config))
    if "label" in images:
        return images
    paths = images["id"].tolist()
    linker = Linker(paths, Layout(paths).splits)
    if not table:
        return images.assign(split=linker.splits)
    if not (link := linker.link(table, config.id_column)):
        raise no_match(table, config.part(Reading), linker)
    found, ids = files.locations(images), table.cells[link.column].iloc[link.rows]
    return files.as_index(
        [
            found[position] if position >= 0 else files.Location(name, "missing", "", 0, 0, 0)
            for name, position in zip(ids, link.files.tolist(), strict=True)
        ]
    ).assign(split="")


def _images(config: Config, found: pd.DataFrame) -> tuple[pd.DataFrame, tables.Table | None]:
    """The image files, or an array's labelled rows, and the table that --data is, if any."""
    path, images = data_path(config), files.images_in(found)
    if path.suffix.lower() in tables.SUFFIXES:
        table = tables.read(files.of_file(path, path.name))
        return _with_outside_files(images, table, path.parent.absolute()), table
    single = re.search(hdf5.IMAGES, path.name)
    arrays = found[found["id"] == path.name] if single else files.named(found, hdf5.IMAGES)
    if len(arrays):
        return hdf5.find(found, arrays, config.cache_dir), None
    if images.empty:
        raise UserError(f"{path} holds no images. Check --data.")
    return images, None


def _with_outside_files(images: pd.DataFrame, table: tables.Table, folder: Path) -> pd.DataFrame:
    """A table may name files beyond its own folder, by absolute paths or with '..'."""
    columns = (cells.str.replace("\\", "/") for _, cells in table.cells.items())
    outside = [
        files.of_file(folder / path, path)
        for paths in columns
        for path in paths[paths.str.match(_OUTSIDE)].unique()
        if not path.startswith(f"{folder}/")
    ]
    present = files.as_index([location for location in outside if location.kind == "file"])
    whole = pd.concat([images, files.images_in(present)]) if len(present) else images
    return whole.sort_values("id", ignore_index=True)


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
    return tabular.labelled(table or read_table(config), config.part(Reading))
