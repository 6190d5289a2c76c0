"""Features, a reduction and a classifier as one scikit-learn pipeline, fitted inside a fold."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn import (
    decomposition,
    ensemble,
    feature_selection,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import Nystroem
from sklearn.pipeline import make_pipeline

from engine.classical.estimators import ClassLikeness, MixturePerClass
from engine.errors import UserError

_LEARNED = {"blue_shift": "divergence", "templates": "correlation"}
_MOST_FOR_EXACT_KERNELS = 5000  # rows; beyond, their cost grows with the square


class Choice(NamedTuple):
    features: tuple[str, ...]
    reduction: str
    classifier: str
    components: int


def probabilities(
    choice: Choice,
    seed: int,
    training: Mapping[str, np.ndarray],
    labels: np.ndarray,
    held_out: Mapping[str, np.ndarray],
) -> np.ndarray:
    """[held-out rows, classes]. The mappings hold [rows, features] by family."""

    def part(name: str) -> tuple[np.ndarray, np.ndarray]:
        if name not in _LEARNED:
            return training[name], held_out[name]
        likeness = ClassLikeness(_LEARNED[name]).fit(training[name], labels)
        return likeness.transform(training[name]), likeness.transform(held_out[name])

    rows, unseen = map(np.hstack, zip(*map(part, choice.features), strict=True))
    sample = rows[:: 1 + len(rows) // 500]
    spanned = np.linalg.matrix_rank(preprocessing.StandardScaler().fit_transform(sample))
    if not spanned:
        raise UserError(f"{'+'.join(choice.features)} is the same for every example.")
    components = min(choice.components, int(spanned))
    large = len(rows) > _MOST_FOR_EXACT_KERNELS
    pipeline = make_pipeline(
        *_reduction(choice.reduction, components, large, seed),
        *_classifier(choice.classifier, len(rows), large, seed),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the held-out score tells how it went
        warnings.filterwarnings("ignore", "'C' was deprecated")  # Python 3.11 lacks its successor
        pipeline.fit(rows, labels)
    if hasattr(pipeline, "predict_proba"):
        return pipeline.predict_proba(unseen)
    margins = pipeline.decision_function(unseen)  # an SVM ranks well, but is not calibrated
    return softmax(np.stack([-margins, margins], 1) if margins.ndim == 1 else margins, axis=1)


def _reduction(name: str, components: int, large: bool, seed: int) -> list[Any]:
    scale, ranker = preprocessing.StandardScaler, linear_model.RidgeClassifier(alpha=10)
    pca = decomposition.PCA(components, random_state=seed)
    nmf = decomposition.NMF(components, random_state=seed)
    exact = decomposition.KernelPCA(components, kernel="rbf", random_state=seed)
    kernel_pca = [Nystroem(n_components=1000, random_state=seed), pca] if large else [exact]
    return {
        "pca": [scale(), pca],
        "kernel_pca": [scale(), *kernel_pca, scale()],
        "ica": [scale(), pca, decomposition.FastICA(random_state=seed)],
        "nmf": [preprocessing.MinMaxScaler(clip=True), nmf, scale()],
        "fisher": [scale(), LinearDiscriminantAnalysis(solver="eigen", shrinkage=0.2), scale()],
        "rfe": [scale(), feature_selection.RFE(ranker, n_features_to_select=components, step=0.1)],
    }.get(name, [scale()])


def _classifier(name: str, rows: int, large: bool, seed: int) -> list[Any]:
    approximate = Nystroem(n_components=1000, random_state=seed)
    boosting = ensemble.HistGradientBoostingClassifier
    return {
        "gmm": [MixturePerClass(random_state=seed)],
        "knn": [neighbors.KNeighborsClassifier(min(9, rows))],
        "naive_bayes": [naive_bayes.GaussianNB()],
        "cart": [tree.DecisionTreeClassifier(min_samples_leaf=5, random_state=seed)],
        "boosting": [boosting(min_samples_leaf=10, early_stopping=False, random_state=seed)],
        "svm": [approximate, linear_model.RidgeClassifier(alpha=0.1)] if large else [svm.SVC(C=3)],
        "logistic": [linear_model.LogisticRegression(C=0.1, max_iter=500)],
        "mlp": [neural_network.MLPClassifier((32,), alpha=0.1, random_state=seed)],
    }[name]
