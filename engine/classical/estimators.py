"""The few estimators that scikit-learn lacks."""

from typing import Self

import numpy as np
from scipy.special import rel_entr, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.mixture import GaussianMixture


class ClassLikeness(TransformerMixin, BaseEstimator):
    """How each row compares with each class's mean row: by KL divergence, or by correlation."""

    def __init__(self, measure: str) -> None:
        self.measure = measure

    def fit(self, rows: np.ndarray, labels: np.ndarray) -> Self:
        self.means_ = np.stack([rows[labels == label].mean(0) for label in np.unique(labels)])
        return self

    def transform(self, rows: np.ndarray) -> np.ndarray:
        if self.measure == "divergence":
            likeness = np.stack([rel_entr(rows, mean + 1e-6).sum(1) for mean in self.means_], 1)
        else:
            likeness = _unit(rows) @ _unit(self.means_).T
        return np.hstack([likeness, likeness[:, 1:] - likeness[:, :1]])


def _unit(rows: np.ndarray) -> np.ndarray:
    centred = rows - rows.mean(1, keepdims=True)
    return centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-9)


class MixturePerClass(ClassifierMixin, BaseEstimator):
    """One Gaussian mixture for each class, and Bayes's rule between them."""

    def __init__(self, components: int = 3, random_state: int = 0) -> None:
        self.components, self.random_state = components, random_state

    def fit(self, rows: np.ndarray, labels: np.ndarray) -> Self:
        self.classes_, counts = np.unique(labels, return_counts=True)
        self.log_priors_ = np.log(counts / len(labels))
        self.mixtures_ = [
            GaussianMixture(
                min(self.components, count),
                covariance_type="full" if rows.shape[1] <= 10 else "diag",
                reg_covar=1e-3,
                random_state=self.random_state,
            ).fit(rows[labels == label].astype(np.float64))
            for label, count in zip(self.classes_, counts, strict=True)
        ]
        return self

    def predict_proba(self, rows: np.ndarray) -> np.ndarray:
        densities = np.stack([mixture.score_samples(rows) for mixture in self.mixtures_], 1)
        return softmax(densities + self.log_priors_, axis=1)
