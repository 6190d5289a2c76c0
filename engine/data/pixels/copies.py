"""Which images are copies of one another, even when flipped, turned or saved again as JPEG."""

import cv2
import numpy as np
import xxhash


def fingerprint(image: np.ndarray) -> int:
    """A hash of [H, W, 1 or 3] that all its flips and turns share: they only reverse or swap its
    row and column sums."""
    if image.shape[2] == 1:
        image = image.repeat(3, axis=2)
    height, width = image.shape[:2]
    if image.dtype == np.uint8:
        rows, columns = (
            cv2.reduce(lines.reshape(len(lines), -1), 0, cv2.REDUCE_SUM, dtype=cv2.CV_32S)
            for lines in (cv2.transpose(image), image)
        )
    else:  # floats are summed as their bits, since rounding depends on the order
        exact = image.astype(np.float32).view(np.int32) if image.dtype.kind == "f" else image
        rows, columns = exact.sum(axis=1, dtype=np.int64), exact.sum(axis=0, dtype=np.int64)
    sums = [_either_way(rows.reshape(height, 3)), _either_way(columns.reshape(width, 3))]
    return xxhash.xxh3_64_intdigest(min(sums) + max(sums))


def _either_way(sums: np.ndarray) -> bytes:
    return min(sums.tobytes(), sums[::-1].tobytes())
