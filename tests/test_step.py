import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from models import classifier, drawn
from scipy.special import log_softmax

from engine import assembly
from engine.config import AUGMENTATION, Config, names_in
from engine.data.feeds import feeds
from engine.data.feeds.lanes import Batch, Seating
from engine.data.stores import InMemory
from engine.models import kernels
from engine.models.groups import Groups
from engine.models.layers import Dropout, Mode, Norm
from engine.targets import OneClass
from engine.training import devices, initial_weights, optimizers, scoring, step, traces

pytestmark = pytest.mark.usefixtures("unoptimised")
COLLECTIVE = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("


class Attending(nn.Module):
    """A user's model with all that could depend on the devices."""

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(8, (8, 8), 8, name="stage0_patches")(x).reshape(len(x), 4, 8)
        x = nn.BatchNorm(name="stage0_norm")(x, not train)
        x = x + nn.MultiHeadDotProductAttention(2, dropout_rate=0.5, deterministic=not train)(
            x, mask=jnp.tri(4, dtype=bool)
        )
        x = nn.Dropout(0.2, deterministic=not train)(x)
        return nn.Dense(1, name="output")(x.mean(1))


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        rows = x.reshape(-1, 16, 3)
        rows = nn.BatchNorm(not train, axis=(1, 2), momentum=0.5)(rows, mask=rows > 0.4)
        return nn.Dense(1, name="output")(rows.reshape(len(x), -1))


def planned(dtype="float32", module=None, **settings):
    config = Config(**{"image_size": 16, "schedule": "constant"} | settings)
    return step.Step(classifier(config, 2, dtype, module), config.part(step.Learning))


def prepared(count, learning_rate=0, weights=(1,) * 16, groups=1, **settings):
    """The step over `count` devices, its first state, and a batch of bars and blocks."""
    plan, rng, labels = planned(**settings), np.random.default_rng(0), np.arange(16) % 2
    side = plan.model.preprocessing.image_size
    images = np.stack([drawn(rng, ("bars", "blocks")[label], side) for label in labels])
    variables = initial_weights.fresh(plan, 0, InMemory(images), np.arange(16))
    sharding = devices.by_lane(16, count)
    assert sharding.mesh.size == count
    rate = learning_rate or optimizers.USUAL_RATES[plan.learning.descent.optimizer]
    state = jax.device_put(plan.first_state(variables, 0, rate, 100), devices.everywhere(sharding))
    seating = Seating(16, groups, count)
    images, labels, weights = map(seating.seated, (images, labels, np.float32(weights)))
    batch = jax.device_put(Batch(images, labels, weights * (seating.lane_at() >= 0)), sharding)
    return step.trainer(plan, seating, sharding), state, batch


def flat(variables):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(variables)])


def losses(trainer, state, batch, steps):
    totals = [0]
    for _ in range(steps):
        state = trainer(state, batch)
        totals.append(float(state.totals[0]))
    assert state.totals[1] == steps * len(batch.labels)
    return np.diff(totals) / len(batch.labels)


@pytest.mark.parametrize(
    ("network", "counts"),
    [
        ({"model": "cnn7_bn", "flips": "dihedral"}, [4]),
        ({"module": Attending()}, [4, 7]),
        ({"module": Normed()}, [7]),
        ({"width": 4, "stages": 2, "flips": "both"}, [7]),  # the last device is empty
        ({"width": 4, "stages": 2, "local_loss": 2}, [7]),
        ({"width": 4, "stages": 2, "groups": 2}, [2, 7]),  # three devices to a group
        ({"width": 4, "stages": 2, "groups": 4}, [3]),  # two empty groups
    ],
)
def test_any_number_of_devices_takes_the_same_step(network, counts):
    """With BatchNorm, dropout and augmentation, each of which could depend on the devices."""
    moves = []
    for count in (1, *counts):
        trainer, state, batch = prepared(count, optimizer="sgd", **network)
        before = jax.tree.map(np.array, state.variables)
        for _ in range(1 + ("width" in network)):  # jet's head begins at zero
            state = trainer(state, batch)
        moves.append(
            [flat(state.variables[k]) - flat(before[k]) for k in ("params", "batch_stats")]
        )
    for other in moves[1:]:
        for got, wanted in zip(other, moves[0], strict=True):
            np.testing.assert_allclose(got, wanted, atol=2e-3 * np.abs(wanted).max())


