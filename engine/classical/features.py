"""Families of image features. None learns from the data, so each is computed once for all folds."""

import functools
from collections.abc import Callable, Sequence

import cv2
import numpy as np
from skimage import feature

from engine import parallel
from engine.errors import UserError, some, suggestion
from engine.progress import Advance, Progress

_USUAL = ("histogram", "blue_shift", "edges", "pyramid", "haralick", "tissue")
_PROCESSES_FROM = 2000  # images
# Typical mean and spread of H&E tissue in OpenCV's 8-bit Lab.
_LAB_MEAN, _LAB_SPREAD = np.array([160, 155, 115]), np.array([35, 8, 7])
_HUES = 36


def _grey(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if image.shape[2] == 3 else image[..., 0]


def _shares(values: np.ndarray, bins: int, top: int = 256) -> np.ndarray:
    return np.bincount(values.ravel().astype(int) * bins // top, minlength=bins) / values.size


def pixels(image: np.ndarray) -> np.ndarray:
    """The picture itself, at no more than 32x32."""
    side = min(len(image), 32)
    return cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA).ravel() / 255


def pyramid(image: np.ndarray) -> np.ndarray:
    """The detail lost at each level of a Gaussian pyramid, and the last level at 4x4."""
    level: np.ndarray = image.astype(np.float32) / 255
    detail = []
    for _ in range(4):
        smaller = cv2.pyrDown(level)
        lost = np.atleast_3d(level - cv2.pyrUp(smaller, dstsize=level.shape[1::-1]))
        detail += [np.abs(lost).mean((0, 1)), lost.std((0, 1))]
        level = smaller
    coarsest = cv2.resize(level, (4, 4), interpolation=cv2.INTER_AREA)
    return np.concatenate([*detail, coarsest.ravel()])


def edges(image: np.ndarray) -> np.ndarray:
    """Canny edge density, gradient strength, and how well the gradients line up."""
    grey = _grey(image)
    across, down = (cv2.Sobel(grey, cv2.CV_32F, *axis) for axis in ((1, 0), (0, 1)))
    strength = np.hypot(across, down)
    doubled = np.square(across + 1j * down)  # opposite gradients lie along the same edge
    blocks = cv2.blur(np.dstack([doubled.real, doubled.imag, np.abs(doubled)]), (9, 9))
    coherence = np.hypot(blocks[..., 0], blocks[..., 1]) / (blocks[..., 2] + 1)
    densities = [cv2.Canny(grey, low, 2 * low).mean() / 255 for low in (50, 150, 300)]
    strengths = np.percentile(strength, [25, 50, 90]) / 255
    return np.array([*densities, *strengths, coherence.mean(), coherence.std()])


def histogram(image: np.ndarray) -> np.ndarray:
    return np.concatenate([_shares(image[..., channel], 16) for channel in range(image.shape[2])])


def blue_shift(image: np.ndarray) -> np.ndarray:
    """A histogram of hue, which the pipeline compares with each class's by KL divergence."""
    return _shares(cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)[..., 0], _HUES)


