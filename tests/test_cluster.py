import numpy as np
import pytest
from jobs import free_port
from samples import finish, start, tiny, tiny_flags, weights
from test_resume import wait_for_a_checkpoint

import engine
from engine import host

SETTINGS = {"model": "dense3", "optimizer": "sgd"}


def by_flags(*flags):
    address = f"--coordinator=127.0.0.1:{free_port()}"
    return [start(*flags, address, "--num_processes=2", f"--process_id={n}") for n in (0, 1)]


def under_slurm(*flags):
    address = f"127.0.0.1:{free_port()}"
    job = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
    }
    return [start(*flags, **job, SLURM_PROCID=n, SLURM_LOCALID=n) for n in "01"]


def under_open_mpi_5(*flags):
    port = free_port()
    job = {
        "PRTE_LAUNCHED": "1",
        "PMIX_NAMESPACE": "prterun-localhost-21825@1",
        "OMPI_COMM_WORLD_SIZE": "2",
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    return [
        start(*flags, **job, OMPI_COMM_WORLD_RANK=n, OMPI_COMM_WORLD_LOCAL_RANK=n) for n in "01"
    ]


@pytest.mark.parametrize(
    ("launch", "feed"),
    [(by_flags, "stream"), (under_slurm, "resident"), (under_open_mpi_5, "resident")],
)
def test_two_processes_train_the_model_of_one(images, tmp_path, launch, feed):
    processes = launch(*tiny_flags(images, tmp_path / "two", feed=feed, **SETTINGS))
    (first, log), (second, second_log) = map(finish, processes)
    assert "on 2 CPU" in log
    assert "Validation: 20 examples" in first
    assert "Validation" not in second
    assert "epoch 1" in log
    assert "epoch 1" not in second_log
    engine.train(tiny(images, tmp_path / "one", **SETTINGS))
    np.testing.assert_allclose(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=1e-5)


def test_processes_with_different_flags_do_not_train(images, tmp_path):
    job = (f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2")
    for process in [
        start(*tiny_flags(images, tmp_path, seed=n), *job, f"--process_id={n}") for n in (0, 1)
    ]:
        assert "differ in --seed" in finish(process, 2)[1]


def test_when_one_process_dies_the_other_ends(images, tmp_path):
    leader, other = by_flags(*tiny_flags(images, tmp_path, epochs=100_000, **SETTINGS))
    try:
        wait_for_a_checkpoint(leader, tmp_path)
        other.kill()
        assert "Another process" in finish(leader, 1)[1]
    finally:
        leader.kill()
        other.kill()
    assert np.isfinite(weights(tmp_path)).all()


def test_free_memory_counts_a_containers_limit(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/job/step\n")
    counters = {"max": "5000", "current": "3000", "stat": "active_file 100\ninactive_file 20\n"}
    for name, value in counters.items():
        (tmp_path / f"job/memory.{name}").write_text(value)
    (tmp_path / "job/step/memory.max").write_text("max")
    assert host.free_memory(tmp_path, tmp_path / "membership") == 2120


def test_a_gpus_lack_of_memory_ends_both_processes(images, tmp_path):
    recipe = tmp_path / "failing.py"
    recipe.write_text(
        "from engine.runs import checkpoints\n"
        "RECIPES = {'default': {}}\n"
        "def fail(*_): raise ValueError('RESOURCE_EXHAUSTED: Failed to allocate 9 bytes.')\n"
        "checkpoints.save = fail\n"  # which only process 0 calls
    )
    leader, other = by_flags(*tiny_flags(images, tmp_path / "run", recipe, **SETTINGS))
    try:
        assert "--batch_size=4" in finish(leader, 1)[1]
        assert other.wait(60)
    finally:
        leader.kill()
        other.kill()
