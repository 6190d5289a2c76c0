"""BUILD.md's script under a real Slurm. `make test-slurm` gives it a network of its own."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from jobs import PRINT_OWN_GPUS, simulated_driver, slurm_script
from samples import ROOT, TINY, weights

pytestmark = pytest.mark.slurm

CONFIGURATION = """
ClusterName=private
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=30
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
"""
SETTINGS = TINY | {"model": "dense3", "resize": "none", "views": 1, "stain": 0, "epochs": 30}
# The real command with a tiny model. With DAWDLE, it idles after each epoch until it is requeued.
PATCHJET = """#!{python}
import os, sys, time
from engine.commands import main, terminal
from engine.progress import EpochEnded

def show_slowly(self, event, show=terminal.Terminal.__call__):
    show(self, event)
    time.sleep(8 * isinstance(event, EpochEnded))

if "DAWDLE" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
    terminal.Terminal.__call__ = show_slowly
sys.argv += {flags}
main.main()
"""


def call(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, call("scontrol", "show", "job")
        time.sleep(0.5)


@pytest.fixture(scope="module")
def slurm():
    # Slurm's programs listen on every interface, so there must be no other.
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run `make test-slurm`."
    call("ip", "link", "set", "lo", "up")
    call("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or getaddrinfo sees no IPv4
    socket.sethostname("localhost")
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        folder, daemons = Path(name), []
        folder.chmod(0o755)  # as munged requires
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        for number in range(4):
            os.mknod(folder / f"gpu{number}", 0o20600, os.stat("/dev/null").st_rdev)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
        (folder / "patchjet").write_text(PATCHJET.format(python=sys.executable, flags=flags))
        (folder / "patchjet").chmod(0o755)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PATH", f"{folder}:/usr/sbin", prepend=":")
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("JAX_NUM_CPU_DEVICES", "1")
        call("mungekey", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        try:
            daemons.append(subprocess.Popen(["munged", "-F", f"-S{folder}/munge.socket", *files]))
            wait_until((folder / "munge.socket").exists, 30)
            daemons += [subprocess.Popen([daemon, "-D"]) for daemon in ("slurmctld", "slurmd")]
            wait_until(lambda: call("sinfo", "-h", "-o%T") == "idle", 60)
            yield
            call("scancel", "--partition=all")
            wait_until(lambda: not call("squeue", "-h"), 60)
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(30)


@pytest.fixture(scope="module")
def data(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    flags = ["--config=images", f"--data={images}", f"--output={folder}/pcam_shards"]
    call(sys.executable, ROOT / "launch.py", "pack", *flags)
    return folder


class Job:
    """The script as BUILD.md has it. Only its size changes, by sbatch's own flags."""

    def __init__(self, data, scratch, **variables):
        scratch.mkdir(exist_ok=True)
        (scratch / "job.sh").write_text(slurm_script())
        self.run, self._log = scratch / "runs/pcam", scratch / "log"
        self._log.touch()
        flags = ["--parsable", "--nodes=1", "--ntasks-per-node=2", f"--output={self._log}"]
        variables |= {"DATA": data, "SCRATCH": scratch, "TMPDIR": scratch}
        self.id = call("sbatch", *flags, scratch / "job.sh", **variables)

    def __getitem__(self, field):
        return call("squeue", "-h", "--states=all", f"--jobs={self.id}", f"--Format={field}")

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_training(self):
        wait_until(lambda: "valid loss" in self.log or self["State"] == "FAILED")
        assert self["State"] == "RUNNING", self.log

    def end(self):
        wait_until(lambda: self["State"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"))
        return self["State"], int(self["RestartCnt"])


def test_the_script_saves_before_its_time_limit_and_resumes(slurm, data, tmp_path):
    job = Job(data, tmp_path / "stopped", DAWDLE=1)
    job.wait_for_training()
    tasks = [p for p in psutil.process_iter() if p.name() == "patchjet"]
    assert [task.environ()["SLURM_CPUS_PER_TASK"] for task in tasks] == ["8", "8"]
    assert "CPUs=16" in call("scontrol", "show", "step", f"{job.id}.0")
    listening = {c.laddr for t in tasks for c in t.net_connections() if c.status == "LISTEN"}
    assert 61440 + int(job.id) in {address.port for address in listening}
    assert {address.ip.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}

    minutes = int(time.time() - tasks[0].create_time() + 50) // 60 + 1  # Slurm looks every 30 s
    call("scontrol", "update", f"JobId={job.id}", f"TimeLimit={minutes}")
    wait_until(lambda: job["State"] not in ("RUNNING", "COMPLETING"))
    assert job["State"] == "PENDING", job.log
    call("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    assert job.end() == ("COMPLETED", 1), job.log
    step = job.log.split("Stopped and saved at step ")[1].split(".")[0]
    assert f"Resuming at step {step} of" in job.log
    assert job.log.count("on 2 CPU") == 2

    undisturbed = Job(data, tmp_path / "undisturbed")
    assert undisturbed.end() == ("COMPLETED", 0), undisturbed.log
    np.testing.assert_array_equal(weights(job.run), weights(undisturbed.run))


def test_a_cancelled_job_stays_cancelled(slurm, data, tmp_path):
    job = Job(data, tmp_path, DAWDLE=1)
    job.wait_for_training()
    call("scancel", job.id)
    assert job.end() == ("CANCELLED", 0), job.log


def test_a_failed_job_is_not_queued_again(slurm, tmp_path):
    job = Job(tmp_path / "missing", tmp_path)
    assert job.end() == ("FAILED", 0), job.log
    assert "missing" in job.log


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ("--gpus-per-task=1", ["0:0", "1:1"]),
        ("--gpus-per-task=2", ["0:0,1", "1:2,3"]),
        ("--gres=gpu:4", ["0:0,1", "1:2,3"]),
    ],
)
def test_each_task_takes_its_own_gpus(slurm, tmp_path, request_, expected):
    command = ["srun", "--ntasks=2", request_, sys.executable, "-c", PRINT_OWN_GPUS]
    output = call(*command, **simulated_driver(tmp_path))
    assert sorted(line for line in output.splitlines() if line[1:2] == ":") == expected
