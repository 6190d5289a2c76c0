import os
import tempfile

# Before JAX starts. One cache serves every test and subprocess, and none touches the user's.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory(prefix="patchjet-tests-", ignore_cleanup_errors=True)
    os.environ["XDG_CACHE_HOME"] = _CACHE.name
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "8",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "HF_HUB_OFFLINE": "1",
}

import hypothesis
import jax
import pytest
from samples import class_folders, tiny

import engine
from engine import host
from engine.commands import main
from engine.training import devices

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
host.collect_rarely()
devices.prepare()


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def run(images, tmp_path_factory):
    """A finished run. Tests that change it work on a copy."""
    return engine.train(tiny(images, tmp_path_factory.mktemp("run"), report=True))


@pytest.fixture
def unoptimised():
    """Halves the time of a test that compiles much and runs little."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def cli(capsys):
    """The command line in this process: cli(*arguments, status=0) gives (stdout, stderr)."""

    def call(*arguments, status=0):
        capsys.readouterr()
        ended = main.run([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert ended == status, output.err
        return output

    return call
