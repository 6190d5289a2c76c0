"""Setting up JAX, and the one-axis mesh that batches are split over."""

import contextlib
import functools
import glob
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from engine import allocator, host
from engine.errors import UserError
from engine.models import kernels
from engine.progress import Note, Progress
from engine.training import cluster, traces

AXIS = "devices"
_MOST_CPU_DEVICES = 8  # beyond this, each device's share of a batch is too small to pay
_SMALL_GPU_BYTES = 8 * 10**9  # assumed when the allocator keeps no statistics
_QUEUE_SECONDS = 0.5  # between the moments at which the host waits for the devices
_XLA_CACHES = "xla_gpu_per_fusion_autotune_cache_dir"  # JAX's default


def prepare(cpu_devices: int = 0) -> None:
    """Fast settings for this process. Whatever the user has set stays."""
    allocator.keep_large_buffers()
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not chosen:
        with contextlib.suppress(RuntimeError):  # the caller has already started JAX
            _start_cpu_devices(cpu_devices or min(host.cores(), _MOST_CPU_DEVICES))
    _cache_programs()


def _cache_programs() -> None:
    # Processes tune a GPU's kernels together, so one that finds a result cached and skips its part
    # leaves the others waiting. That holds for XLA's own caches, and for whole programs.
    xla_caches = "jax_persistent_cache_enable_xla_caches"
    if xla_caches.upper() not in os.environ and jax.config.values[xla_caches] == _XLA_CACHES:
        jax.config.update(xla_caches, "none")
    tuned_together = jax.distributed.is_initialized() and _has_gpu()
    if jax.config.values["jax_compilation_cache_dir"] is None and not tuned_together:
        # Never below --cache_dir, which may be shared: whoever writes here can run code.
        with contextlib.suppress(UserError):  # having no folder only costs compile time
            jax.config.update("jax_compilation_cache_dir", str(host.cache_folder("", "compiled")))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _start_cpu_devices(count: int) -> None:
    """XLA splits few of its operations over cores, but it runs devices side by side."""
    jax.config.update("jax_num_cpu_devices", count)
    if count == host.cores() and not _has_gpu():
        # Or each device would also hand work to the busy cores.
        with host.variable_set("PJRT_NPROC", "1"):
            jax.devices()


def _has_gpu() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*"))


def mention_idle_gpu(progress: Progress) -> None:
    if jax.default_backend() == "cpu" and _has_gpu():
        remedy = "Install 'jax[cuda13]', or 'jax[cuda12]' for a V100 or a driver before 580."
        progress(Note(f"This machine has a GPU, but JAX is using the CPU. {remedy}"))


def by_lane(
    batch_size: int, most_devices: int | None = None, among: Sequence[Any] = ()
) -> NamedSharding:
    """Splits the first axis over all devices, unless there are more of them than lanes."""
    devices = among or jax.devices()
    if jax.process_count() == 1:
        devices = devices[:most_devices][:batch_size]
    return split_over(devices)


def split_over(devices: Sequence[Any]) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), (AXIS,)), jax.P(AXIS))


def everywhere(sharding: NamedSharding) -> NamedSharding:
    return NamedSharding(sharding.mesh, jax.P())


def compiled(
    work: Callable[..., Any],
    sharding: NamedSharding,
    result: Any,
    deterministic: bool,
    identity: object,
    **options: Any,
) -> Any:
    """jit of `work(kernels, shared, own lanes)` on each device. It does any summing by hand.

    It gives a pair of arrays, or if `result` is not split, the shared argument anew. With an
    `identity`, as `traces.kept` wants it, later processes need not trace it.
    """
    on, given = kernels.for_devices(sharding), (jax.P(), sharding.spec)
    each = jax.shard_map(in_specs=given, out_specs=result, mesh=sharding.mesh, check_vma=False)
    program: Any = each(functools.partial(work, on))
    if identity and jax.process_count() == 1:
        shardings = everywhere(sharding), sharding
        like = (lambda shared, _: shared) if result == jax.P() else (lambda *_: (0, 0))
        program = traces.kept(program, (identity, type(on)), shardings, like)
    chosen = (on.compiler_options or {}) | repeatable(deterministic)
    return jax.jit(program, compiler_options=chosen, **options)


def repeatable(wanted: bool) -> dict[str, Any]:
    """Compiler options under which a GPU gives the same bits every time, as a CPU does anyway."""
    return {"xla_gpu_deterministic_ops": True} if wanted else {}


def compute_type(precision: str) -> str:
    if precision != "auto":
        return precision
    capability = getattr(jax.local_devices()[0], "compute_capability", "0")
    return "bfloat16" if float(capability) >= 8 else "float32"  # older GPUs only emulate it


def next_queue(dispatches: int, seconds: float) -> int:
    """Dispatches to queue before the host waits again, after so many took so long."""
    # With a long queue, XLA on a CPU blocks a thread that an all-reduce needs, and hangs.
    most = 8 if jax.default_backend() == "cpu" else 256
    return max(1, min(math.ceil(dispatches * _QUEUE_SECONDS / seconds), most))


def batches_per_call(batches: int) -> int:
    """Of so many to score. On a CPU those of one call reuse warm memory, which saves a tenth."""
    return 8 if jax.default_backend() == "cpu" and batches >= 64 else 1


def free_bytes() -> int:
    """Room for resident examples, over all of the job's devices."""
    share = host.free_memory() // cluster.processes_on_this_node()
    if jax.default_backend() == "cpu":
        return (share - 2 * 10**9) * jax.process_count()  # 2 GB for the step
    memory = [device.memory_stats() or {} for device in jax.local_devices()]
    least = min(m.get("bytes_limit", _SMALL_GPU_BYTES) - m.get("bytes_in_use", 0) for m in memory)
    # Half is left for activations, and each device's part passes through the host.
    return min(least // 2, share // len(memory)) * jax.device_count()
