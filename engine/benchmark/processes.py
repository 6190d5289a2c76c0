"""Running one contender in its own process, and what it cost."""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from engine import allocator, host, storage
from engine.benchmark.job import TURNS, Job, Result
from engine.errors import PatchjetError

# A contender's program, and the packages that it cannot run without.
_PROGRAMS = {
    "patchjet": ("engine.benchmark.probes", ()),
    "keras": ("engine.benchmark.peers.keras_peer", ("tensorflow", "keras", "PIL")),
    "pytorch": ("engine.benchmark.peers.torch_peer", ("torch",)),
    "pytorch, fine-tuned": ("engine.benchmark.peers.torch_small", ("torch",)),
    "tf.data": ("engine.benchmark.peers.tfdata_peer", ("tensorflow",)),
    "onnxruntime": ("engine.benchmark.peers.runtime_peer", ("onnxruntime",)),
    "openvino": ("engine.benchmark.peers.runtime_peer", ("openvino",)),
    "pydicom": ("engine.benchmark.peers.pydicom_peer", ("pydicom",)),
}
_PACKAGES = ["jax", "flax", "optax", "numpy", "tensorflow", "tensorflow-cpu", "keras", "torch"]
_PACKAGES += ["onnxruntime", "openvino"]
_VECTORS = {"amx_tile": "AMX", "avx512f": "AVX-512", "avx2": "AVX2", "sve": "SVE", "asimd": "NEON"}
Running = Generator[None, None, Result]  # yields whenever its process waits for a turn


def _processor() -> Result:
    """A virtual machine's name for it may say little, so its family and model go along."""
    stated: dict[str, str] = {}
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        stated = {line.split(":")[0].strip(): line.partition(":")[2].strip() for line in lines}
    flags = stated.get("flags", stated.get("Features", "")).split()
    return {
        "processor": stated.get("model name", platform.processor()),
        "family": stated.get("cpu family"),
        "model": stated.get("model"),
        "vectors": [name for flag, name in _VECTORS.items() if flag in flags],
    }


def machine() -> Result:
    """The hardware and versions that a figure belongs to."""
    gpus = []
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        gpus = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    hardware = _processor() | {"cores": host.cores(), "gpus": gpus}
    return {"hardware": hardware, "versions": versions}


def run_python(arguments: list[str], cache: Path, status: int = 0, **variables: str) -> Result:
    """Wall time, peak memory and output of a Python process that keeps its caches in `cache`."""
    return in_turns({"": _running(arguments, cache, status, **variables)})[""]


def in_turns(processes: dict[str, Running]) -> dict[str, Result]:
    """Lets one process run at a time, each until it waits or ends."""
    results: dict[str, Result] = {}
    with contextlib.ExitStack() as stack:
        for process in processes.values():
            stack.callback(process.close)
        while waiting := [name for name in processes if name not in results]:
            for name in waiting:
                try:
                    next(processes[name])
                except StopIteration as ended:
                    results[name] = ended.value
    return {name: results[name] for name in processes}


def _allocating(module: str) -> dict[str, str]:
    """The environment. Peers keep all their buffers, which suits them; our command sets its own."""
    if module == "engine":
        tunables = os.environ.get(allocator.TUNABLES, "").removesuffix(allocator.HUGE_PAGES)
        return os.environ | {allocator.TUNABLES: tunables.removesuffix(":")}
    settings = allocator.KEEPING if ".peers." in module else allocator.chosen()
    return {name: str(value) for name, value in settings.items()} | os.environ


def _running(arguments: list[str], cache: Path, status: int = 0, **variables: str) -> Running:
    environment = {
        "HF_HOME": str(host.user_cache().parent / "huggingface"),  # downloads are not timed twice
        **_allocating(arguments[1]),
        **variables,
        "XDG_CACHE_HOME": str(cache),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)]),
    }
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, stdout=output, stderr=log, env=environment)
        try:
            while os.WIFSTOPPED((ended := os.wait4(process.pid, os.WUNTRACED))[1]):
                yield
                os.kill(process.pid, signal.SIGCONT)
        except BaseException:  # a stopped process would stay for ever
            process.kill()
            process.wait()
            raise
        _, ending, usage = ended
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(ending)
        output.seek(0)
        log.seek(0)
        if process.returncode != status:
            raise PatchjetError(f"{' '.join(arguments)} failed:\n{log.read()[-2000:]}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {"seconds": seconds, "peak_gb": peak / 1e9, "output": output.read()}


def run_job(contender: str, job: Job, cache: Path) -> Result:
    return in_turns({contender: started(contender, job, cache)})[contender]


def started(contender: str, job: Job, cache: Path, turns: int = 0) -> Running:
    """With `turns`, it waits before each of so many timed bursts."""
    program, needs = _PROGRAMS[contender]
    for package in needs:
        if importlib.util.find_spec(package) is None:
            return {"missing": f"{package} is not installed"}
    arguments = ["-m", program, json.dumps(job._replace(runtime=contender))]
    # Those that take turns share a GPU's memory.
    shared = {TURNS: str(turns), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if turns else {}
    result = yield from _running(arguments, cache, 0, **shared)
    if turns:
        del result["seconds"]  # most of which it waited
    return json.loads(result.pop("output").splitlines()[-1]) | result


def remembered(identity: list[Any], make: Callable[[Path], Result]) -> tuple[Path, Result]:
    """What `make(path)` wrote and measured. A machine does that once for each `identity`."""
    key = json.dumps([*identity, machine(), platform.node()], sort_keys=True).encode()
    folder = host.cache_folder("", "benchmark") / hashlib.sha256(key).hexdigest()
    made, result = folder / "made", folder / "result.json"
    if not result.exists():
        shutil.rmtree(folder, ignore_errors=True)  # resuming would shorten the time
        folder.mkdir()
        storage.write_json(result, make(made))
    return made, json.loads(result.read_text())
