"""One job over several processes."""

import functools
import os
import socket
import sys
import zlib
from typing import Any, NoReturn

import jax
import numpy as np

from engine.errors import PatchjetError, UserError, some
from engine.training import gpus, launchers

_HEARTBEAT_SECONDS = 30  # after which the others end, when one process has died
_ANSWER_MILLISECONDS = 300_000  # a GPU's driver can take minutes to start


def join(coordinator: str, processes: int, process_id: int) -> None:
    """Connects to the job's other processes, if flags, srun or mpirun say that there are any."""
    if jax.distributed.is_initialized():
        return
    flagged = launchers.Job(coordinator, processes, process_id)
    if job := flagged if flagged.coordinator else launchers.find():
        _connect(job)
        _take_own_gpus(job)


def _connect(job: launchers.Job) -> None:
    os.environ.setdefault("GLOG_minloglevel", "2")
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    jax.distributed.initialize(
        job.coordinator,
        job.processes,
        job.process_id,
        cluster_detection_method="deactivate",  # which takes one GPU, by the task's number
        coordinator_bind_address=None if job.process_id else launchers.listening_address(job),
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )
    show = sys.excepthook

    def show_and_leave(*error: Any) -> None:
        show(*error)
        leave(1)

    sys.excepthook = show_and_leave


def _take_own_gpus(job: launchers.Job) -> None:
    from jax._src.distributed import global_state  # no public call works before devices start

    store: Any = global_state.client
    chosen = jax.config.values["jax_cuda_visible_devices"] != "all"  # by JAX_LOCAL_DEVICE_IDS
    store.key_value_set(f"gpus/{job.process_id}", "chosen" if chosen else " ".join(gpus.visible()))
    seen = [
        store.blocking_key_value_get(f"gpus/{process}", _ANSWER_MILLISECONDS).split()
        for process in range(job.processes)
    ]
    store.wait_at_barrier("gpus", _ANSWER_MILLISECONDS)  # the store ends when process 0 does
    if any(seen) and ["chosen"] not in seen:
        own = gpus.dealt(seen)[job.process_id]
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))


def leave(status: int) -> NoReturn:
    """After a failure. An orderly exit would wait for the processes that are waiting for us."""
    try:
        sys.stderr.flush()
        sys.stdout.flush()
    finally:
        os._exit(status)


@functools.cache
def processes_on_this_node() -> int:
    """Every process must first call this at the same point."""
    nodes = gather(zlib.crc32(socket.gethostname().encode()) % 2**31)
    return int((nodes == nodes[jax.process_index()]).sum())


def is_leader() -> bool:
    """The one process that writes the run folder."""
    return jax.process_index() == 0


def gather(*values: int) -> np.ndarray:
    """int32 [processes, values]. Every process must call this at the same point."""
    if jax.process_count() == 1:
        return np.array([values], np.int32)
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(np.array(values, np.int32))


def require_same_settings(settings: dict[str, Any]) -> None:
    hashes = gather(*(zlib.crc32(repr(value).encode()) % 2**31 for value in settings.values()))
    if differing := [f"--{n}" for n, row in zip(settings, hashes.T, strict=True) if np.ptp(row)]:
        raise UserError(f"The job's processes differ in {some(differing)}. Start them all alike.")


def require_same(value: int, what: str) -> None:
    if len(np.unique(gather(value % 2**31))) > 1:
        raise PatchjetError(f"The job's processes do not see the same {what}.")