def haralick(image: np.ndarray) -> np.ndarray:
    """Co-occurrence statistics at four distances, averaged over four directions."""
    angles = np.arange(4) * np.pi / 4
    counts = feature.graycomatrix(_grey(image) // 16, [1, 2, 4, 7], angles, 16, symmetric=True)
    joint = (counts.sum(3) / counts.sum((0, 1, 3))).transpose(2, 0, 1)  # [distance, 16, 16]
    levels = np.arange(16)
    gap, centred = np.abs(levels[:, None] - levels), levels - joint[0].sum(1) @ levels
    variance = joint[0].sum(1) @ centred**2 + 1e-6
    correlation, surprise = np.outer(centred, centred) / variance, -np.log(joint + 1e-12)
    weights = gap**2, gap, 1 / (1 + gap**2), correlation, joint, surprise
    return np.concatenate([(joint * weight).sum((1, 2)) for weight in weights])


def tissue(image: np.ndarray) -> np.ndarray:
    """Nuclei, stroma and lumen by k-means: shares, and the count, area and roundness of blobs."""
    colours = cv2.cvtColor(image, cv2.COLOR_RGB2Lab).reshape(-1, 3).astype(np.float32)
    first = np.digitize(colours[:, :1], np.percentile(colours[:, 0], [25, 80])).astype(np.int32)
    stop = (cv2.TERM_CRITERIA_MAX_ITER, 6, 0.0)
    _, kinds, centres = cv2.kmeans(colours, 3, first, stop, 1, cv2.KMEANS_USE_INITIAL_LABELS)
    order = np.argsort(centres[:, 0])
    nuclei, stroma, lumen = ((kinds == kind).reshape(image.shape[:2]) for kind in order)
    shares = [nuclei.mean(), stroma.mean(), lumen.mean()]
    return np.r_[shares, centres[order].ravel() / 255, _blobs(nuclei, 3), _blobs(lumen, 20)]


def _blobs(mask: np.ndarray, smallest: int) -> np.ndarray:
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    sizes = np.reshape([(cv2.contourArea(c), cv2.arcLength(c, True)) for c in contours], (-1, 2))
    area, perimeter = sizes[sizes[:, 0] >= smallest].T
    if not len(area):
        return np.zeros(5)
    size, roundness = np.log(area), 4 * np.pi * area / perimeter**2
    return np.array([len(area), size.mean(), size.std(), roundness.mean(), roundness.std()])


def templates(image: np.ndarray) -> np.ndarray:
    """A small grey copy, which the pipeline correlates with each class's mean."""
    return cv2.resize(_grey(image), (12, 12), interpolation=cv2.INTER_AREA).ravel() / 255


FAMILIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    family.__name__: family
    for family in (pixels, pyramid, edges, histogram, blue_shift, haralick, tissue, templates)
}
NEED_COLOUR = ("blue_shift", "tissue")


def evened(image: np.ndarray) -> np.ndarray:
    """Reinhard's colour transfer to fixed H&E statistics. Background is left as it is."""
    stained = image.min(2) < 225
    if stained.sum() < 2:
        return image
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2Lab)
    values = lab[stained]
    standard = (values - values.mean(0)) / np.maximum(values.std(0), 1)
    lab[stained] = np.clip(standard * _LAB_SPREAD + _LAB_MEAN, 0, 255)
    return cv2.cvtColor(lab, cv2.COLOR_Lab2RGB)


def extract(names: Sequence[str], even_stain: bool, images: np.ndarray) -> dict[str, np.ndarray]:
    """float32 [N, features] by family, for uint8 [N, H, W, C]."""
    prepared = [evened(image) for image in images] if even_stain else images
    return {name: np.array(list(map(FAMILIES[name], prepared)), np.float32) for name in names}


def measured(
    read: Callable[[np.ndarray], np.ndarray],
    rows: np.ndarray,
    asked: Sequence[str],
    normalise_stain: bool,
    progress: Progress,
) -> dict[str, np.ndarray]:
    """The families that were `asked` for, or the usual ones, of the images in these rows."""
    for name in set(asked) - set(FAMILIES):
        raise UserError(f"There are no features called {name}. {suggestion(name, list(FAMILIES))}")
    sample = read(rows[:: 1 + len(rows) // 64])
    unfit = NEED_COLOUR if (sample == sample[..., :1]).all() else ()
    if wrong := [name for name in asked if name in unfit]:
        raise UserError(f"--features={some(wrong)} needs colour, and these images are grey.")
    names = tuple(dict.fromkeys(asked or (name for name in _USUAL if name not in unfit)))
    spread = parallel.in_processes if len(rows) >= _PROCESSES_FROM else parallel.in_threads
    images = map(read, np.array_split(rows, 1 + len(rows) // 128))
    parts, done = [], 0
    for part in spread(functools.partial(extract, names, normalise_stain), images):
        parts.append(part)
        progress(Advance("computing features", done := done + len(part[names[0]]), len(rows)))
    return {name: np.concatenate([part[name] for part in parts]) for name in names}
