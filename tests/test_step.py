import re

import jax
import numpy as np
import pytest

from engine import Config
from engine.data.feeds import feeds
from engine.data.feeds.lanes import Batch
from engine.data.inputs import InMemory
from engine.models import classifier
from engine.training import devices, optimizers, start, step

COLLECTIVE = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("


def prepared(count, dtype="float32", lanes=16, side=16, **settings):
    """The step over `count` devices, its first state, and a batch that is easy to learn."""
    config = start.sized(Config(image_size=side, schedule="constant", **settings), 100)
    labels = np.arange(lanes, dtype=np.int32) % 2
    images = np.random.default_rng(0).integers(150, size=(lanes, side, side, 3), dtype=np.uint8)
    images[labels == 1, ..., 0] += 80
    method = step.Method.of(classifier.build(config, 2, dtype), config)
    variables = start.fresh_variables(method, config, InMemory(images), np.arange(lanes))
    sharding = devices.by_lane(lanes, count)
    assert sharding.mesh.size == count
    state = step.initial_state(method, variables, config, 100)
    batch = jax.device_put(Batch(images, labels, np.ones(lanes, np.float32)), sharding)
    return (
        step.trainer(method, sharding),
        jax.device_put(state, devices.everywhere(sharding)),
        batch,
    )


def losses(trainer, state, batch, steps):
    totals = [0]
    for _ in range(steps):
        state = trainer(state, batch)
        totals.append(float(state.totals[0]))
    assert state.totals[1] == steps * len(batch.labels)
    return np.diff(totals) / len(batch.labels)


def test_one_and_four_devices_give_the_same_losses():
    """With BatchNorm, dropout and augmentation, each of which could depend on the devices."""
    settings = {"model": "cnn7_bn", "optimizer": "sgd", "learning_rate": 1e-4, "flips": "dihedral"}
    one, four = (losses(*prepared(count, **settings), 3) for count in (1, 4))
    np.testing.assert_allclose(one, four, rtol=2e-3)


@pytest.mark.parametrize("optimizer", optimizers.USUAL_RATES)
def test_every_optimizer_learns(optimizer):
    first, *_, last = losses(*prepared(1, model="dense3", optimizer=optimizer), 80)
    assert last < first / 2


def test_the_bfloat16_step_learns_and_lowers_for_cuda():
    trainer, state, batch = prepared(1, "bfloat16", width=8, stages=2, stain=0.05)
    lowered = trainer.trace(state, batch).lower(lowering_platforms=("cuda",)).as_text()
    assert re.search(r"stablehlo\.convolution.*bf16", lowered)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.variables)} == {"float32"}
    first, *_, last = losses(trainer, state, batch, 40)
    assert last < first / 2


def test_eight_devices_exchange_statistics_and_gradients_but_no_images():
    trainer, state, batch = prepared(8, model="cnn7_bn", optimizer="adam", side=96)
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
        ("constant", [1, 1, 1, 1]),
        ("linear", [0.5, 1, 0.5, 0]),
        ("cosine", [0.5, 1, 0.5, 0]),
        ("step", [1, 1, 0.1, 0.1]),
    ],
)
def test_schedules(name, rates):
    got = [optimizers.schedule(name, np.float32(at)) for at in (0.05, 0.1, 0.55, 1)]
    np.testing.assert_allclose(got, rates, atol=1e-6)


def test_l2_adds_the_hidden_kernels_squares_to_the_loss():
    trainer, state, batch = prepared(1, model="dense1", optimizer="sgd", l2=0.01)
    squares = float(
        np.square(state.variables["params"]["network"]["stage0_dense1"]["kernel"]).sum()
    )
    plain = losses(*prepared(1, model="dense1", optimizer="sgd"), 1)
    np.testing.assert_allclose(losses(trainer, state, batch, 1), plain + 0.01 * squares, rtol=1e-5)
