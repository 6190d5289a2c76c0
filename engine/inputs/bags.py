"""Bags of tile features, one for each slide: from feature files, or embedded from the slides."""

import collections
import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import filelock
import numpy as np
import pandas as pd
import xxhash

from engine import host
from engine.data import dataset, files, stores
from engine.data.dataset import Dataset
from engine.data.files import Location
from engine.data.pixels.problems import NeedsTiles, Unreadable
from engine.data.pixels.slides import Slide
from engine.data.sources import bag_parts, feature_files
from engine.data.sources.feature_files import FeatureFile
from engine.errors import UserError, some
from engine.evaluation.holdout import Holdout
from engine.inputs.embedding import Embedder
from engine.inputs.kind import Fitting, Inputs, Judge, Port, Settings
from engine.progress import Advance, Progress
from engine.reports.attention_maps import AttentionMap

_HASHES = ["digest", "fingerprint"]


@dataclass(frozen=True)
class Bags(Inputs):
    feature_width: int
    features_from: str
    tiles_per_image: int
    image_microns_per_pixel: float
    embedder: Callable[[], Embedder] | None = field(default=None, compare=False)

    recipe = "slides"

    def preprocessing(self, shape: tuple[int, ...] = ()) -> Any:
        from engine.models import preprocessing

        return preprocessing.Bag(shape or (1, self.feature_width + 1))

    def port(self) -> Port:
        facts = {"feature_width": self.feature_width, "encoder": self.features_from or None}
        return Port("features", np.float32, (self.feature_width,), facts)

    def fit(self, found: pd.DataFrame, fitting: Fitting) -> tuple[Dataset, Settings]:
        labelled, own, fitted = files.locations(found[found["label"] != ""]), self, {}
        if self.embedder:
            scaled = self.embedder().scaled([at for at in labelled if not _is_features(at)])
            own = replace(self, embedder=lambda: scaled)
            fitted = {"microns_per_pixel": scaled.tiling.microns_per_pixel}
        data = fitting.load(own)
        encoder = max(data.index["encoder"], default="")
        if fitting.parent["features_from"] not in ("", encoder) and encoder:
            raise UserError(f"--pretrained takes features from {fitting.parent['features_from']}.")
        return data, {**fitted, "feature_width": data.store.shape[1] - 1, "features_from": encoder}

    def load(self, found: pd.DataFrame, keep: bool, progress: Progress) -> Dataset:
        index, bags, rows = dataset.labelled(found, self.source.data), [], []
        for location in files.locations(index):
            try:
                bag = self._bag(location, progress)
                digest = xxhash.xxh3_64()
                collections.deque(_digested(bag, digest), 0)
                rows.append((*_hashes(bag, digest.intdigest()), *bag.shape, bag.encoder, ""))
                bags.append(bag)
            except Unreadable as problem:
                rows.append((np.uint64(0), np.uint64(0), 0, 0, "", str(problem)))
            progress(Advance("reading", len(rows), len(index), "bags"))
        facts = pd.DataFrame(rows, columns=[*_HASHES, "tiles", "depth", "encoder", "problem"])
        usable = facts["problem"] == ""
        if not bags:
            dataset.tolerate(index[["id"]].join(facts["problem"]), 0, progress)
        _require_one_encoder(index[["id"]].join(facts)[usable])
        sizes, width = facts["tiles"][usable].to_numpy(), bags[0].shape[1]
        store = bag_parts.BagParts(bags, sizes, width, self.tiles_per_image)
        counts = pd.Series(store.counts, facts.index[usable]).reindex(facts.index, fill_value=0)
        copies = pd.factorize(facts["fingerprint"])[0]
        return dataset.of(found, facts.assign(count=counts, copy_set=copies), store)

    def _bag(self, location: Location, progress: Progress) -> FeatureFile:
        cache_dir = self.source.cache_dir
        if not location.exists:
            raise Unreadable("no such file")
        if _is_features(location):
            return feature_files.at(files.local_path(location, cache_dir))
        if not self.embedder:
            raise UserError(
                f"{location.id} is no feature file, and no encoder is named. Train with "
                "--pretrained=hf:NAME, or make feature files with `embed`."
            )
        embedder = self.embedder()
        key = (location[1:], embedder.for_slides, replace(embedder.tiling, cache_dir=""))
        name = xxhash.xxh3_64_hexdigest(ascii(key).encode())
        path = host.cache_folder(cache_dir, "features") / f"{name}.h5"
        with filelock.FileLock(f"{path}.lock"):
            if not path.exists():
                embedder.write_slide(location, path, progress)
        return feature_files.at(path)

    def combined(self, scores: np.ndarray, holdout: Holdout) -> np.ndarray:
        owners = holdout.valid.owners
        return holdout.decision.from_logits(bag_parts.pooled(scores, owners)[0])[owners]

    def find(self) -> pd.DataFrame:
        return self.source.unlabelled()

    def given(self, value: Any) -> pd.DataFrame:
        bags = [value] if getattr(value, "ndim", 0) == 2 else list(value)
        if bags and all(isinstance(bag, str | os.PathLike) for bag in bags):
            return files.as_index([files.of_file(path, str(path)) for path in bags])
        with contextlib.suppress(TypeError, ValueError):
            arrays = [np.asarray(bag, np.float32) for bag in bags]
            fit = (len(x) and x.shape[1:] == (self.feature_width,) for x in arrays)
            if arrays and all(fit) and all(np.isfinite(x).all() for x in arrays):
                ids = np.arange(len(arrays)).astype(str)
                return pd.DataFrame({"id": ids, "bag": pd.Series(arrays, dtype=object)})
        raise UserError(f"Give paths, or finite arrays [tiles, {self.feature_width}], one per bag.")

    def score(self, found: pd.DataFrame, judge: Judge) -> tuple[np.ndarray, pd.DataFrame]:
        probabilities = np.full((len(found), len(judge.decision.classes)), np.nan)
        hashes, problems = np.zeros((len(found), 2), np.uint64), [""] * len(found)
        for row, bag in enumerate(found.get("bag", [])):
            probabilities[row] = _attended([bag], len(bag), judge)[0]
        for row, location in enumerate([] if "bag" in found else files.locations(found)):
            try:
                _, probabilities[row], hashes[row] = self.score_tiles(location, judge)
            except Unreadable as problem:
                problems[row] = str(problem)
            judge.progress(Advance("predicting", row + 1, len(found), "bags"))
        return probabilities, pd.DataFrame(hashes, columns=_HASHES).assign(problem=problems)

    def score_tiles(self, location: Location, judge: Judge) -> tuple[AttentionMap, np.ndarray, Any]:
        """Where the model looked, the bag's probabilities, and its hashes."""
        bag, digest = self._bag(location, judge.progress), xxhash.xxh3_64()
        if bag.shape[1] != self.feature_width:
            raise Unreadable(
                f"has {bag.shape[1]} features, and the model takes {self.feature_width}"
            )
        if bag.encoder and self.features_from not in ("", bag.encoder):
            raise Unreadable(f"is from {bag.encoder}, and the model takes {self.features_from}")
        probabilities, attention = _attended(_digested(bag, digest), bag.shape[0], judge)
        slide = None
        if self.embedder and not _is_features(location):
            slide = functools.cache(functools.partial(Slide, location, self.embedder().tiling))
        seen = AttentionMap(
            location.id, attention, bag.places(), self.image_microns_per_pixel, slide
        )
        if judge.maps:
            seen.write(judge.maps)
        return seen, probabilities, _hashes(bag, digest.intdigest())

    def explainable(self) -> Self:
        return self

    def whole(self, location: Location) -> np.ndarray:
        raise NeedsTiles

    def measure(self, data: Dataset, asked: Sequence[str], progress: Progress) -> dict[str, Any]:
        if asked:
            raise UserError("--features describe images. Of a bag, the mean of its tiles is used.")
        rows = np.arange(data.index["count"].sum())[:, None]
        sums = np.concatenate([stores.read(data.store, row).sum(1) for row in rows])
        return {"mean": sums[:, :-1] / sums[:, -1:]}


