"""One job over several processes."""

import functools
import os
import re
import zlib
from typing import Any

import jax
import numpy as np

from engine.errors import PatchjetError, UserError, some

# After this timeout the others end, when one process has died.
_connect = functools.partial(jax.distributed.initialize, heartbeat_timeout_seconds=30)


def join(coordinator: str, processes: int, process_id: int) -> None:
    """Connects to the job's other processes, if flags, srun or mpirun say that there are any."""
    if jax.distributed.is_initialized():
        return
    os.environ.setdefault("GLOG_minloglevel", "2")
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM
    ranks = int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
    if coordinator:
        connect = functools.partial(_connect, coordinator, processes, process_id)
        # It listens on that address alone, rather than on every interface.
        connect(cluster_detection_method="deactivate", coordinator_bind_address=coordinator)
    elif ranks > 1 and "PRTE_LAUNCHED" in os.environ:
        address = os.environ.get("JAX_COORDINATOR_ADDRESS") or _where_mpirun_is()
        rank, local = (int(os.environ[f"OMPI_COMM_WORLD_{n}"]) for n in ("RANK", "LOCAL_RANK"))
        _connect(address, ranks, rank, local)
    # SLURM_NTASKS is also set in a batch script that starts just one process, without srun.
    elif ranks > 1 or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        _connect()


def _where_mpirun_is() -> str:
    """JAX detects Open MPI only up to version 4. Version 5 names a job after its launcher."""
    job = re.fullmatch(r"prterun-(.+)-(\d+)@\d+", os.environ.get("PMIX_NAMESPACE", ""))
    if not job:
        raise UserError("Say where process 0 is: mpirun -x JAX_COORDINATOR_ADDRESS=HOST:PORT ...")
    port = os.environ.get("JAX_COORDINATOR_PORT") or 61440 + int(job[2]) % 4096  # JAX's range
    return f"{job[1]}:{port}"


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
