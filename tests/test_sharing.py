import signal
import threading
import time

import numpy as np
import pytest
from samples import TINY, tiny, weights

import engine
from engine.errors import Interrupted
from engine.training import sharing
from engine.workflows.train import PlannedRun


def test_eleven_jobs_on_eight_devices_run_eight_at_once_and_then_three_on_two_each():
    together, used = threading.Barrier(8, timeout=30), {}

    def work(job, share):
        used[job] = tuple(device.id for device in share.devices)
        if job < 8:
            together.wait()

    assert sorted(sharing.side_by_side(range(11), work)) == list(range(11))
    assert sorted(used[job] for job in range(8)) == [(n,) for n in range(8)]
    assert [len(used[job]) for job in (8, 9, 10)] == [2, 2, 2]


@pytest.mark.parametrize("raised", [ZeroDivisionError, Interrupted])
def test_a_failure_or_a_signal_stops_the_others_and_starts_no_more(raised):
    begun = []

    def work(job, share):
        begun.append(job)
        if job == 7:
            signal.raise_signal(signal.SIGTERM) if raised is Interrupted else 1 / 0
        while not share.stop.signal:
            time.sleep(0.01)
        raise Interrupted("saved", share.stop.signal)

    with pytest.raises(raised):
        list(sharing.side_by_side(range(24), work))
    assert len(begun) <= 9


def test_a_sweeps_runs_have_devices_of_their_own_and_train_as_they_would_alone(
    images, tmp_path, monkeypatch
):
    meshes, trainee = [], PlannedRun.trainee

    def watched(*arguments):
        meshes.append((own := trainee(*arguments)).training.sharding.device_set)
        return own

    monkeypatch.setattr(PlannedRun, "trainee", watched)
    settings = TINY | {"model": "dense1", "epochs": 1}
    engine.sweep("images", {"seed": [0, 1]}, data=images, workdir=tmp_path / "sweep", **settings)
    assert (len(meshes[0]), len(meshes[0] | meshes[1])) == (4, 8)
    alone = engine.train(tiny(images, tmp_path / "alone", seed=1, **settings))
    np.testing.assert_allclose(
        weights(tmp_path / "sweep/runs/seed=1"), weights(alone.path), atol=1e-4
    )
