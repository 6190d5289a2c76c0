"""The weights that a run predicts with.

A finished run has them in one plain file, which loads without the cost of importing Orbax.
"""

from pathlib import Path

import numpy as np
import safetensors.numpy
from flax import traverse_util

from engine import storage
from engine.errors import UserError
from engine.models.classifier import Variables

_FILE = "weights.safetensors"


def write(run: Path, variables: Variables) -> None:
    flat = traverse_util.flatten_dict(variables, sep="/")
    tensors = {name: np.array(value, order="C") for name, value in flat.items()}
    with storage.replacing(run / _FILE) as partial:
        partial.write_bytes(safetensors.numpy.save(tensors))


def read(run: Path) -> Variables:
    if not (run / _FILE).exists():
        from engine.training import checkpoints

        return checkpoints.restore_weights(run / "checkpoints")
    try:
        return traverse_util.unflatten_dict(safetensors.numpy.load_file(run / _FILE), sep="/")
    except safetensors.SafetensorError as error:
        raise UserError(f"{run / _FILE} is damaged ({error}). Copy the run again.") from None
