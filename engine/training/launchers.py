"""What srun and mpirun tell a process about its job, and where the job's coordinator listens."""

import ipaddress
import os
import re
import socket
from typing import NamedTuple

from engine.errors import UserError

_SAY_WHERE = "Give every process JAX_COORDINATOR_ADDRESS=HOST:PORT, an address of process 0's node."


class Job(NamedTuple):
    coordinator: str  # HOST:PORT
    processes: int
    process_id: int
    spans_nodes: bool = False  # as far as is known


def find() -> Job | None:
    """None for a process on its own. mpirun comes first, since it may run inside a Slurm job."""
    env = os.environ
    if (processes := int(env.get("OMPI_COMM_WORLD_SIZE", 1))) > 1:
        spans_nodes = int(env.get("OMPI_COMM_WORLD_LOCAL_SIZE", processes)) < processes
        process_id, first_node = int(env["OMPI_COMM_WORLD_RANK"]), _where_mpirun_is
    # SLURM_NTASKS is also set in a batch script that starts just one process, without srun.
    elif (processes := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        spans_nodes = bool(re.search("[,[]", env["SLURM_STEP_NODELIST"]))
        process_id, first_node = int(env["SLURM_PROCID"]), _first_slurm_node
    else:
        return None
    if not (address := env.get("JAX_COORDINATOR_ADDRESS")):
        node, number = first_node()
        port = env.get("JAX_COORDINATOR_PORT") or 61440 + number % 4096  # JAX's range
        address = f"{node if spans_nodes else '127.0.0.1'}:{port}"
    return Job(address, processes, process_id, spans_nodes)


def _first_slurm_node() -> tuple[str, int]:
    """With the job's number. The nodes are listed like gpu[07-09,12],big1."""
    nodes = re.sub(r"\[(\d+).*?]", r"\1", os.environ["SLURM_STEP_NODELIST"])
    return nodes.split(",")[0], int(os.environ["SLURM_JOB_ID"])


def _where_mpirun_is() -> tuple[str, int]:
    """With the job's number. Open MPI 5 names a job after its launcher, and 4 gives its address."""
    if job := re.fullmatch(r"prterun-(.+)-(\d+)@\d+", os.environ.get("PMIX_NAMESPACE", "")):
        return job[1], int(job[2])
    uri = os.environ.get("OMPI_MCA_orte_hnp_uri", "")  # noqa: SIM112
    if job := re.match(r"(\d+)\.\d+;.*?(?:tcp://([^,:]+)|tcp6://\[([^],]+))", uri):
        return job[2] or f"[{job[3]}]", int(job[1]) // 4096  # its low bits are always 0
    raise UserError(f"mpirun does not say where it was started. {_SAY_WHERE}")


def listening_address(job: Job) -> str:
    """For process 0. The coordinator has no authentication, and JAX would open every interface."""
    address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or job.coordinator
    node, _, port = address.rpartition(":")
    try:  # JAX crashes on an address that it cannot have, and shares one that another job has
        family, *_, where = socket.getaddrinfo(node.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        socket.create_server(where, family=family).close()
    except OSError as error:
        raise UserError(
            f"Process 0 cannot listen on {address}: {error.strerror}. Name a free port of its "
            "node in --coordinator or, under srun and mpirun, in JAX_COORDINATOR_ADDRESS."
        ) from None
    if job.spans_nodes and ipaddress.ip_address(where[0]).is_loopback:
        raise UserError(f"{node} is {where[0]} here, which other nodes cannot reach. {_SAY_WHERE}")
    return address
