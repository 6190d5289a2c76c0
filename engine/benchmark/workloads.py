"""The files that suites work on, made from the user's patches or from generated ones."""

import functools
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from engine import host, parallel, recipes
from engine.data import files
from engine.data.pixels import decode
from engine.data.sources import synthetic
from engine.errors import UserError

_SIDE = 96
_ENCODING = {".tif": [cv2.IMWRITE_TIFF_COMPRESSION, 1], ".jpg": [cv2.IMWRITE_JPEG_QUALITY, 75]}


@dataclass(frozen=True)
class Folder:
    """Images for patchjet, and the same ones as a manifest for the peers."""

    path: str
    manifest: str
    count: int


class Workloads:
    def __init__(self, data: str, scratch: Path) -> None:
        self._data, self._scratch = data, scratch

    @functools.cached_property
    def index(self) -> pd.DataFrame:
        data = self._data or synthetic.generated(host.cache_folder("", "generated"), 2000, _SIDE)
        index = recipes.find(recipes.configure("pcam", data=data))
        index = index[index["label"] != ""]
        if index["label"].nunique() != 2:
            raise UserError("The benchmark needs --data with two classes.")
        return index.assign(label=pd.factorize(index["label"], sort=True)[0])

    @functools.cached_property
    def _patches(self) -> tuple[np.ndarray, np.ndarray]:
        sample = self.index.sample(min(len(self.index), 8192), random_state=0)
        form = decode.PixelFormat(_SIDE, 3, "area", 0)
        return decode.decode(files.locations(sample), form).pixels, sample["label"].to_numpy()

    def _distinct(self, number: int) -> tuple[np.ndarray, int]:
        """Patch `number`. Beyond those at hand they come again, rolled, so that all differ."""
        pixels, labels = self._patches
        lap, row = divmod(number, len(pixels))
        return np.roll(pixels[row], divmod(lap, _SIDE), (0, 1)), int(labels[row])

    def folder(self, count: int, suffix: str = ".tif", labelled: bool = True) -> Folder:
        """Kaggle's layout: uncompressed TIFFs in train/ with a label table, or in test/ without."""
        root = self._scratch / f"{count}_{suffix[1:]}_{'train' if labelled else 'test'}"
        images, manifest = root / ("train" if labelled else "test"), root.with_suffix(".csv")
        if not manifest.exists():
            images.mkdir(parents=True)
            self._distinct(0)  # decodes once, before the threads start

            def write(number: int) -> tuple[str, int]:
                (image, label), path = self._distinct(number), images / f"{number:040x}{suffix}"
                cv2.imwrite(str(path), image[..., ::-1], _ENCODING[suffix])
                return str(path), label

            written = parallel.in_threads(
                lambda part: list(map(write, part)), parallel.chunks(range(count), 256)
            )
            rows = pd.DataFrame(itertools.chain.from_iterable(written), columns=["path", "label"])
            rows["split"] = np.where(rows.index % 5, "train", "valid") if labelled else "test"
            if labelled:
                table = rows.assign(path=[Path(path).stem for path in rows["path"]])
                table.rename(columns={"path": "id"}).to_csv(root / "train_labels.csv", index=False)
            rows.to_csv(manifest, index=False)
        return Folder(str(root), str(manifest), count)

    def findings(self, folder: Folder) -> Path:
        """The same images under a table of 14 findings, of which the first is their class."""
        root, table = (
            Path(f"{folder.path}_findings"),
            pd.read_csv(f"{folder.path}/train_labels.csv", dtype=str),
        )
        shutil.copytree(Path(folder.path, "train"), root / "train", copy_function=os.link)
        cells = np.random.default_rng(0).random((len(table), 14)) < np.linspace(0.5, 0.05, 14)
        cells[:, 0] = table["label"] == "1"
        names = np.array([f"finding{number}" for number in range(14)])
        labels = ["|".join(names[row]) or "No Finding" for row in cells]
        table.assign(label=labels).to_csv(root / "train_labels.csv", index=False)
        return root

    def dicom(self, count: int, side: int) -> Path:
        """Class folders of uncompressed 12-bit squares, with a rescale and a window."""
        import pydicom

        root, header = self._scratch / f"{count}_dicom{side}", pydicom.Dataset()
        header.SOPClassUID, header.file_meta = pydicom.uid.CTImageStorage, pydicom.FileMetaDataset()
        header.RescaleSlope, header.RescaleIntercept = 1, -1024
        header.WindowCenter, header.WindowWidth = 1000, 3000
        for number in range(count):
            image, label = self._distinct(number)
            grey = cv2.resize(image[..., 1].astype(np.uint16) * 16, (side, side))
            header.set_pixel_data(grey, "MONOCHROME2", 12)
            header.PatientID = str(number // 2)
            (root / str(label)).mkdir(parents=True, exist_ok=True)
            header.save_as(root / str(label) / f"{number}.dcm", enforce_file_format=True)
        return root

    def bags(self, count: int) -> Path:
        """CLAM's layout, with 250 to 750 tiles of 384 features to a slide."""
        import h5py

        root, rng = self._scratch / f"{count}_bags", np.random.default_rng(0)
        root.mkdir()
        for number in range(count):
            tiles = (250, 750, 400, 600)[number // 2 % 4]
            with h5py.File(root / f"{number}.h5", "w") as file:
                file["features"] = rng.standard_normal((tiles, 384), np.float32)
                file["coords"] = 256 * np.stack(np.divmod(np.arange(tiles), 32), 1)
        table = pd.DataFrame({"slide_id": range(count), "label": np.arange(count) % 2})
        table["split"] = np.where(table.index % 5, "train", "valid")
        table.to_csv(root / "labels.csv", index=False)
        return root

    @functools.cached_property
    def transformer(self) -> Path:
        """A folder as timm publishes it, with DINOv2-small's shapes and random weights."""
        import safetensors.numpy

        width, root = 384, self._scratch / "transformer"
        block: dict[str, tuple[int, ...]] = {"norm1": (), "attn.qkv": (3, 1), "attn.proj": (1, 1)}
        block |= {"norm2": (), "mlp.fc1": (4, 1), "mlp.fc2": (1, 4)}
        layers: dict[str, tuple[int, ...]] = {
            "patch_embed.proj": (width, 3, 14, 14),
            "norm": (width,),
        }
        shapes: dict[str, tuple[int, ...]] = {
            "cls_token": (1, 1, width),
            "pos_embed": (1, 257, width),
        }
        for number in range(12):
            for name, times in block.items():
                layers[f"blocks.{number}.{name}"] = tuple(width * n for n in times or (1,))
            shapes |= {f"blocks.{number}.ls{n}.gamma": (width,) for n in (1, 2)}
        for name, shape in layers.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        rng = np.random.default_rng(0)
        tensors = {name: rng.standard_normal(own, np.float32) / 30 for name, own in shapes.items()}
        root.mkdir()
        safetensors.numpy.save_file(tensors, root / "model.safetensors")
        inputs = {"input_size": 224, "mean": [0.5] * 3, "std": [0.25] * 3}
        card = {"architecture": "vit_small_patch14_dinov2", "pretrained_cfg": inputs}
        (root / "config.json").write_text(json.dumps(card))
        return root

    def slide(self, side: int) -> Path:
        """A JPEG-tiled pyramid at PCam's resolution, paved with patches in a disc of tissue."""
        import tifffile

        path, tile = self._scratch / f"slide{side}.tiff", 256
        mosaics = np.resize(self._patches[0], (64, 3, 3, _SIDE, _SIDE, 3)).swapaxes(2, 3)
        paving = mosaics.reshape(64, 3 * _SIDE, 3 * _SIDE, 3)[:, :tile, :tile]
        glass = np.full((tile, tile, 3), 243, np.uint8)
        encoded = [cv2.imencode(".jpg", rgb[..., ::-1])[1].tobytes() for rgb in (*paving, glass)]

        def tiles(length: int) -> Iterator[bytes]:
            across = -(-length // tile)
            for number, (row, column) in enumerate(np.ndindex(across, across)):
                offset = (np.array([row, column]) + 0.5) * tile / length - 0.5
                yield encoded[number % len(paving) if np.hypot(*offset) < 0.3 else -1]

        with tifffile.TiffWriter(path, bigtiff=True) as writer:
            for level in range(3):
                length, per_centimetre = side // 4**level, 1e4 / 0.972 / 4**level
                writer.write(
                    tiles(length),
                    shape=(length, length, 3),
                    dtype="uint8",
                    tile=(tile, tile),
                    compression="zlib",
                    photometric="rgb",
                    subfiletype=min(level, 1),
                    resolution=(per_centimetre,) * 2,
                    resolutionunit="centimeter",
                )
        # tifffile wants a JPEG codec even for tiles that are encoded, so they are relabelled here.
        with tifffile.TiffFile(path, mode="r+") as written:
            for page in written.pages:
                tags = page.aspage().tags
                tags["Compression"].overwrite(tifffile.COMPRESSION.JPEG)
                tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC.YCBCR)
        return path
