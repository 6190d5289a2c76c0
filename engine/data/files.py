"""Listing and reading the files of a folder or a zip, which look alike to all other code."""

import contextlib
import functools
import gzip
import io
import os
import re
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
import numpy as np
import pandas as pd
import xxhash

from engine import host, storage
from engine.data import clutter
from engine.errors import UserError, some

MISSING = "missing"
MAX_UNPACKED_BYTES = 2 * 10**12
MAX_EXPANSION = 200  # of an archive past 1 GB; photographs and tissue stay below 10
READ_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


class Location(NamedTuple):
    """Where an example's bytes are. An index has a column for each field."""

    id: str
    kind: str  # file, zip, shard, hdf5, npy or missing
    file: str
    offset: int  # member of a zip, byte of a shard, or row of an array
    size: int
    stamp: int  # changes when the bytes do

    @property
    def exists(self) -> bool:
        return self.kind != MISSING

    @property
    def is_whole_file(self) -> bool:
        return self.kind in ("file", "zip")


def missing(name: str) -> Location:
    return Location(name, MISSING, "", 0, 0, 0)


def neighbours(index: pd.DataFrame) -> bool:
    """Whether examples that follow each other are best read together."""
    return bool((index.filter(["kind"])[:1] == "shard").any(axis=None))


def locations(index: pd.DataFrame) -> list[Location]:
    return list(map(Location, *(index[field].tolist() for field in Location._fields)))


def digest(index: pd.DataFrame) -> str:
    """It changes when any of these files does, or their names or order."""
    hashed = xxhash.xxh3_128()
    for field in ("id", "file"):
        hashed.update("\0".join([*index[field].tolist(), ""]).encode(errors="surrogatepass"))
    for field in ("offset", "size", "stamp"):
        hashed.update(repr(index[field].tolist()).encode())
    return hashed.hexdigest()


def as_index(found: list[Location]) -> pd.DataFrame:
    _require_utf8([location.id for location in found])
    return pd.DataFrame(found, columns=list(Location._fields)).astype({"id": str})


def _require_utf8(names: list[str]) -> None:
    try:
        "".join(names).encode()
    except UnicodeEncodeError as error:
        name = error.object[max(0, error.start - 20) : error.end + 20]
        raise UserError(f"The file name near {name!a} is not UTF-8. Rename it.") from None


def of_file(path: str | Path, name: str) -> Location:
    size, stamp = _size_and_stamp(path)
    return Location(name, "file" if size >= 0 else MISSING, str(path), 0, max(size, 0), stamp)


def _size_and_stamp(path: str | Path, folder: int | None = None) -> tuple[int, int]:
    """The size is -1 if there is no such file."""
    try:
        status = os.stat(path, dir_fd=folder)
    except OSError:
        return -1, 0
    return status.st_size, status.st_mtime_ns ^ (status.st_ctime_ns << 1)


