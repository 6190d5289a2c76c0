"""How the peers read image files."""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from engine.benchmark.job import Job
from engine.parallel import chunks, in_threads


def read_image(job: Job, path: str) -> np.ndarray:
    size = (job.image_size, job.image_size)
    mode = cv2.IMREAD_COLOR_RGB if job.channels == 3 else cv2.IMREAD_GRAYSCALE
    return cv2.resize(np.asarray(cv2.imread(path, mode)), size).reshape(*size, -1)


def listed(job: Job) -> list[str]:
    with open(job.manifest, newline="") as manifest:
        return [row["path"] for row in csv.DictReader(manifest)]


def batches(
    job: Job, paths: list[str], then: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> Iterator[np.ndarray]:
    """uint8 [N, H, W, C], or what `then` makes of that, from threads that work ahead."""

    def read(batch: list[str]) -> np.ndarray:
        return then(np.stack([read_image(job, path) for path in batch]))

    return in_threads(read, chunks(paths, job.batch_size))


def write_scores(job: Job, paths: list[str], scores: np.ndarray) -> None:
    with Path(job.manifest).with_name("peer.csv").open("w", newline="") as output:
        csv.writer(output).writerows([("id", "label"), *zip(paths, scores.tolist(), strict=True)])
