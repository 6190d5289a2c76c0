"""From --data to an index: one row per example, with id, label, group, split and location."""

import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from engine.config import Config
from engine.data import files
from engine.data.labels import annotation, attributes, tables
from engine.data.labels.columns import Reading
from engine.data.labels.folders import Layout
from engine.data.labels.linking import Linker
from engine.data.labels.metadata import CANDIDATES, describing, no_match
from engine.data.sources import extras, feature_files, hdf5, indexes, npy, shards, tabular
from engine.errors import UserError

_OUTSIDE = r"/|\.\./"


def find_images(config: Config) -> pd.DataFrame:
    """The index of any image source."""
    return config.part(Source).images()


def find_rows(config: Config, table: tables.Table | None = None) -> pd.DataFrame:
    """The index of a table of numbers. Every column that has no other role is a feature."""
    return tabular.labelled(table or config.part(Source).table(), config.part(Reading))


@dataclass(frozen=True)
class Source:
    data: str
    cache_dir: str = ""
    download: bool = False
    reading: Reading = field(default_factory=Reading)
    bags: bool = False
    encoder: str = ""

    @property
    def path(self) -> Path:
        if not self.data:
            raise UserError("Say where the data is with --data.")
        return Path(self.data).expanduser()

    def listing(self) -> pd.DataFrame:
        """The files. A label table or an HDF5 file brings the folder that it is in."""
        path = self.path
        part = path.suffix.lower() in tables.SUFFIXES or re.search(hdf5.IMAGES, path.name)
        return files.list_files(path.parent if part and path.is_file() else path, self.cache_dir)

    def table(self) -> tables.Table:
        """The CSV that the data is, or the only one in it."""
        found = files.named(files.list_files(self.path, self.cache_dir), tables.NAMES)
        if len(found) != 1:
            raise UserError(f"{self.data} must be a CSV file or hold one; it has {len(found)}.")
        return tables.read(files.locations(found)[0])

    def images(self) -> pd.DataFrame:
        itself = files.of_file(self.path, "")  # before it is read, if it is a table
        images, named, others = self._contents()
        if "label" in images:
            return images
        rest = (self.reading, others, named and itself)
        labelled = functools.partial(self._labelled, images, named, others)
        return indexes.remembered(self.path, self.cache_dir, images, rest, labelled)

    def _labelled(
        self, images: pd.DataFrame, named: tables.Table | None, others: list[files.Location]
    ) -> pd.DataFrame:
        why = extras.reasons(images)
        kept = images[why == ""].reset_index(drop=True)
        texts = dict.fromkeys(("label", "label_source", "group", "group_source", "split"), "")
        aside = images[why != ""].assign(**texts, left_out=why[why != ""])
        index = annotation.annotated(kept, others, named, self.reading)
        return pd.concat([index, aside]).sort_values("id", ignore_index=True)

    def unlabelled(self) -> pd.DataFrame:
        """The images to predict. Labels are not looked for, so a fault in them is no obstacle."""
        images, table, _ = self._contents()
        if "label" in images:
            return images
        paths = images["id"].tolist()
        linker = Linker(paths, Layout(paths).splits)
        if not table:
            return images.assign(split=linker.splits)
        if not (link := linker.link(table, self.reading.id_column)):
            raise no_match(table, self.reading, linker)
        found, ids = files.locations(images), table.cells[link.column].iloc[link.rows]
        pairs = zip(ids, link.files.tolist(), strict=True)
        listed = [found[at] if at >= 0 else files.missing(name) for name, at in pairs]
        return files.as_index(listed).assign(split="")

    def attributes(self, ids: pd.Series) -> list[attributes.Column]:
        """The columns of the tables that describe these files."""
        if not self.data or shards.is_source(self.data):
            return []
        path, paths = self.path, sorted(ids)
        is_table = path.suffix.lower() in tables.SUFFIXES
        named = tables.read(files.of_file(path, path.name)) if is_table else None
        others = files.locations(files.named(self.listing(), CANDIDATES))
        links = describing(others, named, Linker(paths, Layout(paths).splits), self.reading)[0]
        return list(attributes.of_links(links))

    def _contents(self) -> tuple[pd.DataFrame, tables.Table | None, list[files.Location]]:
        """The images, labelled if they come so; the table that the data is; any others."""
        if shards.is_source(self.data):
            return shards.find(self.data, self.cache_dir, self.download), None, []
        path, found = self.path, self.listing()
        images, others = files.images_in(found), files.locations(files.named(found, CANDIDATES))
        features = (
            files.named(found, feature_files.NAMES).reset_index(drop=True) if self.bags else ()
        )
        if len(features) and (images.empty or not self.encoder):
            images = pd.DataFrame(features)
        if path.suffix.lower() in tables.SUFFIXES:
            table = tables.read(files.of_file(path, path.name))
            images = _with_outside_files(images, table, path.parent.absolute())
            return images, table, [other for other in others if other.id != path.name]
        single = re.search(hdf5.IMAGES, path.name)
        arrays = found[found["id"] == path.name] if single else files.named(found, hdf5.IMAGES)
        if len(arrays):
            return hdf5.find(found, arrays, self.cache_dir), None, []
        if images.empty and len(files.named(found, npy.IMAGES)):
            return npy.find(found, self.cache_dir), None, []
        if images.empty:
            hint = " An .npz needs `images` or `train_images`." * (path.suffix == ".npz")
            raise UserError(f"{path} holds no images. Check --data.{hint}")
        return images, None, others


def _with_outside_files(images: pd.DataFrame, table: tables.Table, folder: Path) -> pd.DataFrame:
    """A table may name files beyond its own folder, by absolute paths or with '..'."""
    columns = (cells.str.replace("\\", "/") for _, cells in table.cells.items())
    outside = [
        files.of_file(folder / path, path)
        for paths in columns
        for path in paths[paths.str.match(_OUTSIDE)].unique()
        if not path.startswith(f"{folder}/")
    ]
    present = files.as_index([location for location in outside if location.exists])
    whole = pd.concat([images, files.images_in(present)]) if len(present) else images
    return whole.sort_values("id", ignore_index=True)
