"""What is wrong with a data set, the gravest first."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from engine.data.labels.findings import COLUMN

_IMBALANCE = 4  # the largest class over the smallest


class Finding(NamedTuple):
    headline: str
    advice: str
    rows: pd.DataFrame = pd.DataFrame()


def findings(index: pd.DataFrame, skipped: pd.DataFrame) -> Iterator[Finding]:
    """`index` has each example's copy_set and final split."""
    if len(skipped):
        advice = "Training leaves them out, and stops if they are more than both 1% and ten."
        yield Finding(f"Missing or unreadable files: {len(skipped):,}.", advice, skipped)
    copies = index[index["copy_set"].duplicated(keep=False)].sort_values("copy_set", kind="stable")
    copies = copies.assign(copy_of=copies.groupby("copy_set")["id"].transform("first"))
    shown = ["id", "label", "split", "copy_of"]
    if len(clashes := _varying(copies, "copy_set", "label")):
        yield Finding(
            f"Examples with a copy under another label: {len(clashes):,}.",
            "One of each set of labels is wrong.",
            clashes[shown],
        )
    flatters = "The data's own splits are kept, so this flatters held-out scores."
    if len(far := _varying(copies, "copy_set", "split")):
        yield Finding(f"Examples with a copy in another split: {len(far):,}.", flatters, far[shown])
    if len(shared := _varying(index[index["group"] != ""], "group", "split")):
        rows = shared.groupby(["group", "split"]).size().unstack(fill_value=0).reset_index()
        yield Finding(f"Groups in more than one split: {len(rows):,}.", flatters, rows)
    if len(repeats := copies[copies["id"] != copies["copy_of"]]):
        advice = "The splits that patchjet makes keep copies together."
        yield Finding(f"Examples that repeat another: {len(repeats):,}.", advice, repeats[shown])
    counts = index["label"].value_counts()
    if COLUMN not in index and len(counts) > 1 and counts.iloc[0] > _IMBALANCE * counts.iloc[-1]:
        (largest, most), *_, (smallest, fewest) = counts.items()
        headline = f"{largest} has {most:,} examples, and {smallest} only {fewest:,}."
        yield Finding(headline, "Judge by AUC and sensitivity, and consider --balance_classes.")


def _varying(rows: pd.DataFrame, within: str, column: str) -> pd.DataFrame:
    return rows[rows.groupby(within)[column].transform("nunique") > 1]
