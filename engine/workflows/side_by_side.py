"""A sweep's runs on a table, trained at once. Alone, each would spend its time on dispatch."""

import collections
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from engine.data import inputs
from engine.data.feeds import feeds
from engine.progress import Advance, Progress
from engine.training import checkpoints, loop, stacked
from engine.training.history import EpochLog
from engine.workflows.train import Training

_MOST_VALUES = 2**27  # of the stacked tables


def grouped(trainings: list[Training]) -> tuple[list[list[Training]], list[Training]]:
    """Groups that can share every step, and the runs that must go alone."""
    alike = collections.defaultdict(list)
    alone = []
    for training in trainings:
        config, study = training.config, training.study
        if (
            study.data.features
            and not config.patience
            and not checkpoints.exist(training.described.path / "checkpoints")
        ):
            shapes = (training.lanes.lanes, training.lanes.steps, study.data.inputs.shape)
            alike[training.method, config.epochs, shapes].append(training)
        else:
            alone.append(training)
    groups = []
    for members in alike.values():
        data = members[0].study.data
        size = max(1, _MOST_VALUES // (len(data.index) * len(data.features)))
        groups += [members[start : start + size] for start in range(0, len(members), size)]
    return groups, alone


def train(group: list[Training], progress: Progress) -> Iterator[Training]:
    """Yields each run as its folder is finished."""
    started, epochs = time.perf_counter(), group[0].config.epochs
    longest = max(len(training.study.valid.rows) for training in group)
    states = _stack([training.initial_state() for training in group])
    blocks = jax.device_put(_stack([_block(training) for training in group]))
    held_out = np.stack(
        [inputs.read(t.study.data.inputs, np.resize(t.study.valid.rows, longest)) for t in group]
    )
    records = [checkpoints.Record(best_epoch=epochs, finished=True) for _ in group]
    for epoch in range(epochs):
        began = time.perf_counter()
        orders = np.stack([training.lanes.order(training.config.seed, epoch) for training in group])
        states, padded = stacked.epoch_trainer(group[0].method)(states, blocks, orders, held_out)
        scores = [
            p[: len(t.study.valid.rows)] for p, t in zip(np.asarray(padded), group, strict=True)
        ]
        seconds = (time.perf_counter() - began) / len(group)
        for training, record, totals, valid in zip(
            group, records, np.asarray(states.totals), scores, strict=True
        ):
            loop.require_finite((totals, valid), f"in {training.described.path.name}")
            record.history.append(
                loop.epoch_row(
                    epoch + 1, totals, training.judge(valid), training.lanes.count, seconds
                )
            )
        progress(Advance(f"{len(group)} runs side by side", epoch + 1, epochs, "epochs"))
    share, states = (
        {"training": (time.perf_counter() - started) / len(group)},
        jax.device_get(states),
    )
    for number, (training, record) in enumerate(zip(group, records, strict=True)):
        with training.claimed():
            path, record.seconds = training.described.path, share
            checkpoints.save(path / "checkpoints", _member(states, number), None, record)
            EpochLog(path, events=False).write(record)
            training.finish(record, scores[number], share, progress)
        yield training


def _block(training: Training) -> feeds.Batch:
    study = training.study
    table = feeds.laid_out(study.weighted(study.train), training.lanes)
    values = inputs.read(study.data.inputs, table.inputs.ravel())
    return table._replace(inputs=values.reshape(*table.inputs.shape, -1))


def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _member(stack: Any, number: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[number], stack)
