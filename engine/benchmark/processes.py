"""Running one contender in its own process, and what it cost."""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine import host, storage
from engine.benchmark.job import Job, Result
from engine.errors import PatchjetError

# A contender's program, and the packages that it cannot run without.
_PROGRAMS = {
    "patchjet": ("engine.benchmark.probes", ()),
    "keras": ("engine.benchmark.peers.keras_peer", ("tensorflow", "keras", "PIL")),
    "pytorch": ("engine.benchmark.peers.torch_peer", ("torch",)),
    "tf.data": ("engine.benchmark.peers.tfdata_peer", ("tensorflow",)),
}
_PACKAGES = ("jax", "flax", "optax", "numpy", "tensorflow", "tensorflow-cpu", "keras", "torch")


def machine() -> Result:
    """The hardware and versions that a figure belongs to."""
    processor = platform.processor()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if "model name" in line).split(":")[1].strip()
    gpus = []
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        gpus = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    hardware = {"processor": processor, "cores": host.cores(), "gpus": gpus}
    return {"hardware": hardware, "versions": versions}


def run_python(arguments: list[str], cache: Path, status: int = 0, **variables: str) -> Result:
    """Wall time, peak memory and output of a Python process that keeps its caches in `cache`."""
    environment = {
        **{variable: str(value) for (variable, _), value in host.ALLOCATOR.items()},
        "HF_HOME": str(host.user_cache().parent / "huggingface"),  # downloads are not timed twice
        **os.environ,
        **variables,
        "XDG_CACHE_HOME": str(cache),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)]),
    }
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, stdout=output, stderr=log, env=environment)
        _, ending, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(ending)
        output.seek(0)
        log.seek(0)
        if process.returncode != status:
            raise PatchjetError(f"{' '.join(arguments)} failed:\n{log.read()[-2000:]}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {"seconds": seconds, "peak_gb": peak / 1e9, "output": output.read()}


def run_job(contender: str, job: Job, cache: Path) -> Result:
    program, needs = _PROGRAMS[contender]
    for package in needs:
        if importlib.util.find_spec(package) is None:
            return {"missing": f"{package} is not installed"}
    result = run_python(["-m", program, json.dumps(job)], cache)
    return json.loads(result.pop("output").splitlines()[-1]) | result


def remembered(identity: list[Any], measure: Callable[[], Result]) -> Result:
    """`measure()`, unless this machine has already measured what `identity` describes."""
    key = json.dumps([*identity, machine(), platform.node()], sort_keys=True).encode()
    path = host.cache_folder("", "benchmark") / f"{hashlib.sha256(key).hexdigest()}.json"
    if path.exists():
        return json.loads(path.read_text())
    result = measure()
    if "missing" not in result:
        storage.write_json(path, result)
    return result
