"""Sharing out a job's GPUs among its processes, before JAX takes hold of any."""

import ctypes
import importlib.util

import jax

from engine.errors import UserError


def visible() -> list[str]:
    """The UUIDs of the GPUs that JAX would take here, in CUDA's order.

    Only the driver knows: Slurm and containers hide GPUs and number the rest from 0.
    """
    if jax.config.values["jax_platforms"] == "cpu" or not importlib.util.find_spec("jax_plugins"):
        return []
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):  # 0 is success
        return []
    found = []
    for number in range(count.value):
        cuda.cuDeviceGet(ctypes.byref(device), number)
        cuda.cuDeviceGetUuid_v2(uuid, device)  # which tells the MIG slices of one card apart
        found.append(uuid.raw.hex())
    return found


def dealt(seen: list[list[str]]) -> list[list[int]]:
    """From the GPUs that each process sees, the positions of those that it takes.

    No GPU is taken twice, and all processes take equally many, as JAX's gathers require.
    """
    for each in range(min(map(len, seen)), 0, -1):
        taken: set[str] = set()
        hands: list[list[int]] = [[] for _ in seen]
        for process, gpus in sorted(enumerate(seen), key=lambda pair: len(pair[1])):
            hands[process] = [n for n, gpu in enumerate(gpus) if gpu not in taken][:each]
            taken.update(gpus[n] for n in hands[process])
        if len(taken) == each * len(seen):
            return hands
    raise UserError(
        f"The job's {len(seen)} processes see {len(set().union(*seen))} GPU(s), and not every "
        "process can have one of its own. Start at most one process per GPU on each node, or set "
        "JAX_PLATFORMS=cpu."
    )