def test_each_group_is_normalised_as_flax_would_normalise_it_alone():
    x = np.random.default_rng(0).normal(np.arange(12)[:, None, None], size=(12, 5, 3)).astype("f")
    variables = nn.BatchNorm(False).init(jax.random.key(0), x)
    mode = Mode(keys=jax.random.split(jax.random.key(0), 12), groups=Groups(Seating(12, 3)))
    got, moved = Norm(0.99).apply(variables, x, mode, mutable=True)
    alone = [nn.BatchNorm(False).apply(variables, own, mutable=True) for own in np.split(x, 3)]
    np.testing.assert_allclose(got, np.concatenate([y for y, _ in alone]), atol=1e-4)
    np.testing.assert_allclose(flat(moved), np.mean([flat(own) for _, own in alone], 0), rtol=1e-5)


def test_devices_that_hold_whole_groups_exchange_once_a_step():
    trainer, state, batch = prepared(2, width=4, stages=2, groups=2, optimizer="sgd")
    assert re.findall(COLLECTIVE, trainer.lower(state, batch).compile().as_text()) == ["all-reduce"]


def test_attention_drops_other_weights_for_each_example_and_keeps_its_mask():
    class Seeing(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            attention = nn.MultiHeadDotProductAttention(1, dropout_rate=0.5)
            return attention(x, mask=jnp.eye(16, dtype=bool), deterministic=not train)[:, :, 0]

    model = classifier(Config(), 16, module=Seeing())
    x = np.full((2, 16, 4), 255)
    variables, keys = model.init(jax.random.key(0), x), jax.random.split(jax.random.key(0))
    kept = model.apply(variables, x, Mode(keys=keys)) / model.apply(variables, x)
    assert set(np.round(kept, 3).ravel().tolist()) == {0, 2}
    assert (np.round(kept[0]) != np.round(kept[1])).any()


def test_dropout_differs_by_step_and_seed_and_keeps_the_mean():
    trainer, state, batch = prepared(1, 1e-30, optimizer="sgd", module=Attending())
    other = jax.tree.map(jnp.copy, state._replace(seed=state.seed + 1))
    assert len({*losses(trainer, state, batch, 2), *losses(trainer, other, batch, 1)}) == 3
    keys = jax.random.split(jax.random.key(0))
    dropped = Dropout(0.25).apply({}, np.ones((2, 5000)), Mode(keys=keys))
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert dropped.mean() == pytest.approx(1, abs=0.03)


def test_the_local_loss_is_that_of_each_spot_under_the_output_layer():
    def stepped(local_loss):
        own = {"width": 4, "stages": 2, "optimizer": "sgd", "momentum": 0, "local_loss": local_loss}
        trainer, state, batch = prepared(2, 1.0, weights=np.arange(16), **own)
        before = jax.tree.map(np.array, state.variables)
        before["params"]["network"]["output"]["kernel"][:] = np.linspace(-1, 1, 24)[:, None]
        after = trainer(state._replace(variables=jax.tree.map(jnp.array, before)), batch)
        return before, jax.device_get(batch), after

    (before, batch, plain), (_, _, local) = stepped(0), stepped(3)
    assert np.allclose(plain.totals, local.totals)  # the history shows the image's loss alone
    model, mode = (
        planned(width=4, stages=2).model,
        Mode(keys=jax.random.split(jax.random.key(0), 16)),
    )
    cut = model.clone(network=model.network.clone(cut=2), raw=True)
    spots = cut.apply(before, batch.inputs, mode, mutable="batch_stats")[0].reshape(16, -1, 8)
    errors = jax.nn.sigmoid(spots @ np.linspace(-1, 1, 24).reshape(3, 8).sum(0)).mean(1)
    wanted = -3 * np.mean((errors - batch.labels) * batch.weights)
    ours, theirs = (s.variables["params"]["network"]["output"]["bias"] for s in (local, plain))
    assert (ours - theirs).item() == pytest.approx(wanted.item(), rel=1e-3)


def test_a_step_descends_the_weighted_smoothed_loss_at_the_scheduled_rate():
    weights = np.arange(16) / 8
    settings = {"optimizer": "sgd", "label_smoothing": 0.2, "schedule": "linear"}
    trainer, state, batch = prepared(2, 3, weights, model="dense1", **settings)
    model, labels = planned(model="dense1").model, np.asarray(batch.labels)
    logits = np.asarray(model.apply(jax.device_get(state.variables), np.asarray(batch.inputs)))
    wanted, logs = 0.1 + 0.8 * np.eye(2)[labels], log_softmax(logits, 1)
    state = trainer(state, batch)
    totals = [-(wanted * logs).sum(1), np.ones(16), logits.argmax(1) == labels] @ weights
    np.testing.assert_allclose(state.totals, totals, rtol=1e-5)
    gradient = (np.exp(logs) - wanted)[:, 1] @ weights / 16
    rate = 3 * 0.5 / 10  # half a step into ten of warming up
    bias = state.variables["params"]["network"]["output"]["bias"]
    np.testing.assert_allclose(bias, -rate * gradient, rtol=1e-4)


def test_the_step_sees_augmented_pictures():
    plain, flipped = (
        losses(*prepared(1, model="dense1", optimizer="sgd", flips=flips), 1)
        for flips in ("none", "both")
    )
    assert abs(plain - flipped) > 1e-3


@pytest.mark.parametrize(
    ("network", "moved"),
    [
        ({"model": "jet", "width": 4, "stages": 2}, {"stage1_conv1", "stage1_bn1", "output"}),
        ({"module": Attending()}, {"MultiHeadDotProductAttention_0", "output"}),
    ],
)
def test_frozen_stages_keep_their_weights_and_statistics(network, moved):
    trainer, state, batch = prepared(1, optimizer="sgd", pretrained="any", freeze=1, **network)
    before = jax.tree.map(np.array, state.variables)
    after = trainer(trainer(state, batch), batch).variables
    differs = jax.tree.leaves_with_path(jax.tree.map(lambda a, b: (a != b).any(), before, after))
    assert {path[2].key for path, changed in differs if changed} == moved


@pytest.mark.parametrize("optimizer", optimizers.USUAL_RATES)
def test_every_optimizer_learns(optimizer):
    first, *_, last = losses(*prepared(1, module=Attending(), optimizer=optimizer), 200)
    assert last < first / 2


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_weight_decay_shrinks_kernels_and_not_biases(name):
    weights = {"layer": {"kernel": np.ones((3, 3), "f"), "bias": np.ones(3, "f")}}
    descent = optimizers.Optimizer(name, 0.9, 0.25, "constant")
    optimizer = descent.build(lambda _: True, "float32", kernels.PORTABLE)
    still = jax.tree.map(np.zeros_like, weights)
    moves = optimizer.update(still, optimizer.init(weights), weights)[0]["layer"]
    np.testing.assert_allclose(moves["kernel"], -0.25, atol=1e-6)
    assert not moves["bias"].any()


def test_muon_orthogonalises_hidden_kernels_and_leaves_the_output_layer_to_adam():
    optimizer = planned(model="dense1", weight_decay=0).optimizer()
    weights = {name: {"kernel": np.zeros((2, 2), np.float32)} for name in ("hidden", "output")}
    gradients = jax.tree.map(lambda _: np.float32([[1, 0.01], [0.01, 1]]), weights)
    moves, _ = jax.jit(optimizer.update)(gradients, optimizer.init(weights), weights)
    corners = {name: move["kernel"][0, 1] / move["kernel"][0, 0] for name, move in moves.items()}
    assert corners == pytest.approx({"hidden": 0, "output": 1}, abs=0.05)


@pytest.mark.parametrize(
    ("on", "dtype", "tolerance"),
    [
        (kernels.CPU, "float32", 1e-4),
        (kernels.PORTABLE, "float32", 1e-4),
        (kernels.PORTABLE, "bfloat16", 0.04),
    ],
)
def test_muon_moves_and_keeps_what_optaxs_does(on, dtype, tolerance):
    def as_matrix(x):
        return optax.contrib.MuonDimensionNumbers(range(x.ndim - 1), -1) if x.ndim > 1 else None

    def third(optimizer):
        state = optimizer.init(weights)
        for own in gradients:
            moves, state = optimizer.update(own, state, weights)
        return jax.tree.leaves((moves, state))

    rng, shapes = np.random.default_rng(0), {"a": (3, 3, 4, 6), "b": (5, 9), "c": (7, 7), "d": (6,)}
    weights, *gradients = (
        {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        for _ in range(4)
    )
    numbers = {"muon_weight_dimension_numbers": lambda own: jax.tree.map(as_matrix, own)}
    theirs = optax.contrib.muon(
        1, ns_steps=3, beta=0.9, weight_decay=0.1, consistent_rms=0.2, **numbers
    )
    ours = planned(dtype).optimizer(on)
    for got, wanted in zip(*(jax.jit(lambda o=o: third(o))() for o in (ours, theirs)), strict=True):
        assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize("network", [{"width": 8, "stages": 2}, {"module": Attending()}])
def test_bfloat16_convolves_in_bfloat16_over_float32_weights_and_learns(network, monkeypatch):
    settings = {"dtype": "bfloat16", "optimizer": "adam"} | network
    trainer, state, batch = prepared(1, 0.01, **settings)
    monkeypatch.setattr(kernels, "for_devices", lambda _: kernels.PORTABLE)
    of_a_gpu = step.trainer.__wrapped__(planned(**settings), Seating(16), batch.labels.sharding)
    lines = of_a_gpu.lower(state, batch).as_text().splitlines()
    assert {"f32" in line for line in lines if "stablehlo.convolution" in line} == {False}
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.variables)} == {"float32"}
    first, *_, last = losses(trainer, state, batch, 100)
    assert last < first / 2


