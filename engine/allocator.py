"""Settings of glibc's allocator, which a training step on a CPU asks for one large buffer.

glibc returns such a buffer to the kernel when it is freed, and the next step faults it in anew.
Keeping it is quicker, but the heap then fragments, to several times the buffer's size. So the
largest ones are returned after all, if huge pages make faulting them in cheap.
"""

import contextlib
import ctypes
import os
import platform
import sys
from pathlib import Path

TUNABLES, HUGE_PAGES = "GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"
LARGEST_KEPT = "MALLOC_MMAP_THRESHOLD_"
KEEPING = {"MALLOC_TRIM_THRESHOLD_": 2**31 - 1, LARGEST_KEPT: 2**30, "MALLOC_ARENA_MAX": 1}
_OPTIONS = {"MALLOC_TRIM_THRESHOLD_": -1, LARGEST_KEPT: -3, "MALLOC_ARENA_MAX": -8}  # of mallopt
_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def keep_large_buffers() -> None:
    """Whatever the user's environment sets stays."""
    if platform.libc_ver()[0] == "glibc":
        for variable, value in chosen().items():
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(_OPTIONS[variable], value)


def chosen() -> dict[str, int]:
    asked = _must_be_asked() and HUGE_PAGES in os.environ.get(TUNABLES, "")
    return KEEPING | {LARGEST_KEPT: 2**27} if asked or "[always]" in _policy() else KEEPING


def restart_with_huge_pages() -> None:
    """glibc reads its tunables only at the start. A program that only calls ours is left alone."""
    tunables, given = os.environ.get(TUNABLES, ""), sys.orig_argv[1:]
    directly = given in (sys.argv, ["-m", "engine", *sys.argv[1:]])
    if directly and "hugetlb" not in tunables and _must_be_asked():
        wanted = ":".join(filter(None, (tunables, HUGE_PAGES)))
        os.execve(sys.executable, [sys.executable, *given], os.environ | {TUNABLES: wanted})


def _must_be_asked() -> bool:
    """Whether the kernel gives huge pages on request only, and this glibc can make that."""
    library, version = platform.libc_ver()
    recent = library == "glibc" and [int(n) for n in version.split(".")[:2]] >= [2, 35]
    return recent and "[madvise]" in _policy()


def _policy() -> str:
    with contextlib.suppress(OSError):
        return _POLICY.read_text()
    return ""
