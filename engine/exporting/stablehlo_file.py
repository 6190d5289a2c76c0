"""Writing a program as StableHLO, in the container of `jax.export`, and running the file."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from engine import storage

BESIDE = ".json"  # for the metadata, which the container has no place for


def write(path: Path, program: Any, name: str, given: jax.ShapeDtypeStruct, about: Any) -> None:
    with jax.default_matmul_precision("highest"):  # or a GPU would round the factors
        exported = jax.export.export(jax.jit(program), platforms=["cpu", "cuda", "rocm", "tpu"])
        path.write_bytes(exported(given).serialize())
    storage.write_json(path.with_name(path.name + BESIDE), {"producer": program.__name__} | about)


def read(path: Path) -> Callable[[np.ndarray], np.ndarray]:
    return jax.export.deserialize(bytearray(path.read_bytes())).call