def test_no_trick_of_the_cpus_reaches_a_gpus_programs(monkeypatch):
    settings = {"width": 8, "stages": 2, "stain": 0.1, "optimizer": "sgd"}
    _, state, batch = prepared(1, **settings)
    plan, sharding = planned(**settings), batch.labels.sharding
    monkeypatch.setattr(traces, "kept", lambda program, *_: program)  # those are for one platform

    def tricks():
        train, score = step.trainer.__wrapped__, scoring.scorer.__wrapped__
        traced = [
            train(plan, Seating(16), sharding).trace(state, batch),
            score(plan.model, 2, sharding).trace(state.variables, batch.inputs),
        ]
        text = "".join(t.lower(lowering_platforms=("cuda",)).as_text() for t in traced)
        return {"optimization_barrier" in text, "48x48xf32" in text}  # 16 pixels of three colours

    assert tricks() == {True}
    monkeypatch.setattr(kernels, "for_devices", lambda _: kernels.PORTABLE)
    assert tricks() == {False}
    assert not kernels.PORTABLE.compiler_options


def test_deterministic_reaches_the_compiler_of_every_program(monkeypatch):
    config, asked = Config(image_size=8, model="dense1", deterministic=True), []
    model = assembly.classifier(config, assembly.inputs(config), OneClass(("a", "b")))
    plan, sharding, jit = step.Step(model, config.part(step.Learning)), devices.by_lane(1), jax.jit
    monkeypatch.setattr(jax, "jit", lambda f, **given: asked.append(given) or jit(f, **given))
    step.trainer(plan, Seating(1), sharding), step.stretch_trainer(plan, Seating(1), sharding, 2)
    scoring.scorer(model, 1, sharding)
    initial_weights.fresh(plan, 0, InMemory(np.zeros((1, 8, 8, 3), np.uint8)), np.arange(1))
    assert [own["compiler_options"]["xla_gpu_deterministic_ops"] for own in asked[:4]] == [True] * 4


