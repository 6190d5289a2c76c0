"""One page about one image: its class, where the model looked, and what its layers saw."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from engine.data import files
from engine.data.labels.names import folded
from engine.data.pixels import decode
from engine.errors import UserError, some
from engine.inputs.kind import Judge
from engine.inputs.pictures import Pictures
from engine.models import introspection
from engine.progress import Progress, quiet
from engine.reports import pages
from engine.reports.pictures import embedded, mosaic, tinted
from engine.workflows.predict import NO_VERDICT, Blend, Model

_RULES = {
    **dict.fromkeys(("mean", "auto"), "The image's score is the mean of its tiles'."),
    "top": "The image's score is the mean of its most suspicious tiles'.",
    "max": "The image's score is its most suspicious tile's.",
}


def explain(
    model: Model | Blend,
    image: Path,
    output: Path,
    layer: str = "",
    progress: Progress = quiet,
    evidence_for: str = "",
) -> pd.DataFrame:
    """Writes the page and returns the prediction. `layer` keeps one convolution's feature maps.

    Grad-CAM is of the class or finding `evidence_for`, or else of the one that the model favours.
    """
    if isinstance(model, Blend):
        raise UserError("`explain` looks inside one network. Give one run as --workdir.")
    places = {folded(name): place for place, name in enumerate(model.classes)}
    if evidence_for and folded(evidence_for) not in places:
        raise UserError(f"--evidence_for must be one of {some(model.classes, 20)}.")
    target = places.get(folded(evidence_for))
    inputs: Pictures = model.inputs(image).explainable()
    found = files.locations(inputs.find())
    if len(found) != 1:
        raise UserError(f"`explain` takes one image, and {image} holds {len(found):,}.")
    try:
        try:
            probabilities, content = _whole(model, inputs.whole(found[0]), layer, target)
        except decode.NeedsTiles:
            maps = output.with_name(f"{output.stem}_tiles")
            judge = Judge(model.scorer, model.decision, progress, maps)
            scored, probabilities, _ = inputs.score_tiles(found[0], judge)
            rule = NO_VERDICT if np.isnan(probabilities[0]) else _RULES[inputs.verdict]
            content, tile = scored.page(rule)
            content["feature_maps"] = _look_inside(model, *tile, layer)[1] if tile else {}
    except decode.Unreadable as problem:
        raise UserError(f"{image}: {problem}.") from None
    table = model.decision.table(pd.DataFrame({"id": [found[0].id]}), probabilities[None])
    likeliest = pd.Series(probabilities, model.classes).dropna().nlargest(20).astype(float)
    content |= {"prediction": table["prediction"][0], "probabilities": likeliest.to_dict()}
    pages.write(output, "explain.html", name=found[0].id, **content)
    return table


def _whole(
    model: Model, image: np.ndarray, layer: str, target: int | None
) -> tuple[np.ndarray, dict[str, Any]]:
    config, probabilities = model.config, model.scorer([image[None]], 1)
    target = int(model.decision.choose(probabilities)[0]) if target is None else target
    heat, maps = _look_inside(model, image, target, layer)
    size = [round(512 * side / max(image.shape[:2])) for side in image.shape[1::-1]]
    large = np.atleast_3d(cv2.resize(image, size, interpolation=cv2.INTER_CUBIC))
    overlay = ""
    if heat is not None:
        margin = round(256 * (1 - (config.crop or config.image_size) / config.image_size))
        seen = cv2.resize(heat, [side - 2 * margin for side in size], interpolation=cv2.INTER_CUBIC)
        seen = np.pad(seen, margin, constant_values=np.nan)
        overlay = embedded(tinted(large, seen), 512)
    limits = model.decision.thresholds
    name = model.decision.positive or model.classes[target]
    rule = f" It calls {name} from {limits[name]:.4g}." if name in limits else ""
    return probabilities[0], {
        "summary": f"The model gives {model.classes[target]} a probability of "
        f"{probabilities[0, target]:.3f}.{rule}",
        "picture": embedded(large, 512),
        "heat": overlay,
        "heat_title": f"Evidence for {model.classes[target]} (Grad-CAM)",
        "heat_note": "Red is the strongest evidence within this image. "
        "It shows where the model looked, not where disease ends.",
        "tiles": {},
        "feature_maps": maps,
    }


def _look_inside(
    model: Model, image: np.ndarray, target: int, layer: str
) -> tuple[np.ndarray | None, dict[str, str]]:
    heat, maps = introspection.explain(model.scorer.model, model.scorer.members[0], image, target)
    if layer and layer not in maps:
        raise UserError(f"There is no convolution {layer}. It has: {', '.join(maps) or 'none'}.")
    return heat, {
        f"{name} ({' x '.join(map(str, values.shape))})": embedded(mosaic(values[..., :64]), 800)
        for name, values in maps.items()
        if layer in ("", name)
    }
