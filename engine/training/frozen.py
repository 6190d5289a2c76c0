"""When only the head learns and nothing is augmented, the backbone sees each picture once."""

import dataclasses
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
import xxhash

from engine import host, parallel, storage
from engine.data import stores
from engine.data.feeds.feeds import Feed, ResidentFeed
from engine.data.feeds.lanes import Lanes
from engine.models.classifier import Classifier, Variables
from engine.progress import Advance, Progress
from engine.training import scoring
from engine.training.step import State
from engine.training.trainee import Trainee

_READ_AT_ONCE = 256


def on_features(trainee: Trainee, cache_dir: str, data: str, progress: Progress) -> Trainee:
    """The same training on cached features, if it can be. `data` identifies the store's content."""
    step, whole = trainee.step, trainee.state.variables
    model, output = step.model, step.model.network.output
    only_head = step.learning.freeze and list(step.trained(whole)) == [output]
    if not only_head or step.augments or not model.network.has_features or jax.process_count() > 1:
        return trainee

    def head_of(variables: Variables) -> Variables:
        return {"params": {"network": {output: variables["params"]["network"][output]}}}

    def with_head(head: Variables) -> Variables:
        layers = whole["params"]["network"] | head["params"]["network"]
        return whole | {"params": {"network": layers}}

    def save(state: State, best: Variables | None, record: Any) -> None:
        state = state._replace(variables=with_head(state.variables))
        trainee.save(state, best and with_head(best), record)

    key = xxhash.xxh3_64(f"{data}{model.preprocessing}{model.dtype}{_described(model)}".encode())
    for weight in jax.tree.leaves(with_head({"params": {"network": {output: None}}})):
        key.update(np.ascontiguousarray(weight).data)
    scorer, views = scoring.Scorer(model.headless(), [whole], 1), trainee.timetable.views
    cache = host.cache_folder(cache_dir, "features")
    feeds = (trainee.training, trainee.validation)
    both = np.unique(np.concatenate([feed.examples.inputs for feed in feeds]))
    with filelock.FileLock(cache / f"{key.hexdigest()}.lock"):
        by_view = [
            _features(
                scorer, feeds[1].store, rows, view, cache / f"{key.hexdigest()}-{view}", progress
            )
            for view, rows in enumerate([both, *[feeds[1].examples.inputs] * (views - 1)])
        ]
    store = stores.InMemory(np.stack([np.resize(f, by_view[0].shape) for f in by_view], 1))
    head = model.head_alone(store.shape)

    def fed(feed: Feed, lanes: Lanes) -> Feed:
        return ResidentFeed(store, feed.examples, lanes, feed.sharding)

    held_out = Lanes(feeds[1].lanes.count, scoring.batch_size(head, feeds[1].sharding))
    return dataclasses.replace(
        trainee,
        step=dataclasses.replace(
            step, model=head, learning=dataclasses.replace(step.learning, freeze=0)
        ),
        training=fed(feeds[0], feeds[0].lanes),
        validation=fed(feeds[1], held_out),
        save=save,
        state=trainee.state._replace(variables=head_of(whole)),
        best=trainee.best and head_of(trainee.best),
    )


def _described(model: Classifier) -> str:
    return repr(getattr(model.network, "backbone", ""))


def _features(
    scorer: scoring.Scorer,
    store: stores.Store,
    rows: np.ndarray,
    view: int,
    path: Path,
    progress: Progress,
) -> np.ndarray:
    """[rows of the store, D], with NaN in those that no run has needed yet."""
    known = np.load(path) if path.exists() else np.empty((0, 1), np.float32)
    rows = np.setdiff1d(rows, np.flatnonzero(~np.isnan(known[:, 0])))
    if not len(rows):
        return known

    def seen(some: Any) -> Any:
        progress(Advance("embedding", int(rows.searchsorted(some[-1])) + 1, len(rows)))
        pictures: Any = stores.read(store, some)
        return scorer.model.preprocessing.views(pictures, view + 1)[view]

    chunks = map(seen, parallel.chunks(rows, _READ_AT_ONCE))  # type: ignore[arg-type]
    new = np.concatenate([own for (own,) in scorer.outputs(chunks, len(rows))])
    features = np.full((max(len(known), rows[-1] + 1), new.shape[1]), np.nan, np.float32)
    features[: len(known)], features[rows] = known, new
    with storage.replacing(path) as partial, partial.open("wb") as file:
        np.save(file, features)
    return features
