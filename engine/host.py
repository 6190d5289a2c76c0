"""What this process may use of the machine: cores, memory, and a cache folder."""

import contextlib
import functools
import gc
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from engine.errors import UserError

CACHE_PARTS = (
    *("pixels", "features", "unpacked", "arrays"),
    *("shards", "generated", "compiled", "benchmark"),
)
_CGROUPS = Path("/sys/fs/cgroup")


def collect_rarely() -> None:
    """Imports, listing and tracing make many objects, and little garbage."""
    gc.set_threshold(100_000)


@contextlib.contextmanager
def variable_set(name: str, value: str) -> Iterator[None]:
    """Sets an environment variable for a library that reads it on starting, unless the user has."""
    ours = name not in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if ours:
            os.environ.pop(name, None)


def advise(descriptor: int, advice: str, start: int, length: int) -> None:
    """posix_fadvise, which is only a hint, and which macOS and pipes lack."""
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fadvise(descriptor, start, length, getattr(os, f"POSIX_FADV_{advice}"))


def cores() -> int:
    """Cores that affinity and a container's quota leave to this process."""
    import joblib

    return joblib.cpu_count()


def free_memory(cgroups: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> int:
    """Bytes that can still be allocated, within a container's or a Slurm job's limit."""
    import psutil

    free = psutil.virtual_memory().available
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers == "":
            root, limit, usage, prefix = cgroups, "max", "current", ""
        elif "memory" in controllers.split(","):
            root, limit, usage = cgroups / "memory", "limit_in_bytes", "usage_in_bytes"
            prefix = "total_"
        else:
            continue
        for level in (Path(group), *Path(group).parents):  # a parent's limit binds its children
            folder = root / level.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # this level has no limit
                room = int((folder / f"memory.{limit}").read_text())
                room -= int((folder / f"memory.{usage}").read_text())
                words = (folder / "memory.stat").read_text().split()
                counters = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                # Cached files count as usage, but the kernel gives them up on demand.
                room += sum(counters[prefix + kind] for kind in ("active_file", "inactive_file"))
                free = min(free, room)
    return free


@functools.cache
def code_digest() -> str:
    """Of patchjet's source, for the keys of caches, so that no version has to be remembered."""
    import xxhash

    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, sources)))


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "patchjet"


def cache_roots(cache_dir: str) -> Iterator[Path]:
    """Where the cache may be, best first: folders of its own, so clearing touches nothing else."""
    by_user = f"patchjet-{os.geteuid()}"
    if cache_dir:
        below = Path(cache_dir).expanduser().absolute()
        yield from (below / "patchjet", below / by_user)
    else:
        with contextlib.suppress(RuntimeError):  # a container's user may have no home
            yield user_cache()
        with contextlib.suppress(FileNotFoundError):  # nor anywhere else to write
            yield Path(tempfile.gettempdir(), by_user)


def is_own(folder: Path) -> bool:
    """Whether this user can write there and owns it, along with any link that leads to it."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:  # a mount may map us to another owner
            return os.fstat(probe.fileno()).st_uid == folder.lstat().st_uid == folder.stat().st_uid
    except OSError:
        return False


def cache_folder(cache_dir: str, part: str) -> Path:
    """A part of the cache. It holds patients' pixels and programs, so only its owner may enter."""
    for root in cache_roots(cache_dir):
        if _make_private(root) and _make_private(root / part):
            return root / part
    raise UserError(
        f"There is nowhere to keep the cache: {' and '.join(map(str, cache_roots(cache_dir)))} "
        "cannot be written, or belong to another user. Name another folder with --cache_dir."
    )


def _make_private(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if own := is_own(folder):
        with contextlib.suppress(OSError):  # some mounts have no modes
            folder.chmod(0o700)
    return own
