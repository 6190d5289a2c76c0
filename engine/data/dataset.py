"""A data set that is ready to learn from: readable, labelled examples and their inputs."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from engine.data import inputs
from engine.data.pixels import cache, decode
from engine.data.sources import tabular
from engine.errors import UserError, some
from engine.progress import Note, Progress


@dataclass(frozen=True)
class Dataset:
    # Also digest, fingerprint, copy_set, brightest, and the `count` rows of `inputs` from `first`.
    index: pd.DataFrame
    inputs: inputs.Inputs
    skipped: pd.DataFrame  # id, problem
    left_out: dict[str, int]  # examples without a label, by reason

    @property
    def features(self) -> tuple[str, ...]:
        return tabular.features_of(self.index)

    @property
    def bytes(self) -> int:
        size = math.prod(self.inputs.shape) * np.dtype(self.inputs.dtype).itemsize
        return size * int(self.index["count"].sum())


def input_rows(examples: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The rows of `inputs` for these examples, and the position of the example that owns each."""
    counts = examples["count"].to_numpy()
    owners = np.repeat(np.arange(len(examples)), counts)
    offsets = examples["first"].to_numpy() - (np.cumsum(counts) - counts)
    return offsets[owners] + np.arange(len(owners)), owners


def survey(
    found: pd.DataFrame, how: cache.Decoding, keep_pixels: bool, progress: Progress
) -> Dataset:
    """Reads every labelled example once. Those with a problem move to `skipped`."""
    index = found[found["label"] != ""].reset_index(drop=True)
    if index.empty:
        raise UserError(
            f"Nothing in {how.data} has a label. It needs class folders or a label table."
        )
    problems = pd.Series([], dtype=str)
    source: inputs.Inputs
    if features := tabular.features_of(index):
        values = tabular.values(index, features)
        source = inputs.InMemory(values)
        digests = decode.digests_of(values)
        index = index.assign(digest=digests, fingerprint=digests, brightest=0.0, count=1)
        index["copy_set"] = pd.factorize(digests)[0]
    else:
        seen, source = cache.decoded(index, how, keep_pixels, progress)
        height, width = seen.sizes.T
        index = index.assign(digest=seen.digests, count=seen.counts, height=height, width=width)
        index = index.assign(fingerprint=seen.fingerprints, brightest=seen.brightest)
        index["copy_set"] = seen.copy_sets
        problems = pd.Series(seen.problems, seen.problem_rows, dtype=str)
    index["first"] = np.cumsum(index["count"].to_numpy(np.int64)) - index["count"]
    skipped = pd.DataFrame({"id": index["id"][problems.index], "problem": problems})
    usable = index.drop(problems.index).reset_index(drop=True)
    left_out = found["left_out"][found["label"] == ""].value_counts()
    return Dataset(usable, source, skipped.reset_index(drop=True), left_out.to_dict())


def tolerate(skipped: pd.DataFrame, usable: int, progress: Progress) -> None:
    """A few bad files are left out and named. Many mean that something else is wrong."""
    if skipped.empty:
        return
    total = usable + len(skipped)
    causes = some(skipped["id"] + ": " + skipped["problem"], 2)
    if not usable or len(skipped) > max(10, total / 100):
        raise UserError(
            f"{len(skipped):,} of {total:,} files cannot be used, which is too many to leave out. "
            f"`inspect` lists them all. {causes}."
        )
    progress(Note(f"Left out {len(skipped):,} of {total:,} files. {causes}."))
