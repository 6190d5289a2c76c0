"""The loop by itself, with runs that are kept in memory."""

import copy
import signal
import threading

import jax
import numpy as np
import pytest
from models import classifier

from engine import Config
from engine.data.feeds import feeds
from engine.data.feeds.lanes import Batch, Lanes
from engine.data.stores import InMemory
from engine.errors import Interrupted, PatchjetError
from engine.models import kernels
from engine.models.preprocessing import Rows
from engine.progress import Advance, Stopwatch, quiet
from engine.training import devices, dispatch, initial_weights
from engine.training.loop import Loop
from engine.training.step import Learning, Step
from engine.training.trainee import Timetable, Trainee

VALUES = np.random.default_rng(0).standard_normal((90, 5), np.float32)
LABELS = (VALUES[:, 0] > VALUES[:, 3]).astype(int)


class Memory:
    saved = ()

    def __call__(self, *saved):
        self.saved = copy.deepcopy(saved)


def trainee(held_out=20, store=None, feed=feeds.ResidentFeed, most_devices=1, **settings):
    usual = {"model": "mlp", "optimizer": "sgd", "learning_rate": 0.1, "epochs": 3}
    config, source, rows = Config(**usual | settings), InMemory(VALUES), np.arange(90)
    model = classifier(config, preprocessing=Rows(5, config.drop_features))
    step, sharding = Step(model, config.part(Learning)), devices.by_lane(8, most_devices)
    training, validation = (
        feed(source, Batch(own, LABELS[own], np.ones(len(own))), Lanes(len(own), 8), sharding)
        for own in (rows[held_out:], rows[:held_out])
    )
    variables = initial_weights.fresh(step, config.seed, source, rows[held_out:])
    steps = config.epochs * training.lanes.steps
    state = step.first_state(variables, config.seed, config.learning_rate, steps)

    def judge(probabilities):
        return {"loss": -np.log(probabilities[np.arange(held_out), LABELS[:held_out]]).mean()}

    name, timetable = f"seed {config.seed}", config.part(Timetable)
    store = store or Memory()
    saved = copy.deepcopy(store.saved) or (state,)
    return Trainee(name, step, timetable, training, validation, judge, store, *saved)


def trained(group, progress=quiet):
    return Loop(group, progress, Stopwatch()).run()


def losses(trainee):
    return [(row["loss"], row["valid_loss"]) for row in trainee.save.saved[2].history]


@pytest.mark.parametrize("group", [dispatch.Alone, dispatch.SideBySide])
@pytest.mark.parametrize("feed", [feeds.ResidentFeed, feeds.StreamFeed])
def test_the_loop_moves_nothing_between_host_and_devices_unasked(group, feed):
    one = trainee(feed=feed, most_devices=2 if group is dispatch.Alone else 1)
    with jax.transfer_guard("disallow"):
        (probabilities,) = trained(group(one))
    assert (probabilities.argmax(1) == LABELS[:20]).mean() > 0.8


@pytest.mark.parametrize(("feed", "steps"), [(feeds.ResidentFeed, 5), (feeds.StreamFeed, 4)])
def test_many_steps_in_a_dispatch_learn_what_single_ones_do(feed, steps, monkeypatch):
    def interrupted(store, most):
        monkeypatch.setattr(kernels.CPU, "steps_per_dispatch", most)
        group = dispatch.Alone(trainee(store=store, feed=feed, most_devices=3))
        with pytest.raises(Interrupted), jax.transfer_guard("disallow"):
            trained(group, lambda e: isinstance(e, Advance) and signal.raise_signal(signal.SIGINT))
        return group.steps, int(store.saved[0].step)

    single, store = trainee(), Memory()
    wanted = trained(dispatch.Alone(single))
    assert interrupted(store, 1) == (1, 1)
    assert interrupted(store, 6) == (steps, 1 + steps)  # and an epoch has nine
    resumed = trainee(store=store, feed=feed, most_devices=3)
    np.testing.assert_allclose(trained(dispatch.Alone(resumed)), wanted, atol=1e-5)
    np.testing.assert_allclose(losses(resumed), losses(single), atol=1e-5)
    assert store.saved[0].step == 27


def test_training_goes_on_while_a_checkpoint_is_written():
    advanced, events, waits = threading.Event(), [], []

    def progress(event):
        events.append(event)
        if len(events) == 2:
            advanced.set()

    one = trainee(checkpoint_seconds=0)
    one.save = lambda state, _, record: waits.append((advanced.wait(10), len(record.history)))
    trained(dispatch.Alone(one), progress)
    assert (waits[0], waits[-1]) == ((True, 0), (True, 3))


def test_each_epoch_has_its_own_order_and_its_own_totals():
    one, seen = trainee(seed=5), []
    stretches = one.training.stretches
    one.training.stretches = lambda *position: seen.append(position) or stretches(*position)
    trained(dispatch.Alone(one))
    assert seen == [(5, 0, 0), (5, 1, 0), (5, 2, 0)]
    assert not one.save.saved[0].totals.any()


def test_epochs_and_seeds_shuffle_differently():
    orders = [Lanes(200, 4).order(seed, epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert len({order.tobytes() for order in orders}) == 4
    assert (np.sort(orders) == np.arange(50)).all()


def test_side_by_side_each_run_learns_what_it_would_alone():
    runs = [{}, {"seed": 1, "held_out": 23}, {"learning_rate": 0.3, "drop_features": 2}]
    (group,) = dispatch.grouped(trainee(**run) for run in runs)
    for run, together, scores in zip(runs, group.trainees, trained(group), strict=True):
        alone = trainee(**run)
        np.testing.assert_allclose(scores, trained(dispatch.Alone(alone))[0], atol=1e-5)
        np.testing.assert_allclose(losses(together), losses(alone), atol=1e-5)


def test_only_runs_that_can_share_every_step_are_grouped():
    runs = [{}, {"patience": 1}, {"epochs": 4}, {"held_out": 40}, {"momentum": 0}, {}]
    groups = dispatch.grouped(trainee(seed=n, **run) for n, run in enumerate(runs))
    seeds = [[int(one.state.seed) for one in group.trainees] for group in groups]
    assert seeds == [[1], [0, 5], [2], [3], [4]]


def test_runs_side_by_side_stop_on_a_signal_and_resume_together():
    stores = [Memory(), Memory()]

    def group(stores):
        (together,) = dispatch.grouped(trainee(seed=n, store=s) for n, s in enumerate(stores))
        return together

    with pytest.raises(Interrupted, match="at step 18"):
        trained(group(stores), lambda _: signal.raise_signal(signal.SIGINT))
    np.testing.assert_array_equal(trained(group(stores)), trained(group([None, None])))


def test_a_run_that_diverges_among_others_is_named():
    (group,) = dispatch.grouped([trainee(), trainee(seed=7, learning_rate=1e30)])
    with pytest.raises(PatchjetError, match="seed 7 is no longer finite"):
        trained(group)
