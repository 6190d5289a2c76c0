"""Exporting a model as one program, from raw inputs to calibrated probabilities."""

import importlib
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from engine.errors import PatchjetError, UserError, suggestion
from engine.exporting import plain
from engine.inputs.kind import Port
from engine.models.layers import FITTED
from engine.runs import outputs
from engine.workflows.predict import Blend, Model, Workdir, load

FORMATS = ("onnx", "stablehlo")
_TOLERANCE = 1e-4
_MARK = b"patchjet_export"  # the program's name, which each format has near one end of its file


def export(
    workdir: Workdir,
    output: str | os.PathLike,
    format: str = "",
    config: str = "",
    threshold: float | str | None = None,
    **changes: Any,
) -> dict[str, Any]:
    """Writes the model that `load` would give, if it passes a check, and returns its metadata."""
    path = Path(output)
    writer = importlib.import_module(f"engine.exporting.{_format_of(path, format)}_file")
    _require_replaceable(path, path.with_name(path.name + writer.BESIDE))
    model = load(workdir, config, threshold, **changes | {"precision": "float32"})
    port = _port(model)

    def patchjet_export(x: jax.Array) -> jax.Array:
        return _mean([_probabilities(member, x) for member in model.members])

    given = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("N"), *port.shape), port.dtype)
    _require_free_batch(patchjet_export, given)
    about = _metadata(model, port)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        writer.write(draft := Path(folder, path.name), patchjet_export, port.name, given, about)
        _check(writer.read(draft), model, port)
        path.with_name(path.name + writer.BESIDE).unlink(missing_ok=True)
        for written in sorted(draft.parent.iterdir(), reverse=True):
            written.replace(path.with_name(written.name))
    return about


def _format_of(path: Path, asked: str) -> str:
    suffix = path.suffix.lower()[1:]
    chosen = asked or (suffix if suffix in FORMATS else "onnx")
    if chosen not in FORMATS:
        raise UserError(f"--format cannot be {chosen}. {suggestion(chosen, FORMATS)}")
    if path.is_dir() or (suffix == "onnx") != (chosen == "onnx"):
        raise UserError(f"{path} must be the name of a .{chosen} file.")
    return chosen


def _require_replaceable(path: Path, beside: Path) -> None:
    for own in (path, beside):
        outputs.require_replaceable(own)
        # Weights alone bear no mark, but the model that they belong to does.
        if own.exists() and not _is_export(path if own.suffix == ".data" else own):
            raise UserError(
                f"The output would replace {own}, which this command did not write. "
                "Choose another --output, or delete that file."
            )


def _is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(64)
        file.seek(max(0, path.stat().st_size - 64))
        return not start or _MARK in start + file.read()


def _port(model: Model | Blend) -> Port:
    first, *others = (member.inputs().port() for member in model.members)
    for other in others:
        if differing := [key for key in first.facts if first.facts[key] != other.facts.get(key)]:
            raise UserError(
                f"These runs take different inputs (their {differing[0]} differs), so they cannot "
                "be one file. Export each, and average their probabilities."
            )
    return first


def _mean(arrays: list[jax.Array]) -> jax.Array:
    return sum(arrays[1:], arrays[0]) / len(arrays) if len(arrays) > 1 else arrays[0]


def _probabilities(member: Model, x: jax.Array) -> jax.Array:
    scorer = member.scorer
    each = [plain.probabilities(scorer.model, own, x, scorer.views) for own in scorer.members]
    return member.decision.calibration(_mean(each))


def _require_free_batch(program: Any, given: jax.ShapeDtypeStruct) -> None:
    try:
        jax.eval_shape(program, given)
    except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation) as error:
        raise UserError(
            f"The model must work for any batch size, but with a free one it fails: "
            f"{str(error).splitlines()[0]}. Write x.shape[0] for len(x), and loop over no examples."
        ) from error


def _metadata(model: Model | Blend, port: Port) -> dict[str, Any]:
    decision, first = model.decision, model.members[0]
    return {
        "task": first.scorer.model.targets.task,
        "classes": list(model.classes),
        "positive_class": decision.positive or None,
        "threshold": decision.thresholds or None,
        "calibration": decision.calibration.described(),
        "views": first.scorer.views,
        **port.facts,
    }


def _check(exported: Any, model: Model | Blend, port: Port) -> None:
    inputs = _made_up(model.members[0], port)
    for batch in (inputs[:1], inputs):
        with jax.default_matmul_precision("highest" if jax.default_backend() != "cpu" else None):
            expected = model.predict(batch)[model.decision.columns].to_numpy()
        given = np.asarray(exported(batch))
        difference = np.abs(given - expected).max() if given.shape == expected.shape else np.inf
        if not difference <= _TOLERANCE:
            raise PatchjetError(
                f"The exported model's probabilities differ from `predict`'s by {difference:.2g}, "
                "so it was not written. A model of your own must compute in float32, and score "
                "each example alone."
            )


def _made_up(model: Model, port: Port) -> np.ndarray:
    """Four inputs that are usual enough for the probabilities not to be all 0 and 1."""
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(4, *port.shape))
    if port.dtype == np.uint8:
        tints = rng.uniform(80, 200, (4, 1, 1, port.shape[2]))
        waves = np.sin(np.add.outer(*(np.arange(n) * rng.uniform(0.2, 1) for n in port.shape[:2])))
        contrast = np.array([5, 10, 20, 30])[:, None, None, None]
        return np.clip(tints + contrast * (noise + waves[..., None]), 0, 255).astype(np.uint8)
    scaling = model.scorer.members[0][FITTED]["scaling"]
    spread = 1 / np.where(scaling["gain"], scaling["gain"], 1)
    return (scaling["mean"] + noise * spread / 2).astype(np.float32)
