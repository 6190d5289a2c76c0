"""DICOM files to an array of model inputs, with pydicom's own pipeline on every core."""

import functools
import multiprocessing
from pathlib import Path

import cv2
import numpy as np
import pydicom
from pydicom.pixels import apply_modality_lut, apply_voi_lut

from engine import host
from engine.benchmark.job import Job, Result, serve, work_rate


def _read(size: int, path: Path) -> np.ndarray:
    header = pydicom.dcmread(path)
    shown = apply_voi_lut(apply_modality_lut(header.pixel_array, header), header)
    small = cv2.resize(shown, (size, size), interpolation=cv2.INTER_AREA)
    return cv2.normalize(small, small, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)


def decode(job: Job) -> Result:
    def work() -> int:
        paths, read = (
            list(Path(job.manifest).rglob("*.dcm")),
            functools.partial(_read, job.image_size),
        )
        with multiprocessing.Pool(host.cores()) as pool:
            return len(np.stack(pool.map(read, paths)))

    return work_rate(work)


if __name__ == "__main__":
    serve(decode=decode)
