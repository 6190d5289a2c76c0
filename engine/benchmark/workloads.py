"""The files that suites work on, made from the user's patches or from generated ones."""

import functools
import itertools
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

    def slide(self, side: int) -> Path:
        """A JPEG-tiled pyramid at PCam's resolution, paved with patches in a disc of tissue."""
        import tifffile

        path, tile = self._scratch / "slide.tiff", 256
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
