import random
import shutil
import signal
import time

import numpy as np
import pytest
from samples import finish, picture, save, start, tiny, tiny_flags, weights

import engine
from engine import UserError, storage
from engine.progress import Advance
from engine.runs import outputs

KILLED = {"model": "dense3", "epochs": 6, "patience": 6}


def newest_checkpoint(workdir):
    names = [path.name for path in workdir.glob("checkpoints/*")]
    return max((int(name) for name in names if name.isdecimal()), default=0)


def wait_for_a_checkpoint(process, workdir):
    before = newest_checkpoint(workdir)
    while newest_checkpoint(workdir) == before:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def history(workdir):
    return storage.read_csv(workdir / "history.csv")


@pytest.fixture(scope="module")
def calm(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    finish(start(*tiny_flags(images, folder, **KILLED)))
    return folder


@pytest.mark.parametrize("feed", ["resident", "stream"])
def test_kills_at_random_moments_change_no_bit(images, calm, tmp_path, feed):
    killed, rng = tmp_path / "killed", random.Random(0)
    flags, rows = tiny_flags(images, killed, feed=feed, checkpoint_seconds=0, **KILLED), ""
    for _ in range(2):
        process = start(*flags)
        wait_for_a_checkpoint(process, killed)
        time.sleep(rng.uniform(0, 0.4))
        process.kill()
        finish(process, -signal.SIGKILL)
        rows = (killed / "history.csv").read_text() if (killed / "history.csv").exists() else ""
    assert "Resuming at step" in finish(start(*flags))[1]
    np.testing.assert_array_equal(weights(killed), weights(calm))
    assert history(killed)["loss"].equals(history(calm)["loss"])
    assert (killed / "history.csv").read_text().startswith(rows)


def test_sigterm_saves_and_the_run_resumes_on_other_devices(images, tmp_path):
    settings = {"epochs": 60, "optimizer": "sgd", "model": "dense1"}
    process = start(*tiny_flags(images, tmp_path / "a", checkpoint_seconds=0, **settings))
    wait_for_a_checkpoint(process, tmp_path / "a")
    process.terminate()
    assert "Stopped and saved" in finish(process, 128 + signal.SIGTERM)[1]
    for name in "ab":
        engine.train(tiny(images, tmp_path / name, batch_size=8, **settings))
    np.testing.assert_allclose(weights(tmp_path / "a"), weights(tmp_path / "b"), atol=1e-5)


def test_ctrl_c_within_an_epoch_and_a_half_written_checkpoint(run, images, tmp_path):
    def press(event):
        if isinstance(event, Advance) and event.stage == "epoch 1/3":
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(engine.PatchjetError, match="saved at step 1\\."):
        engine.train(tiny(images, tmp_path), press)
    (tmp_path / "checkpoints/2.orbax-checkpoint-tmp/latest").mkdir(parents=True)
    engine.train(tiny(images, tmp_path))
    np.testing.assert_array_equal(weights(tmp_path), weights(run.path))


def test_other_settings_are_refused_with_what_differs(run, images):
    with pytest.raises(UserError, match="--epochs was 3 and is now 4"):
        engine.train(tiny(images, run.path, epochs=4))


def test_moved_data_is_accepted_and_changed_data_is_named(run, images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    assert engine.train(tiny(data, run.path)).metrics == run.metrics
    save(data / "normal/0007.png", picture(np.random.default_rng(5), 0))
    with pytest.raises(UserError, match=r"1 with another content \(normal/0007.png\)"):
        engine.train(tiny(data, run.path))


def test_a_run_in_use_and_a_folder_of_other_files_are_refused(images, tmp_path):
    with outputs.claimed(tmp_path, "config.json"), pytest.raises(UserError, match="Another job"):
        engine.train(tiny(images, tmp_path))
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(UserError, match="already holds files"):
        engine.train(tiny(images, tmp_path))