def list_files(path: Path, cache_dir: str = "") -> pd.DataFrame:
    """Every file below `path`, sorted by id, which is its path from there."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Check --data.")
    path = path.absolute()
    if path.is_dir():
        listing = clutter.without_outputs(_folder_index(path))
    elif path.suffix.lower() in (".zip", ".npz"):
        listing = clutter.without_outputs(as_index(sorted(_members(path, ""))))
    else:
        listing = as_index([of_file(path, path.name)])
    zips = locations(named(listing, r"\.(?:zip|npz)$"))
    if zips and images_in(listing).empty:  # Kaggle wraps zips in a zip
        found = locations(listing)
        for inner in zips:
            found += _members(local_path(inner, cache_dir), inner.id[:-4] + "/")
        return as_index(sorted(found))
    return listing


def named(listing: pd.DataFrame, pattern: str) -> pd.DataFrame:
    return listing[listing["id"].str.count(f"(?i){pattern}") > 0]


def images_in(listing: pd.DataFrame) -> pd.DataFrame:
    return listing[listing["id"].str.count(clutter.NOT_IMAGES) == 0].reset_index(drop=True)


def among(ids: pd.Series, others: pd.Series) -> np.ndarray:
    """As `isin`, which takes seconds for many strings."""
    return pd.Index(others.unique()).get_indexer(pd.Index(ids)) >= 0


def require_all(ids: pd.Series, found: pd.Series, source: str) -> None:
    if len(gone := ids[~among(ids, found)]):
        raise UserError(f"{len(gone):,} examples of the run are not in {source}: {some(gone)}.")


def _folder_index(root: Path) -> pd.DataFrame:
    """Built by column, which takes half the time of an object for each file."""
    names = sorted(_walk(str(root), "", ()))
    _require_utf8(names)
    folder = os.open(root, os.O_RDONLY)
    try:
        states = (_size_and_stamp(name, folder) for name in names)
        sizes, stamps = np.fromiter(states, (np.int64, 2), len(names)).T
    finally:
        os.close(folder)
    index = pd.DataFrame({"id": pd.Series(names, dtype=str), "kind": "file"})
    index.loc[sizes < 0, "kind"] = MISSING
    paths = os.path.join(root, "") + index["id"]
    return index.assign(file=paths, offset=0, size=np.maximum(sizes, 0), stamp=stamps)


def _walk(folder: str, prefix: str, ancestors: tuple[str, ...]) -> list[str]:
    real, names = os.path.realpath(folder), []
    if real in ancestors:  # a link back up the tree
        return []
    with os.scandir(folder) as entries:
        for entry in entries:
            if clutter.HIDDEN.match(entry.name):
                continue
            if entry.is_dir():
                names += _walk(entry.path, f"{prefix}{entry.name}/", (*ancestors, real))
            else:
                names.append(prefix + entry.name)
    return names


def _members(path: Path, prefix: str) -> Iterator[Location]:
    try:
        members = _archive(str(path)).infolist()
    except zipfile.BadZipFile:
        raise UserError(f"{path} is not a whole zip file. Download it again.") from None
    _check_expansion(path.name, path.stat().st_size, sum(member.file_size for member in members))
    for position, member in enumerate(members):
        parts = [part for part in re.split(r"[/\\]", member.filename) if part != "."]
        if parts[-1] and not any(part != ".." and clutter.HIDDEN.match(part) for part in parts):
            name = prefix + "/".join(parts)
            yield Location(name, "zip", str(path), position, member.file_size, member.CRC)


def _check_expansion(name: str, packed: int, unpacked: int) -> None:
    if unpacked > min(MAX_UNPACKED_BYTES, max(10**9, MAX_EXPANSION * packed)):
        raise UserError(
            f"{name} unpacks to {unpacked / 1e9:,.1f} GB or more. The limit is {MAX_EXPANSION} "
            "times an archive's size, and 2 TB. If you trust it, unpack it yourself."
        )


def _archive(path: str) -> zipfile.ZipFile:
    return _open_archive(of_file(path, ""))


@functools.lru_cache(maxsize=4)
def _open_archive(version: Location) -> zipfile.ZipFile:
    return zipfile.ZipFile(_Shared(version.file))


class _Shared(io.FileIO):
    """A file with a position for each thread. Some Pythons' zipfile races on a common one."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._own = threading.local()

    def __del__(self) -> None:
        self.close()

    def tell(self) -> int:
        return getattr(self._own, "position", 0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        start = self._size() if whence == os.SEEK_END else self.tell() * (whence == os.SEEK_CUR)
        self._own.position = max(0, start + offset)
        return self._own.position

    def read(self, size: int | None = -1) -> bytes:
        wanted = self._size() - self.tell() if size is None or size < 0 else size
        data = os.pread(self.fileno(), wanted, self.tell())
        self.seek(len(data), os.SEEK_CUR)
        return data

    def _size(self) -> int:
        return os.fstat(self.fileno()).st_size


def open_file(location: Location) -> IO[bytes]:
    if location.kind == "zip":
        archive = _archive(location.file)
        return archive.open(archive.filelist[location.offset])
    return open(location.file, "rb")


def read(location: Location) -> bytes | np.ndarray:
    if location.kind == "hdf5":
        return array(location._replace(id=location.file, offset=0), "x")[location.offset]
    if location.kind == "npy":
        row = mapped(location._replace(id=location.file, offset=0))[location.offset]
        return np.atleast_3d(np.array(row, row.dtype.newbyteorder("="), order="C"))
    return read_bytes(location)


@functools.lru_cache(maxsize=8)
def mapped(version: Location) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(version.file, "r")
    except (OSError, ValueError, EOFError):
        raise UserError(f"{version.id} is not a whole NumPy array of numbers or text.") from None


@functools.lru_cache(maxsize=8)
def array(version: Location, key: str) -> Any:
    import h5py

    try:
        return h5py.File(version.file, "r", locking=False, rdcc_nbytes=2**28)[key]
    except (OSError, KeyError) as error:
        raise UserError(f"{version.id} is not a whole HDF5 file with {key} ({error}).") from None


def read_bytes(location: Location) -> bytes:
    if location.kind == "zip":
        with open_file(location) as member:
            return member.read(location.size)
    descriptor = os.open(location.file, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.pread(descriptor, location.size, location.offset)
    finally:
        os.close(descriptor)


def read_ahead(found: Iterable[Location]) -> None:
    """Asks for loose files all at once. Read one by one, each would wait for the disk."""
    for location in found:
        if location.kind == "file":
            with contextlib.suppress(OSError):  # reading it will say what is wrong
                descriptor = os.open(location.file, os.O_RDONLY | os.O_NONBLOCK)
                host.advise(descriptor, "WILLNEED", 0, location.size)
                os.close(descriptor)


def local_path(location: Location, cache_dir: str) -> Path:
    """A real, uncompressed file for libraries that seek; unpacked into the cache if need be."""
    gzipped = location.id.lower().endswith(".gz")
    if location.kind != "zip" and not gzipped:
        return Path(location.file)
    # The name is a hash, so no path inside an archive decides where anything is written.
    name = xxhash.xxh3_64_hexdigest(ascii(location).encode())
    path = host.cache_folder(cache_dir, "unpacked") / name
    with filelock.FileLock(f"{path}.lock"):
        if not path.exists():
            with storage.replacing(path) as partial, partial.open("wb") as copy:
                for block in _blocks(location, gzipped):
                    copy.write(block)
                    _check_expansion(location.id, location.size, copy.tell())
    return path


def _blocks(location: Location, gzipped: bool) -> Iterator[bytes]:
    try:
        with open_file(location) as packed:
            source = gzip.GzipFile(fileobj=packed) if gzipped else packed
            while block := source.read(1 << 24):
                yield block
    except READ_ERRORS as error:
        raise UserError(f"{location.id} is damaged ({error}). Download it again.") from None
