"""What reading one file gives."""

from typing import NamedTuple

import numpy as np

NOT_DICOM, ANONYMOUS = 0, 1  # in place of the hash of a PatientID


class Picture(NamedTuple):
    pixels: np.ndarray  # [H, W, 1 or 3], at the file's own size
    stored: np.ndarray  # the same, or a DICOM's values before any window
    lossy: bool = False
    patient: int = NOT_DICOM
