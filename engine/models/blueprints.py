"""The reference networks as plain data, so that Flax, Keras and PyTorch build the same ones."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Conv:
    """A convolution followed by ReLU."""

    filters: int
    size: int = 3
    stride: int = 1
    padding: str = "SAME"


@dataclass(frozen=True)
class Dense:
    units: int
    activation: str = "relu"


@dataclass(frozen=True)
class Dropout:
    rate: float


@dataclass(frozen=True)
class Pool:
    """2x2 max pooling with stride 2."""


@dataclass(frozen=True)
class Norm:
    """BatchNorm with Keras's momentum and epsilon."""

    momentum: float = 0.99
    epsilon: float = 1e-3


@dataclass(frozen=True)
class Flatten:
    pass


Layer = Conv | Dense | Dropout | Pool | Norm | Flatten


def _cnn7(*norm: Norm) -> tuple[Layer, ...]:
    blocks = [Conv(32, size=7, stride=2)], [Conv(64)] * 4, [Conv(128)] * 2
    stages: list[Any] = [layer for block in blocks for layer in (*block, *norm, Pool())]
    dense: list[Any] = [x for units in (128, 64) for x in (Dense(units), *norm, Dropout(0.5))]
    return (*stages, Flatten(), *norm, *dense)


def _cnn2_64(*dropout: Dropout) -> tuple[Layer, ...]:
    stage: tuple[Layer, ...] = Conv(64, padding="VALID"), Pool(), *dropout
    return (*stage, *stage, Flatten(), Dense(32), Dense(12), *dropout, Dense(8))


# The output layer is left out: its width depends on the classes.
BLUEPRINTS: dict[str, tuple[Layer, ...]] = {
    "cnn7": _cnn7(),
    "cnn7_bn": _cnn7(Norm()),
    "cnn2_32": (*(Conv(32, padding="VALID"), Pool()) * 2, Flatten(), Dense(128)),
    "cnn2_64": _cnn2_64(),
    "cnn2_64_dropout": _cnn2_64(Dropout(0.25)),
    "dense1": (Flatten(), Dense(32, "sigmoid")),
    "dense3": (Flatten(), Dense(32), Dense(12), Dense(8)),
    "mlp": (Flatten(), Dense(20)),
}
