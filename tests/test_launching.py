"""A process's place in its job: the coordinator's address, its GPUs and its share of memory."""

import os
import socket
import subprocess
import sys
import tomllib
from importlib import metadata
from types import SimpleNamespace

import jax
import psutil
import pytest
from jax._src import clusters, compiler
from jobs import PRINT_OWN_GPUS, free_port, simulated_driver, slurm_script
from samples import ROOT

from engine import host
from engine.commands import main
from engine.errors import UserError
from engine.training import devices, gpus, launchers

SLURM = {
    "SLURM_JOB_ID": "70001",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_NTASKS": "2",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "1",
}
OPEN_MPI = {
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
}


def python(code, *arguments, **variables):
    command, pipe = [sys.executable, "-c", code, *arguments], subprocess.PIPE
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | variables
    return subprocess.Popen(command, env=variables, cwd=ROOT, stdout=pipe, stdin=pipe, text=True)


@pytest.mark.parametrize(
    ("seen", "taken"),
    [
        (["abcd"] * 4, ["a", "b", "c", "d"]),  # a task per GPU
        (["a", "b", "c", "d"], ["a", "b", "c", "d"]),  # --gpus-per-task
        (["abcd", "efgh"], ["abcd", "efgh"]),  # a task per node
        (["abcd", "efgh", "abcd", "efgh"], ["ab", "ef", "cd", "gh"]),  # dealt to nodes in turn
        (["abcd", "ef"], ["ab", "ef"]),
        (["ab", "ba"], ["a", "b"]),
        (["ab", "a"], ["b", "a"]),
    ],
)
def test_no_gpu_is_taken_twice(seen, taken):
    hands = gpus.dealt([list(cards) for cards in seen])
    assert ["".join(s[n] for n in hand) for s, hand in zip(seen, hands, strict=True)] == taken


@pytest.mark.parametrize("seen", [[["a"], ["a"]], [["a", "b"], []]])
def test_a_process_without_a_gpu_is_refused(seen):
    with pytest.raises(UserError, match="one process per GPU"):
        gpus.dealt(seen)


def test_two_processes_on_one_host_split_its_gpus_and_memory(tmp_path):
    variables = simulated_driver(tmp_path) | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    code = PRINT_OWN_GPUS + (
        "from engine.training import devices\n"
        "devices.host.free_memory = lambda: 20 * 10**9\n"
        "devices._has_gpu = lambda: True\n"
        "devices.prepare()\n"
        "print(devices.free_bytes(), jax.config.jax_compilation_cache_dir)"
    )
    address = f"127.0.0.1:{free_port()}"
    processes = [python(code, address, n, **variables) for n in "01"]
    try:
        endings = [process.communicate(timeout=120)[0].split() for process in processes]
    finally:
        for process in processes:
            process.kill()
    room = str(16 * 10**9)  # each keeps 2 GB for its step
    for words, own in zip(endings, ["0:4,5", "1:6,7"], strict=True):
        assert own in words
        assert words[-2:] == [room, "None"]


def test_an_uncaught_error_in_a_users_program_ends_its_process_at_once():
    code = PRINT_OWN_GPUS + "assert jax.process_index() == 0; sys.stdin.read()"
    address = f"127.0.0.1:{free_port()}"
    processes = [python(code, address, n, CUDA_VISIBLE_DEVICES="") for n in "01"]
    try:
        assert processes[1].wait(60) == 1  # JAX's orderly exit would wait for five minutes
    finally:
        for process in processes:
            process.kill()


def test_under_slurm_a_task_keeps_its_gpu_and_the_coordinator_is_on_loopback(tmp_path):
    port = free_port()
    job = SLURM | simulated_driver(tmp_path) | {"JAX_COORDINATOR_PORT": str(port)}
    ranks = [{"SLURM_PROCID": n, "SLURM_LOCALID": n, "CUDA_VISIBLE_DEVICES": n} for n in "01"]
    code = PRINT_OWN_GPUS + "sys.stdout.flush(); sys.stdin.read()"
    tasks = [python(code, **job | rank) for rank in ranks]
    try:
        said = [next((s for s in task.stdout if s[1:2] == ":"), None) for task in tasks]
        sockets = psutil.Process(tasks[0].pid).net_connections()
    finally:
        for task in tasks:
            task.kill()
    assert said == ["0:0\n", "1:1\n"]
    listening = [s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == port]
    assert [ip.removeprefix("::ffff:") for ip in listening] == ["127.0.0.1"]


