"""Groups from DICOM's PatientID. Each is only a number, which means nothing in other data."""

import numpy as np
import pandas as pd

from engine.data.labels import columns
from engine.data.labels.columns import Reading
from engine.data.labels.folders import NONE
from engine.data.pixels.picture import ANONYMOUS, NOT_DICOM
from engine.progress import Note, Progress

_PREFIX, _SOURCE = "patient#", "DICOM's PatientID"


def are_numbered(groups: pd.Series) -> np.ndarray:
    return groups.astype(str).str.startswith(_PREFIX).to_numpy()


def grouped(examples: pd.DataFrame, reading: Reading, progress: Progress) -> pd.DataFrame:
    """Examples without a group get their patient's number, in the order of first appearance."""
    if not examples.filter(["patient_hash"]).any(axis=None) or reading.group_column == NONE:
        return examples
    keys = examples["patient_hash"].to_numpy()
    lacking = (examples["group"] == "").to_numpy() & (keys != NOT_DICOM)
    if not lacking.any():
        return examples
    named = keys > ANONYMOUS
    codes, distinct = pd.factorize(keys[named])
    if len(distinct) < 2:
        how = "the same" if len(distinct) else "blank"
        progress(Note(f"PatientID is {how} in the DICOM files, so it gives no groups."))
        return examples
    if blank := int((lacking & ~named).sum()):
        progress(Note(f"PatientID is blank in {blank:,} DICOM files, which get no group."))
    numbers = np.full(len(keys), "", object)
    numbers[named] = [f"{_PREFIX}{code + 1}" for code in codes.tolist()]
    given = tuple(examples[name].to_numpy(object) for name in ("group", "group_source"))
    ranked = [given, (numbers, np.full(len(keys), _SOURCE, object))]
    return examples.assign(**columns.ranked_groups(ranked, len(keys)))  # type: ignore[arg-type]


def as_in_run(found: pd.DataFrame, ids: pd.Series, own: pd.DataFrame) -> pd.DataFrame:
    """A run's own data keeps the run's numbers. `ids` are those by which the run knows it."""
    numbers = ids.map(own[are_numbered(own["group"])].set_index("id")["group"])
    return found.assign(
        group=found["group"].mask(numbers.notna() & (found["group"] == ""), numbers)
    )
