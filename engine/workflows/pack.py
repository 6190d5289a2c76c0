"""Any image source to TFRecord shards of the original bytes, which TFDS opens too."""

import io
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from engine import assembly, parallel, storage
from engine.config import Config
from engine.data import dataset, files
from engine.data.labels import amendments, classes, findings
from engine.data.pixels import decode
from engine.data.sources import extras, shards
from engine.errors import PatchjetError, UserError
from engine.progress import Advance, Progress, quiet

_SHARD_BYTES = 200 * 10**6
_NAME = "patchjet_shards"


def pack(config: Config, output: Path, progress: Progress = quiet) -> dict[str, int]:
    """Examples by split. The folder appears only once it is whole."""
    if output.is_file() or any(output.glob("*")):
        raise UserError(f"{output} already exists. Choose a new --output.")
    index, inputs = assembly.find(config)
    inputs.as_pictures("pack")
    index = index[
        ~index["left_out"].isin(
            [extras.MASKS, extras.COPIES, amendments.ABSENT_FILES, amendments.DROPPED]
        )
    ]
    assembly.targets(index)  # refuses labels that nothing could be trained on
    names = classes.ordered(filter(None, index["label"].unique()))
    partial = output.absolute().with_name(f".{output.absolute().name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        writer = _Writer(partial, names, len(index), progress)
        # Shuffled, so that neighbours in a shard, which are read together, are unrelated.
        shuffled = index.sample(frac=1, random_state=0)
        lengths = {
            str(split or shards.UNSPLIT): writer.write_split(str(split), rows)
            for split, rows in shuffled.groupby("split")
        }
        skipped = pd.DataFrame(writer.skipped, columns=["id", "problem"])
        dataset.tolerate(skipped, len(index) - len(skipped), progress)
        if len(skipped):
            storage.write_csv(partial / "skipped.csv", skipped)
        _describe(partial, names, lengths)
        manifest = {"format": shards.FORMAT, "findings": findings.of(index)}
        storage.write_json(partial / shards.MANIFEST, manifest)
        partial.rename(output)
    except shards.tensorflow().errors.OpError as error:  # what TensorFlow raises for an OSError
        raise PatchjetError(
            f"Cannot write {output} ({error.message}). Free some space, or choose another --output."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return {split: sum(counts) for split, counts in lengths.items()}


class _Writer:
    def __init__(self, folder: Path, names: Sequence[str], total: int, progress: Progress) -> None:
        self._folder, self._total, self._progress = folder, total, progress
        self._numbers = {name: number for number, name in enumerate(names)} | {"": -1}
        self._tf, self._done = shards.tensorflow(), 0
        self.skipped: list[tuple[str, str]] = []

    def write_split(self, split: str, rows: pd.DataFrame) -> list[int]:
        """The number of examples in each shard."""
        examples = list(zip(files.locations(rows), rows["label"], rows["group"], strict=True))
        sizes = rows["size"]
        parts = parallel.chunks(examples, -(-len(rows) // (1 + int(sizes.sum()) // _SHARD_BYTES)))
        lengths = []
        for number, part in enumerate(parts):
            name = f"{_NAME}-{split or shards.UNSPLIT}.tfrecord-{number:05d}-of-{len(parts):05d}"
            lengths.append(0)
            with self._tf.io.TFRecordWriter(os.fspath(self._folder / name)) as shard:
                for records in parallel.in_threads(self._records, parallel.chunks(part, 64)):
                    for record in records:
                        shard.write(record)
                    lengths[-1] += len(records)
                    self._done += len(records)
                    self._progress(Advance("packing", self._done + len(self.skipped), self._total))
        return lengths

    def _records(self, examples: Sequence[tuple[files.Location, str, str]]) -> list[bytes]:
        records = []
        for location, label, group in examples:
            try:
                image = _original_bytes(location)
            except decode.Unreadable as problem:
                self.skipped.append((location.id, str(problem)))
                continue
            example = self._tf.train.Example()
            fields = example.features.feature
            for key, value in {"id": location.id, "group": group}.items():
                fields[key].bytes_list.value.append(value.encode())
            fields["image"].bytes_list.value.append(image)
            fields["label"].int64_list.value.append(self._numbers[label])
            records.append(example.SerializeToString(deterministic=True))
        return records


def _original_bytes(location: files.Location) -> bytes:
    try:
        stored = decode.read_stored(location)
    except decode.NeedsTiles:
        raise decode.Unreadable("slides are read from their own files, not from shards") from None
    if isinstance(stored, bytes):
        return stored
    if stored.dtype in (np.uint8, np.uint16):  # a row has no file of its own; PNG keeps it exactly
        return cv2.imencode(".png", stored[..., ::-1])[1].tobytes()
    import tifffile

    tiff = io.BytesIO()
    tifffile.imwrite(tiff, stored, photometric="rgb" if stored.shape[2] == 3 else "minisblack")
    return tiff.getvalue()


def _describe(folder: Path, names: Sequence[str], lengths: dict[str, list[int]]) -> None:
    tfds: Any = shards.tfds()
    features = {
        "image": tfds.features.Tensor(shape=(), dtype=np.str_),  # TensorFlow cannot decode TIFF
        "label": tfds.features.ClassLabel(names=list(names)),
        "id": tfds.features.Text(),
        "group": tfds.features.Text(),
    }
    tfds.folder_dataset.write_metadata(
        data_dir=os.fspath(folder),
        features=tfds.features.FeaturesDict(features),
        split_infos=[
            tfds.core.SplitInfo(name=s, shard_lengths=n, num_bytes=0) for s, n in lengths.items()
        ],
        version="1.0.0",
        supervised_keys=("image", "label"),
        check_data=False,
    )
