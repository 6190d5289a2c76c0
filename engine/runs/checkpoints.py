"""Checkpoints. All that Orbax is asked to do is here.

checkpoints/N holds `latest` (weights), `optimizer`, `record` (history and position) and, under
early stopping, `best`. Orbax renames the folder into place when it is whole, so they all agree.
It is imported on use, so that a new run's first step does not wait for it.
"""

import contextlib
import dataclasses
import shutil
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from engine.errors import PatchjetError, UserError
from engine.models.classifier import Variables

_ONE_AT_A_TIME = threading.Lock()  # Orbax numbers its operations with a global counter
State = Any  # a named tuple of arrays, with the weights as `variables`


@dataclass
class Record:
    """What a resumed run needs to know besides its weights."""

    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    epoch_seconds: float = 0.0  # spent on the epoch in progress
    seconds: dict[str, float] = field(default_factory=dict)
    finished: bool = False


def save(folder: Path, state: State, best: Variables | None, record: Record) -> None:
    """`state` is on the host. Without `best`, the latest weights are the ones that predict."""
    import orbax.checkpoint as ocp

    kept = _numbers(folder)
    number = max(kept, default=0) + 1
    items = {
        "latest": ocp.args.PyTreeSave(state.variables),
        "record": ocp.args.JsonSave(dataclasses.asdict(record)),
    }
    if best is not None:
        items["best"] = ocp.args.PyTreeSave(best)
    if not record.finished:
        items["optimizer"] = ocp.args.PyTreeSave(_rest_of(state))
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(folder.absolute() / str(number), ocp.args.Composite(**items))
    except (OSError, ValueError) as error:
        _keep_only(folder, kept)
        full = "space" in str(error) or "quota" in str(error).lower()
        raise PatchjetError(
            f"A checkpoint could not be written to {folder}: "
            + ("the disk is full" if full else str(error)[:200])
            + ". Earlier checkpoints are intact; make room and run the same command again."
        ) from None
    _keep_only(folder, [number])


def exist(folder: Path) -> bool:
    return bool(_numbers(folder))


def restore(folder: Path, like: State) -> tuple[State, Variables | None, Record] | None:
    if not (path := _newest(folder)):
        return None
    record = Record(**_read(path, "record"))
    state = like._replace(variables=_read(path, "latest"))
    if not record.finished:
        shape = jax.tree.structure(like._replace(variables={}))
        rest = _read(path, "optimizer")
        leaves = [rest[str(i)] for i in range(len(rest))]
        state = jax.tree.unflatten(shape, leaves)._replace(variables=state.variables)
    return state, _read(path, "best") if (path / "best").exists() else None, record


def restore_weights(folder: Path) -> Variables:
    if not (path := _newest(folder)):
        raise UserError(f"{folder.parent} has no checkpoint yet. Train it first.")
    return _read(path, "best" if (path / "best").exists() else "latest")


def _rest_of(state: State) -> dict[str, np.ndarray]:
    """By position, so that nothing depends on optax's class names."""
    leaves = jax.tree.leaves(state._replace(variables={}))
    return {str(i): np.asarray(leaf) for i, leaf in enumerate(leaves)}


def _numbers(folder: Path) -> list[int]:
    return [int(path.name) for path in folder.glob("*") if path.name.isdecimal()]


def _newest(folder: Path) -> Path | None:
    return folder.absolute() / str(max(numbers)) if (numbers := _numbers(folder)) else None


def _keep_only(folder: Path, numbers: list[int]) -> None:
    for path in folder.glob("*"):
        if path.name not in map(str, numbers):
            shutil.rmtree(path, ignore_errors=True)


def _read(path: Path, item: str) -> Any:
    import orbax.checkpoint as ocp

    how = ocp.args.JsonRestore() if item == "record" else ocp.args.PyTreeRestore()
    try:
        with _checkpointer() as checkpointer:
            return checkpointer.restore(path, ocp.args.Composite(**{item: how}))[item]
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"The checkpoint {path} is damaged: {str(error)[:200]}") from None


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    """One that acts alone: every process has the same weights, so none need be waited for."""
    import orbax.checkpoint as ocp

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(me, {me}, f"process{me}")
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    arrays = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    text = ocp.JsonCheckpointHandler(multiprocessing_options=alone)
    for item in ("latest", "best", "optimizer"):
        registry.add(item, ocp.args.PyTreeSave, arrays)
        registry.add(item, ocp.args.PyTreeRestore, arrays)
    registry.add("record", ocp.args.JsonSave, text)
    registry.add("record", ocp.args.JsonRestore, text)
    handler = ocp.CompositeCheckpointHandler(
        handler_registry=registry, composite_options=ocp.CompositeOptions(alone)
    )
    checkpointer = ocp.Checkpointer(handler, multiprocessing_options=alone)
    with _ONE_AT_A_TIME, contextlib.closing(checkpointer) as opened:
        yield opened
