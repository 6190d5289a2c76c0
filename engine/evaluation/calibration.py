"""From a model's probabilities to ones that come true as often as they say."""

from dataclasses import dataclass
from typing import Any

import numpy as np

_LEAST = 1e-37  # float32 gives 0 for anything much smaller
_SLOPE_SPREAD, _OFFSET_SPREAD = 1.0, 2.0  # of the priors, which hold a tiny split near no change


@dataclass(frozen=True)
class Calibration:
    """Logits times `slope`, which undoes smoothing and overconfidence, plus `offsets`.

    Those undo class weights. Without them the likeliest class stays the same.
    """

    slope: float = 1.0
    offsets: tuple[float, ...] = ()  # by class

    @classmethod
    def stored(cls, content: dict[str, Any] | None) -> "Calibration":
        if content and "each" in content:
            return EachAlone(each=tuple(map(cls.stored, content["each"])))
        return cls(float(content["slope"]), tuple(content["offsets"])) if content else cls()

    def described(self) -> dict[str, Any] | None:
        return {"slope": self.slope, "offsets": list(self.offsets)} if self else None

    def __bool__(self) -> bool:
        return self != Calibration()

    def __call__(self, probabilities: Any) -> Any:
        """[..., classes], as an array of NumPy or JAX."""
        if not self:
            return probabilities
        xp = probabilities.__array_namespace__()
        logs = xp.log(xp.maximum(probabilities, _LEAST))
        # Below about one in a million the slope eases, or sure answers would round to a tied 1.
        logits = xp.maximum(self.slope * logs, logs / 2 - 14) + xp.asarray(self.offsets or 0.0)
        odds = xp.exp(logits - logits.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def weighted(self, calibrated: np.ndarray) -> np.ndarray:
        """Scores whose classes are in the order that the model gave them."""
        return calibrated * np.exp(-np.array(self.offsets or 0.0))


@dataclass(frozen=True)
class EachAlone(Calibration):
    """For findings, whose probabilities do not sum to 1: each is a question of two classes."""

    each: tuple[Calibration, ...] = ()

    def described(self) -> dict[str, Any]:
        return {"each": [own.described() for own in self.each]}

    def __call__(self, probabilities: Any) -> Any:
        xp = probabilities.__array_namespace__()
        pairs = xp.stack([1 - probabilities, probabilities], axis=-1)
        return xp.stack([own(pairs[..., n, :])[..., 1] for n, own in enumerate(self.each)], axis=-1)


def fitted_to(labels: np.ndarray, probabilities: np.ndarray, offsets: bool) -> Calibration:
    """By likelihood, for `labels` [N] and `probabilities` [N, classes].

    As in Platt's method, each class is taken to hide a mistake or so. So a split without any
    does not make the model certain.
    """
    from scipy import optimize, special

    count, logs = probabilities.shape[1], np.log(np.maximum(probabilities, _LEAST))
    doubt = 1 / (np.bincount(labels)[labels, None] * count / 2 + 2)
    wanted = np.where(labels[:, None] == np.arange(count), 1 - doubt, doubt / (count - 1))
    spreads = np.array([_SLOPE_SPREAD] + [_OFFSET_SPREAD] * count * offsets)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = np.exp(values[0]) * logs
        given = special.log_softmax(scaled + (values[1:] if offsets else 0), axis=1)
        excess = np.exp(given) - wanted
        gradient = np.append((excess * scaled).sum(), excess.sum(0))[: len(values)]
        prior = values / spreads**2
        return values @ prior / 2 - (wanted * given).sum(), gradient + prior

    bounds = [(-4, 4)] + [(-10, 10)] * count * offsets
    best = optimize.minimize(loss, 0 * spreads, jac=True, bounds=bounds, tol=1e-12).x
    return Calibration(float(np.exp(best[0])), tuple(best[1:].tolist()))
