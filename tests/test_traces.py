import jax
import numpy as np
import pytest
from samples import tiny

import engine
from engine import host
from engine.training import devices, scoring, step, traces

SPLIT = devices.by_lane(2)
X = np.arange(4, dtype=np.float32)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def scaled(gain, identity, x=X):
    """With a function that JAX has not seen, as in a new process."""
    return jax.jit(traces.kept(lambda x: gain * x, identity, [SPLIT], lambda x: x))(x).tolist()


def test_a_trace_serves_only_the_same_identity_shapes_settings_and_code(monkeypatch):
    assert scaled(2, "a") == scaled(3, "a") == [0, 2, 4, 6]
    assert scaled(3, "b") == [0, 3, 6, 9]
    assert scaled(4, "a", X[:2]) == [0, 4]
    with jax.default_matmul_precision("highest"):
        assert scaled(5, "a") == [0, 5, 10, 15]
    monkeypatch.setattr(traces, "_code", lambda: "a later release")
    assert scaled(6, "a") == [0, 6, 12, 18]


@pytest.mark.parametrize("length", [0, 10, -1])
def test_a_damaged_trace_is_made_again(length):
    scaled(2, "a")
    (path,) = host.cache_folder("", "compiled").glob("*.trace")
    path.write_bytes(path.read_bytes()[:length])
    assert scaled(3, "a") == scaled(4, "a") == [0, 3, 6, 9]


def test_a_later_process_trains_alike_without_tracing(images, tmp_path, monkeypatch):
    def trained(name, **changes):
        step.trainer.cache_clear()
        scoring.scorer.cache_clear()
        return engine.train(tiny(images, tmp_path / name, **changes)).predictions()

    first = trained("first")
    assert not first.equals(trained("other", label_smoothing=0.3))
    monkeypatch.setattr(step.Step, "__call__", None)
    assert first.equals(trained("again"))