def test_runs_share_a_step_unless_it_computes_something_else():
    same = {"seed": 1, "epochs": 3, "views": 4, "patience": 2, "learning_rate": 1, "width": 8}
    assert planned(model="dense1", **same) == planned(model="dense1")
    assert set(names_in(AUGMENTATION)) <= vars(Config().part(step.Learning).augmentation).keys()


def test_eight_devices_exchange_statistics_and_gradients_but_no_images():
    trainer, state, batch = prepared(8, model="cnn7_bn", optimizer="adam", image_size=96)
    lines = trainer.lower(state, batch).compile().as_text().splitlines()
    found = [match for line in lines if (match := re.search("=(.*)" + COLLECTIVE, line))]
    assert {match[2] for match in found} == {"all-reduce"}
    assert len(found) == 13  # six BatchNorms forward and back, and one for all gradients
    shapes = re.findall(r"f32\[([\d,]*)\]", " ".join(match[1] for match in found))
    sent = sum(np.prod([int(n) for n in shape.split(",") if n], dtype=int) for shape in shapes)
    assert sent == 963_777 + 2 * 10_048 + 3  # weights, statistics each way, and the totals

    sharding = devices.by_lane(16)
    block = jax.device_put(jax.tree.map(lambda x: np.stack([x] * 5, 1), batch), sharding)
    order = jax.device_put(np.zeros((16, 5), np.int32), sharding)
    taking = feeds.taker(sharding).lower(block, order, np.int32(0)).compile().as_text()
    assert not re.search(COLLECTIVE, taking)


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("constant", [1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 2 / 3, 0.5, 0]),
        ("cosine", [0.5, 1, 0.75, 0.5, 0]),
        ("step", [1, 1, 1, 0.1, 0.1]),
    ],
)
def test_schedules(name, rates):
    optimizer = Config(schedule=name).part(optimizers.Optimizer)
    got = [optimizer.share(np.float32(at)) for at in (0.05, 0.1, 0.4, 0.55, 1)]
    np.testing.assert_allclose(got, rates, atol=1e-6)


def test_l2_adds_the_hidden_kernels_squares_to_the_loss():
    trainer, state, batch = prepared(1, model="dense1", optimizer="sgd", l2=0.01)
    squares = float(
        np.square(state.variables["params"]["network"]["stage0_dense1"]["kernel"]).sum()
    )
    plain = losses(*prepared(1, model="dense1", optimizer="sgd"), 1)
    np.testing.assert_allclose(losses(trainer, state, batch, 1), plain + 0.01 * squares, rtol=1e-5)
