"""When only the head learns and nothing is augmented, the backbone sees each picture once."""

import dataclasses
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np
import xxhash
from flax.traverse_util import flatten_dict, unflatten_dict

from engine import host, parallel, storage
from engine.data import stores
from engine.data.feeds.feeds import Feed, ResidentFeed
from engine.data.feeds.lanes import Lanes
from engine.models.classifier import Classifier, Variables
from engine.models.layers import FITTED
from engine.progress import Advance, Progress
from engine.training import scoring
from engine.training.step import State
from engine.training.trainee import Trainee

_READ_AT_ONCE = 256
_MOST_SAMPLED = 1024


def on_features(trainee: Trainee, cache_dir: str, data: str, progress: Progress) -> Trainee:
    """The same training on cached features, if it can be. `data` identifies the store's content."""
    step, whole = trainee.step, trainee.state.variables
    model, output = step.model, step.model.network.output
    only_head = step.learning.freeze and list(step.trained(whole)) == [output]
    if not only_head or step.augments or not model.network.has_features or jax.process_count() > 1:
        return _standardised(trainee)
    body = {path: x for path, x in flatten_dict(whole).items() if path[1:3] != ("network", output)}

    def head_of(variables: Variables) -> Variables:
        return unflatten_dict({p: x for p, x in flatten_dict(variables).items() if p not in body})

    def with_head(head: Variables) -> Variables:
        return unflatten_dict(body | flatten_dict(head))

    def save(state: State, best: Variables | None, record: Any) -> None:
        state = state._replace(variables=with_head(state.variables))
        trainee.save(state, best and with_head(best), record)

    key = xxhash.xxh3_64(f"{data}{model.preprocessing}{model.dtype}{_described(model)}".encode())
    for weight in jax.tree.leaves(body):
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
    alone = dataclasses.replace(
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
    return _standardised(alone)


def _standardised(trainee: Trainee) -> Trainee:
    """Fits a new `ScaledDense`: features are centred, alike, and together of length 1."""
    model, variables, feed = trainee.step.model, trainee.state.variables, trainee.training
    flat, output = flatten_dict(variables), ("network", model.network.output)
    if (FITTED, *output, "gain") not in flat or flat["params", *output, "kernel"].any():
        return trainee
    rows = np.sort(np.random.default_rng(0).permutation(feed.examples.inputs)[:_MOST_SAMPLED])
    chunks = (stores.read(feed.store, np.array(own)) for own in parallel.chunks(rows.tolist(), 64))
    batches = scoring.Scorer(model.headless(), [variables], 1).outputs(chunks, len(rows))
    features = np.concatenate([own for (own,) in batches])
    variance = features.var(0)
    gain = ((variance + 1e-3 * variance.mean() + 1e-12) * len(variance)) ** -0.5
    flat |= {(FITTED, *output, "mean"): features.mean(0), (FITTED, *output, "gain"): gain}
    return dataclasses.replace(
        trainee, state=trainee.state._replace(variables=unflatten_dict(flat))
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
