"""Which images are copies of one another, even when flipped, turned or saved again as JPEG.

The limits are for levels of 0..255. They lie above what JPEG of quality 50 does to tissue, X-rays
and photographs, and far below what tells two such images apart.
"""

from collections.abc import Callable, Iterator

import cv2
import numpy as np
import pandas as pd
import xxhash

_SIDE = 8  # of a thumbnail
_RADIUS = 7  # between the descriptors of copies
_CROWD = 24  # an image with this many likenesses is one of a pattern, as blank glass is
_THUMBNAIL_ERROR = 5
_MEAN_ERROR, _PEAK_ERROR = 3, 25
_ERROR_SHARE = 0.3  # of the image's own detail


def fingerprints(images: np.ndarray) -> list[int]:
    """For each of [N, H, W, 1 or 3], a hash that its flips and turns share, since they only
    reverse or swap its row and column sums."""
    count, height, width, channels = images.shape
    if images.dtype == np.uint8:  # five times as fast as NumPy
        rows = _sums(images.reshape(count * height, -1), 1).reshape(count, height)
        by_colour = np.stack([_sums(image, 0).reshape(width, channels) for image in images])
    else:  # floats are summed as their bits, since rounding depends on the order
        exact = images.astype(np.float32).view(np.int32) if images.dtype.kind == "f" else images
        rows, by_colour = exact.sum((2, 3), np.int64), exact.sum(1, np.int64)
    if channels == 1:  # as if it were read in colour
        rows, by_colour = 3 * rows, by_colour.repeat(3, axis=2)
    return list(map(_hash, rows, np.einsum("nwc->nw", by_colour), np.einsum("nwc->nc", by_colour)))


def _sums(image: np.ndarray, axis: int) -> np.ndarray:
    return cv2.reduce(image, axis, cv2.REDUCE_SUM, None, cv2.CV_32S)


def _hash(rows: np.ndarray, columns: np.ndarray, colours: np.ndarray) -> int:
    lines = sorted([min(sums.tobytes(), sums[::-1].tobytes()) for sums in (rows, columns)])
    return xxhash.xxh3_64_intdigest(b"".join(lines) + colours.tobytes())


def thumbnails(pixels: np.ndarray) -> np.ndarray:
    """uint8 [N, 8, 8] in grey, for uint8 [N, H, W, C]."""
    strip = _grey(pixels.reshape(-1, *pixels.shape[2:]))
    small = cv2.resize(strip, (_SIDE, _SIDE * len(pixels)), interpolation=cv2.INTER_AREA)
    return small.reshape(-1, _SIDE, _SIDE)


def sets(count: int, pairs: list[np.ndarray]) -> np.ndarray:
    """A number for each of `count` rows, shared by all that a chain of `pairs` [P, 2] joins."""
    joined = np.concatenate(pairs)
    if not len(joined):
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(joined), bool), tuple(joined.T)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def equal(keys: np.ndarray) -> np.ndarray:
    """[P, 2]: each row whose key came before, and the row where it first did."""
    codes = pd.factorize(keys)[0]
    firsts = np.flatnonzero(~pd.Index(codes).duplicated())[codes]
    later = np.flatnonzero(firsts != np.arange(len(keys)))
    return np.column_stack([later, firsts[later]])


def saved_again(
    small: np.ndarray, lossy: np.ndarray, read: Callable[[int], np.ndarray]
) -> np.ndarray:
    """[P, 2]: enough pairs to join the images that differ only by a flip, a turn and JPEG's loss.

    `small` are their thumbnails, `lossy` marks the JPEGs, and `read` gives an image's pixels.
    """
    pairs, leader = [], np.arange(len(small))
    for row, other, turns in _candidates(small, lossy):
        if leader[row] != leader[other]:
            first, second = (_shrunk(read(one)) for one in (row, other))
            if any(_same(first, _turned(second, turn)) for turn in turns):
                pairs.append((row, other))
                leader[[row, other]] = leader[[row, other]].min()
    return np.array(pairs, int).reshape(-1, 2)


def _candidates(small: np.ndarray, lossy: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """Two rows, and the turns of the second under which their thumbnails agree."""
    rows = np.flatnonzero(small.max((1, 2)) > small.min((1, 2)) + _THUMBNAIL_ERROR)
    if len(rows) < 2 or not lossy.any():
        return
    from scipy.spatial import KDTree

    points = _descriptors(small[rows])
    tree = KDTree(points, balanced_tree=False, compact_nodes=False)
    for part in np.array_split(tree.indices, 1 + len(rows) // 2048):  # neighbours share their work
        # With eps, the search ends early where all images are alike, and is not quadratic there.
        near = tree.query(points[part], _CROWD, 1, distance_upper_bound=_RADIUS, workers=-1)[1]
        owner, rank = np.nonzero((near < len(rows)) & (near != part[:, None]))
        first, second = rows[part[owner]], rows[near[owner, rank]]
        ours, theirs = small[first].astype(np.int16), small[second]
        errors = [np.abs(ours - _turned(theirs, turn)).max((1, 2)) for turn in range(8)]
        agree = np.transpose(errors) <= _THUMBNAIL_ERROR
        alike = agree.any(axis=1)
        crowded = np.bincount(owner, alike)[owner] >= _CROWD - 1
        for pair in np.flatnonzero(
            alike & ~crowded & (first < second) & (lossy[first] | lossy[second])
        ):
            yield first[pair], second[pair], np.flatnonzero(agree[pair])


def _descriptors(small: np.ndarray) -> np.ndarray:
    """[N, 16]: the lowest cosines, less the signs that flips and the order that turns change."""
    cosines = np.cos(np.pi * np.outer(range(4), np.arange(_SIDE) + 0.5) / _SIDE) / 2
    cosines[0] /= 3  # JPEG shifts the mean most
    sizes = np.abs(small.reshape(len(small), -1) @ np.kron(cosines, cosines).T.astype(np.float32))
    mirrored = sizes[:, np.arange(16).reshape(4, 4).T.ravel()]
    below = np.tri(4, dtype=bool).ravel()
    return np.where(below, np.maximum(sizes, mirrored), np.minimum(sizes, mirrored))


def _turned(images: np.ndarray, turn: int) -> np.ndarray:
    return np.rot90(images[..., ::-1] if turn >= 4 else images, turn, (-2, -1))


def _grey(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.shape[2] == 3 else image[..., 0]


def _shrunk(image: np.ndarray) -> np.ndarray:
    """Small and smooth, which keeps what the picture shows and little of JPEG's noise."""
    grey, side = _grey(image).astype(np.float32), min(len(image), 64)
    return cv2.blur(cv2.resize(grey, (side, side), interpolation=cv2.INTER_AREA), (3, 3))


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    error, detail = first - second, first - cv2.blur(first, (9, 9))
    allowed = min(_MEAN_ERROR, _ERROR_SHARE * float(detail.std()))
    return bool(error.std() <= allowed and np.abs(error).max() <= _PEAK_ERROR)
