"""Whether a picture lies among the training data, by Mahalanobis' distance in two spaces.

One is the network's last features. They discard what did not help to classify, so that an X-ray
can look like bland tissue there. The other is therefore the picture's colour and sharpness.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

COLUMN = "unfamiliar"
BEYOND = 0.02, 0.01  # of held-out examples, by looks and by features
_FAINT = 2  # levels of 255. Below this, blank pictures would be told apart by their noise.
_LEAST_SPREAD = 0.1  # of the mean one, so that a feature which never varied does not decide
_RIDGE = 0.01  # variance added in every direction, since few examples span few
_WORTH_SAYING = 0.1  # of new examples


class Familiar(NamedTuple):
    """An ellipsoid in each space: a centre [D], and a matrix that takes it to the unit ball."""

    looks_centre: Any
    looks_matrix: Any
    features_centre: Any
    features_matrix: Any

    def distances(self, pixels: Any, features: Any) -> Any:
        """[N], above 1 for those that lie outside either. The arrays are NumPy's or JAX's."""
        by_looks = _lengths(looks(pixels), self.looks_centre, self.looks_matrix)
        by_features = _lengths(features, self.features_centre, self.features_matrix)
        return pixels.__array_namespace__().maximum(by_looks, by_features)


def looks(pixels: Any) -> Any:
    """Of uint8 [N, H, W, C]: the mean colour, and how colours change over 1, 2 and 4 rows."""
    xp = pixels.__array_namespace__()
    rows = [pixels[:, n : pixels.shape[1] - 4 + n : 4].astype(xp.float32) for n in (0, 1, 2, 4)]
    changes = [below - rows[0] for below in rows[1:]]
    changes += [change - xp.roll(change, 1, 3) for change in changes]  # of hue alone
    logs = [xp.log(_FAINT + abs(change).mean(1).mean(1)) for change in changes]
    return xp.concat([rows[0].mean(1).mean(1) / 255, *logs], axis=1)


def _lengths(points: Any, centre: Any, matrix: Any) -> Any:
    return (((points - centre[None]) @ matrix) ** 2).sum(1) ** 0.5


def ellipsoid(trained: np.ndarray, held_out: np.ndarray, beyond: float) -> tuple[np.ndarray, ...]:
    """Around all but `beyond` of both, [N, D]. Each of the `trained` is measured as if left out."""
    count, centre = len(trained), trained.mean(0, dtype=np.float64)
    scatter = (trained - centre).T @ (trained - centre)
    variances = scatter.diagonal()
    floor = _LEAST_SPREAD**2 * variances.sum() / max(len(centre), 1) + 1e-6
    matrix = np.linalg.inv(np.linalg.cholesky(scatter + np.diag(_RIDGE * (variances + floor)))).T
    leverage = np.minimum(_lengths(trained, centre, matrix) ** 2 + 1 / count, 1 - 1e-9)
    left_out = (leverage / (1 - leverage) - 1 / count) ** 0.5
    both = left_out, _lengths(held_out, centre, matrix)
    limit = max(np.quantile(own, 1 - beyond, method="higher") for own in both)
    return centre.astype(np.float32), (matrix / (1.01 * limit)).astype(np.float32)  # for rounding


def agreed(tables: Sequence[pd.DataFrame], ids: pd.Series) -> dict[str, np.ndarray]:
    """The column for these ids, by half or more of the tables that have it. Empty if none has."""
    marked = [table[["id", COLUMN]] for table in tables if COLUMN in table]
    if not marked:
        return {}
    return {COLUMN: (ids.map(pd.concat(marked).groupby("id")[COLUMN].mean()) >= 0.5).to_numpy()}


def caution(marked: int, total: int) -> list[str]:
    """A sentence, unless so few are marked that familiar data could give as many."""
    said = (
        f"{marked:,} of {total:,} images lie far from the training data, where {sum(BEYOND):.0%} "
        f"is usual. Their predictions may be wrong. The column {COLUMN} marks them."
    )
    return [said] * bool(marked > _WORTH_SAYING * total)
