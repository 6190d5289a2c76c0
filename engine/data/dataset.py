"""A data set that is ready to learn from: readable, labelled examples and their inputs."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from engine.data.pixels.problems import NO_FILE, NO_PICTURE
from engine.data.sources import tabular
from engine.data.stores import Store
from engine.errors import UserError, some
from engine.progress import Note, Progress


@dataclass(frozen=True)
class Dataset:
    # Also digest, fingerprint, copy_set, and the `count` rows of the store from `first`.
    index: pd.DataFrame
    store: Store
    skipped: pd.DataFrame  # id, problem
    left_out: dict[str, int]  # examples without a label, by reason

    @property
    def features(self) -> tuple[str, ...]:
        return tabular.features_of(self.index)

    @property
    def bytes(self) -> int:
        size = math.prod(self.store.shape) * np.dtype(self.store.dtype).itemsize
        return size * int(self.index["count"].sum())


def input_rows(examples: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The store's rows for these examples, and the position of the example that owns each."""
    counts = examples["count"].to_numpy()
    owners = np.repeat(np.arange(len(examples)), counts)
    offsets = examples["first"].to_numpy() - (np.cumsum(counts) - counts)
    return offsets[owners] + np.arange(len(owners)), owners


def labelled(found: pd.DataFrame, source: str) -> pd.DataFrame:
    if (found["label"] == "").all():
        raise UserError(f"Nothing in {source} has a label. It needs class folders or a table.")
    return found[found["label"] != ""].reset_index(drop=True)


def of(found: pd.DataFrame, facts: pd.DataFrame, store: Store) -> Dataset:
    """`facts` has a row for each labelled example. Those with a problem move to `skipped`."""
    index = labelled(found, "").assign(**facts.to_dict("series"))
    index["first"] = np.cumsum(index["count"].to_numpy(np.int64)) - index["count"]
    usable, left_out = index["problem"] == "", found["left_out"][found["label"] == ""]
    kept, lost = (index[rows].reset_index(drop=True) for rows in (usable, ~usable))
    return Dataset(kept, store, lost[["id", "problem"]], left_out.value_counts().to_dict())


def tolerate(skipped: pd.DataFrame, usable: int, progress: Progress) -> None:
    """A few bad files are left out and named. Many mean that something else is wrong."""
    if skipped.empty:
        return
    total = usable + len(skipped)
    causes = some(skipped["id"] + ": " + skipped["problem"], 2)
    faults = int((~skipped["problem"].str.startswith(NO_PICTURE)).sum())
    if not usable or faults > max(10, total / 100):
        missing = usable and (skipped["problem"] == NO_FILE).any()
        raise UserError(
            f"{len(skipped):,} of {total:,} examples cannot be used, too many to leave out. "
            f"{causes}. `inspect` lists them all."
            + " To use only the files that are there, pass --skip_missing."
            * bool(missing)
        )
    progress(Note(f"Left out {len(skipped):,} of {total:,} files. {causes}."))
