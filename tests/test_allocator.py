import os
import subprocess
import sys

import pytest
from samples import ROOT

from engine import allocator

PROGRAM = """
import os, pathlib, platform, sys
from engine import allocator
allocator._POLICY = pathlib.Path(sys.argv[1])
platform.libc_ver = lambda: ("glibc", sys.argv[2])
allocator.restart_with_huge_pages()
print(os.environ["GLIBC_TUNABLES"], allocator.chosen()[allocator.LARGEST_KEPT] >> 20)
"""
OWN = "glibc.malloc.perturb=0"


@pytest.mark.parametrize(
    ("policy", "glibc", "as_file", "wanted"),
    [
        ("always [madvise] never", "2.36", True, f"{OWN}:{allocator.HUGE_PAGES} 128"),
        ("always [madvise] never", "2.36", False, f"{OWN} 1024"),
        ("always [madvise] never", "2.9", True, f"{OWN} 1024"),
        ("[always] madvise never", "2.36", True, f"{OWN} 128"),
        ("always madvise [never]", "2.36", True, f"{OWN} 1024"),
    ],
)
def test_large_buffers_are_returned_only_with_huge_pages(tmp_path, policy, glibc, as_file, wanted):
    (tmp_path / "policy").write_text(policy)
    (tmp_path / "program.py").write_text(PROGRAM)
    start = [tmp_path / "program.py"] if as_file else ["-c", PROGRAM]
    environment = os.environ | {"GLIBC_TUNABLES": OWN, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *start, tmp_path / "policy", glibc]
    assert subprocess.check_output(command, env=environment, text=True).strip() == wanted