@pytest.mark.parametrize(
    "variables",
    [
        SLURM | {"SLURM_STEP_NODELIST": "gpu7,big1"},
        SLURM | {"SLURM_STEP_NODELIST": "gpu[007-012],big1"},
        SLURM | {"SLURM_STEP_NODELIST": "a-b[01,07-15]", "JAX_COORDINATOR_PORT": "9"},
        OPEN_MPI | {"OMPI_MCA_orte_hnp_uri": "1531576320.0;tcp://127.0.0.5,127.0.0.6:34911"},
    ],
)
def test_a_job_on_several_nodes_meets_where_jax_would(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    expected = clusters.ClusterEnv.auto_detect_unset_distributed_params(
        None, None, None, [0], None, 1
    )
    assert launchers.find() == (*expected[:3], True)


def test_the_coordinator_refuses_an_address_that_would_not_work(monkeypatch):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other_job:
        address = f"127.0.0.1:{other_job.getsockname()[1]}"
        with pytest.raises(UserError, match="already in use"):
            launchers.listening_address(launchers.Job(address, 2, 0))
    assert launchers.listening_address(launchers.Job(address, 2, 0)) == address
    with pytest.raises(UserError, match="other nodes cannot reach"):
        launchers.listening_address(launchers.Job(address, 2, 0, spans_nodes=True))
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", address)
    assert launchers.listening_address(launchers.Job("127.0.0.1:1", 2, 0)) == address


@pytest.mark.parametrize(
    ("stats", "gigabytes"),
    [(None, 4), ({"bytes_in_use": 0}, 4), ({"bytes_limit": 62e9, "bytes_in_use": 2e9}, 30)],
)
def test_a_gpu_may_keep_no_memory_statistics(monkeypatch, stats, gigabytes):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(memory_stats=lambda: stats)])
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(host, "free_memory", lambda: 10**12)
    assert devices.free_bytes() == gigabytes * 10**9


@pytest.mark.parametrize(
    "error",
    [
        ValueError("RESOURCE_EXHAUSTED: Failed to allocate request for 32.00MiB"),
        jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_OUT_OF_MEMORY"),
        MemoryError(),
    ],
)
def test_every_command_names_a_lack_of_memory(monkeypatch, cli, error):
    def fail(_):
        raise error

    monkeypatch.setattr(main, "_dispatch", fail)
    assert "out of memory" in cli("predict", status=1).err


def test_programs_are_cached_without_xlas_own_caches():
    assert jax.config.jax_compilation_cache_dir
    assert b"autotune_cache_dir" not in compiler.get_compile_options(1, 1).SerializeAsString()


def test_a_batch_uses_all_devices_even_if_they_do_not_divide_it(monkeypatch):
    six = jax.devices()[:6]
    monkeypatch.setattr(jax, "devices", lambda: six)
    assert devices.by_lane(512).mesh.size == 6


def test_there_is_an_extra_for_each_cuda_that_jax_has():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra, cuda in (("cuda", "cuda13"), ("cuda12", "cuda12")):
        assert extras["optional-dependencies"][extra] == [f"jax[{cuda}]"]
        assert cuda in metadata.metadata("jax").get_all("Provides-Extra")


@pytest.mark.parametrize(
    ("status", "restarts", "requeued"), [(143, 0, 1), (143, 20, 0), (0, 0, 0), (2, 0, 0)]
)
def test_the_slurm_script_requeues_only_a_stopped_job(status, restarts, requeued):
    commands = f'srun() {{ echo "$@"; return {status}; }}; scontrol() {{ echo "$@"; }}\n'
    job = f"SLURM_JOB_ID=7 SLURM_CPUS_PER_TASK=8 SLURM_RESTART_COUNT={restarts}\n"
    done = subprocess.run(["bash", "-c", commands + job + slurm_script()], capture_output=True)
    assert b"--cpus-per-task=8" in done.stdout
    assert (done.returncode, done.stdout.count(b"requeue 7")) == (status, requeued)
