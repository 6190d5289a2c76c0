"""Tile features in HDF5, as CLAM, TRIDENT and STAMP write them. Ours follow TRIDENT's layout."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from engine import storage
from engine.data import files
from engine.data.files import Location
from engine.data.pixels.problems import Unreadable

NAMES = r"(?<!_patches)\.h5$"  # TRIDENT's NAME_patches.h5 holds only coordinates
_BLOCK_VALUES = 2**22


class Places(NamedTuple):
    boxes: np.ndarray  # [tiles, 4]: left, top, right and bottom
    microns: float  # in a unit of those; 0 if unknown
    in_pixels: bool  # of level 0. STAMP's unit is the micron.
    origin: tuple[int, int] = (0, 0)  # of the slide's scanned area


@dataclass(frozen=True)
class FeatureFile:
    version: Location  # of a loose file

    @property
    def _features(self) -> Any:
        return _opened(self.version)[1]

    @property
    def shape(self) -> tuple[int, int]:
        return self._features.shape

    def stated(self, *names: str) -> Any:
        """The first of these attributes that the file has, wherever its writer puts them."""
        root, features = _opened(self.version)
        holders = [features, root, *([root["coords"]] if "coords" in root else [])]
        values = (holder.attrs.get(name) for name in names for holder in holders)
        texts = (value.decode() if isinstance(value, bytes) else value for value in values)
        return next((value for value in texts if str(value) != "None"), None)

    @property
    def encoder(self) -> str:
        return str(self.stated("encoder", "extractor") or "")

    def read(self, tiles: slice) -> np.ndarray:
        """float32 [tiles, features]"""
        with _naming_damage():
            return self._features[tiles].astype(np.float32, copy=False)

    def blocks(self) -> Iterator[np.ndarray]:
        count, step = self.shape[0], max(1, _BLOCK_VALUES // self.shape[1])
        for start in range(0, count, step):
            if not np.isfinite(block := self.read(slice(start, start + step))).all():
                raise Unreadable("has features that are not finite")
            yield block

    def ids(self) -> list[str]:
        """Of the pictures, if these are pictures' features."""
        return _opened(self.version)[0]["ids"].asstr()[:].tolist()

    def places(self) -> Places | None:
        root = _opened(self.version)[0]
        if "coords" not in root or root["coords"].shape != (self.shape[0], 2):
            return None
        corners, in_pixels = root["coords"][:].astype(float), self.stated("unit") != "um"
        gaps = np.concatenate([np.diff(np.unique(axis)) for axis in corners.T])
        side = self.stated("patch_size_level0" if in_pixels else "tile_size_um")
        if side is None:  # CLAM's tiles lie on one grid for each piece of tissue
            gaps = np.abs(np.diff(corners, axis=0)).max(1, initial=0) if len(gaps) else np.ones(1)
            side = np.median(gaps[gaps > 0])
        microns = float(self.stated("level0_microns_per_pixel") or 0) if in_pixels else 1.0
        x, y = (int(self.stated(f"bounds_{axis}") or 0) for axis in "xy")
        return Places(np.hstack([corners, corners + float(side)]), microns, in_pixels, (x, y))


def at(path: Path) -> FeatureFile:
    return FeatureFile(files.of_file(path, path.name))


@functools.lru_cache(maxsize=64)
def _opened(version: Location) -> tuple[Any, Any]:
    import h5py

    if not version.exists:
        raise Unreadable("no such file")
    with _naming_damage():
        root = h5py.File(version.file, "r", locking=False)
        features = next((root[name] for name in ("features", "feats") if name in root), None)
    if not isinstance(features, h5py.Dataset):
        raise Unreadable("holds neither `features` nor `feats`")
    if not features.size:
        raise Unreadable("the bag is empty")
    if features.ndim != 2 or features.dtype.kind not in "fiu":
        raise Unreadable(f"has {features.dtype} {list(features.shape)}, not numbers [tiles, width]")
    return root, features


@contextlib.contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError) as error:
        raise Unreadable(f"is not a whole HDF5 file ({error})") from None


def write(
    path: Path,
    blocks: Iterable[np.ndarray],
    about: Mapping[str, Any],
    rows: tuple[str, np.ndarray, Mapping[str, Any]],
) -> None:
    """`rows` is the name, values and attributes of what says whose features each row holds."""
    import h5py

    with storage.replacing(path) as partial, h5py.File(partial, "w", locking=False) as root:
        name, values, attributes = rows
        kind = h5py.string_dtype() if values.dtype == object else values.dtype
        root.create_dataset(name, data=values, dtype=kind).attrs.update(attributes)
        done = 0
        for block in blocks:
            features = root.require_dataset("features", (len(values), block.shape[1]), np.float32)
            features[done : (done := done + len(block))] = block
        features.attrs.update(about)
