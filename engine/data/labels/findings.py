"""Several findings per example, as one text: `Edema|Mass|?Effusion`.

A finding that is not named is absent, and one after `?` is unknown.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from engine.data.labels import names
from engine.data.labels.tables import key

NONE = "No Finding"
COLUMN = "findings"  # of an index of findings: all their names, joined, in every row
PRESENT, ABSENT, UNKNOWN = 1, 0, -1


def listed(text: str, separator: str = "|") -> tuple[str, ...]:
    """The names in a text, each once."""
    parts = (part.strip() for part in text.split(separator))
    return tuple(dict.fromkeys(p for p in parts if key(p) not in ("", key(NONE), "no_findings")))


def of(index: pd.DataFrame) -> tuple[str, ...]:
    """The findings that an index speaks of. One of classes has none."""
    return listed(index[COLUMN].iloc[0]) if COLUMN in index and len(index) else ()


def mentioned(labels: pd.Series) -> list[str]:
    """The findings in these labels, in one spelling each."""
    found = [name.removeprefix("?") for label in labels.unique() for name in listed(label)]
    return list(pd.unique(names.merged(np.array(found, object))))


def cells(labels: pd.Series, findings: Sequence[str]) -> np.ndarray:
    """int8 [N, findings] of PRESENT, ABSENT and UNKNOWN. Other findings are passed over."""
    codes, distinct = pd.factorize(labels)
    places = {names.folded(name): place for place, name in enumerate(findings)}
    found = np.full((len(distinct), len(findings)), ABSENT, np.int8)
    for row, label in zip(found, distinct, strict=True):
        for name in listed(label):
            if (place := places.get(names.folded(name.removeprefix("?")))) is not None:
                row[place] = UNKNOWN if name.startswith("?") else PRESENT
    return found[codes]


def texts(cells: np.ndarray, findings: Sequence[str]) -> np.ndarray:
    """The way back from `cells`. A row of which nothing is known has no label."""
    distinct, codes = np.unique(cells, axis=0, return_inverse=True)
    joined = [
        "|".join("?" * (c == UNKNOWN) + name for name, c in zip(findings, row, strict=True) if c)
        for row in distinct.tolist()
    ]
    labels = np.array([text or NONE for text in joined], object)
    return np.where((distinct == UNKNOWN).all(1), "", labels)[codes.ravel()]


def one_by_one(table: pd.DataFrame, column: str = "label") -> pd.DataFrame:
    """A row for each name in each label."""
    return table.assign(**{column: table[column].str.split("|")}).explode(column, ignore_index=True)