def _is_features(location: Location) -> bool:
    return bool(re.search(r"(?i)\.h5$", location.id))


def _digested(bag: FeatureFile, digest: Any) -> Iterator[np.ndarray]:
    for block in bag.blocks():
        digest.update(block.data)
        yield block


def _hashes(bag: FeatureFile, digest: int) -> tuple[np.uint64, np.uint64]:
    """Our own files know their slide, under whichever encoder."""
    return np.uint64(digest), np.uint64(bag.stated("fingerprint") or digest)


def _attended(blocks: Any, count: int, judge: Judge) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities from every tile, and each tile's share of the attention."""
    by_batch = judge.probabilities.outputs(map(bag_parts.one_by_one, blocks), count)
    by_member = map(np.concatenate, zip(*by_batch, strict=True))
    logits, shares = zip(
        *(bag_parts.pooled(s, np.zeros(count, int)) for s in by_member), strict=True
    )
    probabilities = judge.decision.from_logits(np.concatenate(logits)).mean(0)
    return judge.decision.calibration(probabilities), np.mean(shares, 0)


def _require_one_encoder(bags: pd.DataFrame) -> None:
    for column, unit in (("depth", " features"), ("encoder", "")):
        kinds = bags[bags[column] != ""].groupby(column)["id"]
        if kinds.ngroups > 1:
            named = (f"{kind}{unit} ({some(ids, 2)})" for kind, ids in kinds)
            raise UserError(f"The bags come from different encoders: {some(named)}. Keep one kind.")
