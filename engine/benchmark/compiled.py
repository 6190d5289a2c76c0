"""Counts of what the real programs would do on H100s. They are compiled, and never run."""

import importlib.util
import json
from typing import Any

from engine import parallel, storage
from engine.benchmark import counts, processes
from engine.benchmark.bench import Bench
from engine.errors import UserError

_NO_CARD = {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
# Assumed, to turn counts into a bound and an estimate.
_MEMORY_BYTES_PER_SECOND, _LINK_BYTES_PER_SECOND = 3e12, 1e11
_LAUNCH_SECONDS, _ALL_REDUCE_SECONDS = 2e-6, 20e-6

SETTINGS: dict[str, dict[str, Any]] = {
    "pcam": {"config": "pcam"},
    # Statistics of each GPU's images, as PyTorch takes them.
    "cnn7_bn": {"config": "pcam:reference", "norm_group": 1024},
    "resnet18": {"config": "pcam", "model": "resnet18"},
}
_VIT = {"config": "images", "model": "vit", "image_size": 224}
_TRANSFORMERS = {
    "embed_dinov2_small": _VIT | {"transformer": "dinov2-small"},
    "vit_large": _VIT | {"transformer": "vit-large", "remat": True, "layer_decay": 0.9},
}
_TRAINED = {  # GPUs, and the batch over all of them
    "pcam": [(1, 512), (8, 512), (8, 4096)],
    "cnn7_bn": [(1, 1024), (8, 8192)],
    "resnet18": [(1, 512), (8, 4096)],
}


def suite(bench: Bench) -> None:
    if not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)):
        raise UserError(
            "--suite=compiled needs JAX's CUDA plugin, though no GPU. Install 'jax[cuda13]', "
            "which takes about 4.5 GB, best in an environment of its own."
        )
    jobs = [(name, "train", *sizes) for name, trained in _TRAINED.items() for sizes in trained]
    jobs += [(name, "score", gpus, 0) for name in SETTINGS for gpus in (1, 8)]
    jobs += [("embed_dinov2_small", "score", 1, 0), ("vit_large", "train", 1, 64)]
    programs = []
    for program, step in parallel.in_threads(lambda job: _counted(bench, *job), jobs):
        programs.append(program)
        storage.write_json(bench.output, {"programs": programs})
        bench.say(line(program, step))


def _counted(
    bench: Bench, name: str, kind: str, gpus: int, batch_size: int
) -> tuple[dict[str, Any], counts.Counts]:
    stem = "_".join(map(str, filter(None, (name, kind, gpus, batch_size))))
    hlo, written = f"{bench.output.stem}_hlo/{stem}.txt", bench.scratch / f"{stem}.txt"
    settings = (SETTINGS | _TRANSFORMERS)[name] | {"batch_size": batch_size}
    job = json.dumps([kind, gpus, settings, str(written)])
    result = processes.run_python(["-m", "engine.benchmark.h100", job], bench.cache, 0, **_NO_CARD)
    about = json.loads(result["output"].splitlines()[-1])
    (bench.output.parent / hlo).parent.mkdir(exist_ok=True)
    (bench.output.parent / hlo).write_text(text := written.read_text())
    step = counts.count(text).times(1 / about["steps_per_dispatch"])
    counted = {
        "launches_per_step": step.launches,
        "megabytes_per_image": step.moved_bytes * gpus / about["batch_size"] / 1e6,
        "all_reduces": step.all_reduces,
    }
    return {"config": name, "kind": kind, "gpus": gpus} | about | counted | {"hlo": hlo}, step


def line(program: dict[str, Any], step: counts.Counts) -> str:
    """The estimate lets nothing overlap: not traffic, launches or all-reduces."""
    traffic = step.moved_bytes / _MEMORY_BYTES_PER_SECOND
    exchange = step.all_reduces * _ALL_REDUCE_SECONDS + step.reduced_bytes / _LINK_BYTES_PER_SECOND
    seconds = traffic + step.launches * _LAUNCH_SECONDS + exchange
    return (
        "{config}, {kind}, {gpus} H100, batch {batch_size}: {launches_per_step:.0f} launches, "
        "{megabytes_per_image:.2f} MB an image, {all_reduces:.0f} all-reduces, {peak_gb:.1f} GB; "
    ).format(**program) + (
        f"at 3 TB/s that traffic allows {round(program['batch_size'] / traffic, -3):,.0f} "
        f"images/s; estimated step {1000 * seconds:.2f} ms"
    )
