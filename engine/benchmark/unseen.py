"""Stand-ins for slides that a model has not seen, among patches that name no slide."""

from collections.abc import Callable

import cv2
import numpy as np

TRAIN, HELD_OUT, SEALED = "train", "valid", "test"
_CLUSTERS = 50
_FIFTHS = np.array([TRAIN, TRAIN, TRAIN, HELD_OUT, SEALED])


def appearance(patch: np.ndarray) -> np.ndarray:
    """Of uint8 [H, W, 3]: what depends on staining and focus more than on the tissue."""
    density = -np.log((patch.astype(np.float32) + 1) / 256)
    total = density.sum(2)
    in_order = density.reshape(-1, 3)[np.argsort(total, axis=None, kind="stable")]
    tenths = np.array([part.mean(0) for part in np.array_split(in_order, 10)]) + 0.01
    hues = tenths[[5, 9], :2] / tenths[[5, 9]].sum(1, keepdims=True)  # of stroma and of nuclei
    details = [np.std(total - cv2.GaussianBlur(total, (0, 0), sigma)) for sigma in (0.6, 1.5, 4)]
    return np.r_[hues.ravel(), np.log(tenths[9].sum()), np.diff(np.log(np.add(details, 1e-3)))]


def parts(patches: np.ndarray) -> np.ndarray:
    """For each of [N, H, W, 3], the part that its whole cluster of look-alikes falls in."""
    from sklearn.cluster import KMeans
    from sklearn.preprocessing import QuantileTransformer

    looks = np.array([appearance(patch) for patch in patches])
    # By rank, or a few blank patches would take clusters of their own.
    ranks = QuantileTransformer(n_quantiles=min(len(looks), 1000), subsample=None)
    clusters = KMeans(_CLUSTERS, n_init=3, random_state=0).fit_predict(ranks.fit_transform(looks))
    return np.random.default_rng(0).permutation(np.resize(_FIFTHS, _CLUSTERS))[clusters]


def _recompressed(patch: np.ndarray) -> np.ndarray:
    encoded = cv2.imencode(".jpg", patch[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 40])[1]
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))


def _gamma(power: float) -> Callable[[np.ndarray], np.ndarray]:
    return np.rint(255 * np.linspace(0, 1, 256) ** power).astype(np.uint8).__getitem__


# No recipe may draw these in training.
SHIFTS = {"JPEG 40": _recompressed, "gamma 0.7": _gamma(0.7), "gamma 1.4": _gamma(1.4)}
