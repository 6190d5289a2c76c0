"""Groups from DICOM's PatientID. Each is only a number, which means nothing in other data."""

import numpy as np
import pandas as pd

from engine.data.labels import columns, names
from engine.data.labels.columns import Reading
from engine.data.labels.folders import NONE
from engine.data.pixels.picture import ANONYMOUS, NOT_DICOM
from engine.progress import Note, Progress

_PREFIX, _SOURCE = "patient#", "DICOM's PatientID"


def are_numbered(groups: pd.Series) -> np.ndarray:
    return groups.astype(str).str.startswith(_PREFIX).to_numpy()


def grouped(examples: pd.DataFrame, reading: Reading, progress: Progress) -> pd.DataFrame:
    """A patient's number, in the order of first appearance, is the group where there is none.

    It also replaces folders that were only guessed to be patients, and turn out to be studies.
    """
    if not examples.filter(["patient_hash"]).any(axis=None) or reading.group_column == NONE:
        return examples
    keys = examples["patient_hash"].to_numpy()
    groups, sources = (examples[name].to_numpy(object) for name in ("group", "group_source"))
    lacking, named = (groups == "") & (keys != NOT_DICOM), keys > ANONYMOUS
    codes, distinct = pd.factorize(keys[named])
    if len(distinct) < 2:
        if lacking.any():
            how = "the same" if len(distinct) else "blank"
            progress(Note(f"PatientID is {how} in the DICOM files, so it gives no groups."))
        return examples
    if blank := int((lacking & ~named).sum()):
        progress(Note(f"PatientID is blank in {blank:,} DICOM files, which get no group."))
    numbers = np.full(len(keys), "", object)
    numbers[named] = [f"{_PREFIX}{code + 1}" for code in codes.tolist()]
    ranked = [(groups, sources), (numbers, np.full(len(keys), _SOURCE, object))]
    if not names.determines(numbers, groups):
        guessed = not reading.group_folder and all(
            s.startswith("folder") for s in set(sources) - {""}
        )
        if guessed and names.determines(groups, numbers):
            ranked.reverse()
        else:
            progress(Note("Some files of one PatientID are in different groups, so may be split."))
    return examples.assign(**columns.ranked_groups(ranked, len(keys)))


def as_in_run(found: pd.DataFrame, ids: pd.Series, own: pd.DataFrame) -> pd.DataFrame:
    """A run's own data keeps the run's numbers. `ids` are those by which the run knows it."""
    numbers = ids.map(own[are_numbered(own["group"])].set_index("id")["group"])
    return found.assign(group=found["group"].mask(numbers.notna(), numbers))
