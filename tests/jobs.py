"""What the tests of jobs share: BUILD.md's script, and processes that see simulated GPUs."""

import re
import shutil
import socket
import subprocess

import pytest
from samples import ROOT

# Joins a job, and prints its number and the cards that JAX would open.
PRINT_OWN_GPUS = """
import os, sys, jax
from engine.training import cluster
address, number = sys.argv[1:] or ("", 0)
cluster.join(address, 2, int(number))
cards, own = os.environ["CUDA_VISIBLE_DEVICES"], jax.config.values["jax_cuda_visible_devices"]
own = cards if own == "all" else ",".join(cards.split(",")[int(n)] for n in own.split(","))
print(f"{jax.process_index()}:{own}")
"""


def slurm_script():
    return re.search(r"```bash\n(.*?)```", (ROOT / "BUILD.md").read_text(), re.S)[1]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def simulated_driver(folder):
    """Variables under which patchjet finds GPUs, though JAX still computes on the CPU."""
    if not shutil.which("cc"):
        pytest.skip("The simulated driver needs a C compiler.")
    (folder / "jax_plugins").mkdir()
    library = ["-shared", "-fPIC", "-o", folder / "libcuda.so.1"]
    subprocess.run(["cc", *library, ROOT / "tests/cuda_driver.c"], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": f"{folder}:{ROOT}", "JAX_PLATFORMS": ""}
