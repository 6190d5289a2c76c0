"""The rules that keep an output from replacing an input or another job's results."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import filelock

from engine import storage
from engine.errors import UserError
from engine.runs.formats import FORMAT

_MARKERS = ("split.csv", "sweep.json", "baseline.json", "runs.csv")
_RESULTS = re.compile(
    r"(config|metrics|sweep|baseline)\.json|report\.html|"
    r"(split|history|predictions|skipped|results|runs)\.csv"
)


@contextlib.contextmanager
def claimed(path: Path, marker: str) -> Iterator[None]:
    """Holds the folder for this job. It must be new, empty, or have the `marker` file."""
    if path.is_file():
        raise UserError(f"{path} is a file. Give a folder as --workdir.")
    if not (path / marker).exists() and any(path.glob("[!.]*")):
        raise UserError(f"{path} already holds files. Choose a new --workdir.")
    with locked(path):
        yield


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another job is using {path}. Wait, or choose another.") from None
    with lock:
        yield


def mark(path: Path) -> None:
    """Says whose folder this is, so that the same job may take it again after a crash."""
    if not path.exists():
        storage.write_json(path, {"format": FORMAT})


def require_replaceable(path: Path, earlier: str = "", new: str = "") -> None:
    """`path` is no job's result. With `earlier`, it is also empty, `new`, or begins like that."""
    path = path.resolve()
    if _RESULTS.fullmatch(path.name) and any((path.parent / name).exists() for name in _MARKERS):
        raise UserError(f"The output would replace {path}, a job's result. Change --output.")
    if earlier and path.is_file():
        with path.open(encoding="utf-8", errors="replace") as existing:
            start = existing.read(max(2**20, len(new) + 1))
        if start not in ("", new) and not re.match(earlier, start):
            raise UserError(
                f"The output would replace {path}, which this command did not write. "
                "Choose another --output, or delete that file."
            )
