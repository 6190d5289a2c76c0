"""The weights that a run predicts with.

A finished run has them in one plain file, which loads without the cost of importing Orbax.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash
from flax import traverse_util

from engine import storage
from engine.errors import UserError
from engine.evaluation.familiarity import Familiar
from engine.models.classifier import Variables
from engine.runs import folder, formats

_FILE, _FAMILIAR = "weights.safetensors", "familiar.npz"


def write(run: Path, variables: Variables) -> None:
    flat = traverse_util.flatten_dict(variables, sep="/")
    tensors = {name: np.array(value, order="C") for name, value in flat.items()}
    with storage.replacing(run / _FILE) as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, {"checksum": _checksum(tensors)}))


def read(run: Path) -> Variables:
    if not (run / _FILE).exists():
        return _from_checkpoint(run)
    try:
        with safetensors.safe_open(run / _FILE, "numpy") as stored:
            tensors = {name: stored.get_tensor(name) for name in stored.offset_keys()}
            expected = (stored.metadata() or {}).get("checksum") or _witness(run, tensors)
        if _checksum(tensors) != expected:
            raise safetensors.SafetensorError("its values are not those that were saved")
    except safetensors.SafetensorError as error:
        raise UserError(f"{run / _FILE} is damaged ({error}). Copy the run again.") from None
    return traverse_util.unflatten_dict(tensors, sep="/")


def write_familiar(run: Path, familiar: Familiar | None) -> None:
    if familiar:
        folder.write_arrays(run / _FAMILIAR, familiar._asdict())


def read_familiar(runs: Sequence[Path]) -> list[Familiar]:
    """Each run's, or none if one of them has none."""
    found = []
    for path in (run / _FAMILIAR for run in runs):
        if not path.exists():
            return []
        with formats.naming_damage(path), np.load(path) as stored:
            found.append(Familiar(**stored))
    return found


def checksum(variables: Variables) -> str:
    return _checksum(traverse_util.flatten_dict(variables, sep="/"))


def _checksum(tensors: dict[str, np.ndarray]) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(tensors[name].tobytes())
    return digest.hexdigest()


def _witness(run: Path, tensors: dict[str, np.ndarray]) -> str:
    """For a file without a checksum. Training seldom leaves an exact zero, but damage does."""
    suspect = not all(value.all() and np.isfinite(value).all() for value in tensors.values())
    if suspect and any(run.glob("checkpoints/*/latest")):
        return checksum(_from_checkpoint(run))
    kernels = [value for name, value in tensors.items() if name.endswith("kernel")]
    return _checksum(tensors) if all(kernel.any() for kernel in kernels) else ""


def _from_checkpoint(run: Path) -> Variables:
    from engine.runs import checkpoints

    return checkpoints.restore_weights(run / "checkpoints")
