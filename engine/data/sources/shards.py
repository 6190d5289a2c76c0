"""TFRecord shards in TFDS's layout: those of `pack`, and TFDS's own image data sets.

One scan notes where each image's bytes lie. From then on a shard is read like any other file.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
import xxhash

from engine import host, storage
from engine.data import files
from engine.data.labels import findings, splitnames
from engine.errors import UserError

FORMAT = 1
MANIFEST = "patchjet.json"
UNSPLIT = "examples"  # TFDS's name for the shards of data that has no splits
_FRAME_BEFORE, _FRAME_AFTER = 12, 4  # a record's length and checksums


def tensorflow() -> Any:
    """TensorFlow, kept off the GPU. It costs seconds to import, so only its users call this."""
    try:
        # Or TensorFlow would load Keras too, which takes as long again. tf.keras still works.
        with host.variable_set("TF_USE_LEGACY_KERAS", "1"):
            import tensorflow as tf
    except ImportError:
        raise UserError(
            "Shards, TFDS and uncached streams need TensorFlow: pip install tensorflow-cpu "
            "tensorflow-datasets."
        ) from None
    if tf.config.get_visible_devices("GPU"):
        tf.config.set_visible_devices([], "GPU")
    return tf


def tfds() -> Any:
    tensorflow()
    import tensorflow_datasets

    return tensorflow_datasets


def is_source(data: str) -> bool:
    return data.startswith("tfds:") or Path(data, "dataset_info.json").expanduser().is_file()


def _tfds_folder(name: str, download: bool) -> Path:
    """Where `tfds:NAME` is prepared, below TFDS_DATA_DIR."""
    library = tfds()
    library.core.utils.gcs_utils._is_gcs_disabled = True  # or merely naming a data set goes online
    try:
        builder = library.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
    except (library.core.DatasetNotFoundError, ValueError):
        raise UserError(f"TFDS has no data set {name}, and none is in TFDS_DATA_DIR.") from None
    if not builder.is_prepared():
        if not download:
            raise UserError(
                f"{name} is not prepared in {builder.data_dir}. "
                "Add --download to fetch it, or give your own copy as --data."
            )
        try:
            builder.download_and_prepare()
        except Exception as error:  # the network's, or a wrong checksum
            raise UserError(f"Downloading {name} failed: {error}") from None
    return Path(builder.data_dir)


def find(data: str, cache_dir: str, download: bool) -> pd.DataFrame:
    name = data.removeprefix("tfds:")
    folder = (Path(data).expanduser() if name == data else _tfds_folder(name, download)).absolute()
    manifest = folder / MANIFEST
    with _naming_damage(manifest):
        about: Any = json.loads(manifest.read_text()) if manifest.exists() else {"format": FORMAT}
        newer = about["format"] > FORMAT
    if newer:
        raise UserError(f"{folder} was packed by a newer patchjet. Upgrade to read it.")
    listed = files.locations(files.list_files(folder))
    path = host.cache_folder(cache_dir, "shards") / xxhash.xxh3_64_hexdigest(ascii(listed).encode())
    with filelock.FileLock(f"{path}.lock"):
        if not path.exists():
            columns = [*files.Location._fields, "label", "group", "split"]
            storage.write_csv(path, pd.DataFrame(_scan(folder), columns=columns))
    index = storage.read_csv(path).assign(label_source="the shards", group_source="the shards")
    if named := about.get("findings"):
        index[findings.COLUMN] = "|".join(named)
    return index if index["id"].is_unique else index.assign(id=index["split"] + "/" + index["id"])


@contextlib.contextmanager
def _naming_damage(what: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TFDS passes on whatever its parsers raise
        raise UserError(f"{what} is damaged ({str(error)[:200]}). Copy or pack it again.") from None


def _scan(folder: Path) -> Iterator[tuple[Any, ...]]:
    tf, library = tensorflow(), tfds()
    with _naming_damage(f"The description of {folder}"):
        info = library.builder_from_directory(str(folder)).info
    image, label = _supervised_keys(info, library)
    names = info.features[label].names
    for split in info.splits.values():
        own_split = splitnames.SPLITS.get(split.name, "")
        position = 0
        for shard, expected in zip(split.filepaths, split.shard_lengths, strict=True):
            location = files.of_file(os.fspath(shard), "")
            start, first = 0, position
            for record in _records(location.file):
                fields = tf.train.Example.FromString(record).features.feature
                encoded = fields[image].bytes_list.value[0]
                number = fields[label].int64_list.value[0]
                yield (
                    _text(fields, "id", "image/filename") or f"{split.name}_{position}",
                    *("shard", location.file, start + _FRAME_BEFORE + record.find(encoded)),
                    *(len(encoded), location.stamp),
                    *(names[number] if number >= 0 else "", _text(fields, "group"), own_split),
                )
                start += _FRAME_BEFORE + len(record) + _FRAME_AFTER
                position += 1
            if position - first != expected:
                raise UserError(
                    f"{shard} is truncated: it holds {position - first:,} of {expected:,} "
                    "examples. Copy or pack it again."
                )


def _supervised_keys(info: Any, library: Any) -> tuple[str, str]:
    image, label = info.supervised_keys or ("image", "label")
    if not (
        image in info.features
        and label in info.features
        and isinstance(info.features[label], library.features.ClassLabel)
        and (image == "image" or isinstance(info.features[image], library.features.Image))
    ):
        raise UserError(f"{info.name} is not an image classification data set.")
    if info.file_format not in (None, library.core.FileFormat.TFRECORD):
        raise UserError(f"{info.name} is stored as {info.file_format.value}, not as tfrecord.")
    return image, label


def _records(shard: str) -> Iterator[bytes]:
    tf = tensorflow()
    try:
        for batch in tf.data.TFRecordDataset(shard, buffer_size=1 << 23).batch(64):
            yield from batch.numpy()
    except tf.errors.OpError:
        raise UserError(f"{shard} is missing, truncated or damaged. Copy it again.") from None


def _text(fields: Any, *keys: str) -> str:
    values = (value for key in keys if key in fields for value in fields[key].bytes_list.value)
    return next(values, b"").decode()
