"""One page about one image: its class, where the model looked, and what its layers saw."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from engine.data import files, sources
from engine.data.pixels import decode
from engine.errors import UserError
from engine.models import introspection
from engine.progress import Progress, quiet
from engine.reports import pages, pictures
from engine.workflows.model import NO_VERDICT, Model

_TILES_SHOWN = 12
_RULES = {
    **dict.fromkeys(("mean", "auto"), "The image's score is the mean of its tiles'."),
    "top": "The image's score is the mean of its most suspicious tiles'.",
    "max": "The image's score is its most suspicious tile's.",
}


def explain(
    model: Model, image: Path, output: Path, layer: str = "", progress: Progress = quiet
) -> pd.DataFrame:
    """Writes the page and returns the prediction. `layer` keeps one convolution's feature maps."""
    if model.features:
        raise UserError("`explain` takes an image, and this model takes a table. Use `predict`.")
    found = files.locations(sources.find_unlabelled(model.config.replace(data=image)))
    if len(found) != 1:
        raise UserError(f"`explain` takes one image, and {image} holds {len(found):,}.")
    try:
        try:
            probabilities, content = _whole(model, found[0], layer)
        except decode.NeedsTiles:
            probabilities, content = _tiled(model, found[0], layer, output, progress)
    except decode.Unreadable as problem:
        raise UserError(f"{image}: {problem}.") from None
    table = model.decision.table(pd.DataFrame({"id": [found[0].id]}), probabilities[None])
    likeliest = (
        pd.Series(probabilities, model.classes).dropna().nlargest(10).astype(float).to_dict()
    )
    pages.write(
        output,
        "explain.html",
        name=found[0].id,
        prediction=table["prediction"][0],
        probabilities=likeliest,
        **content,
    )
    return table


def _whole(model: Model, location: files.Location, layer: str) -> tuple[np.ndarray, dict[str, Any]]:
    config = model.config
    if config.tiles:
        raise decode.NeedsTiles
    image = decode.fit(
        decode.read_image(location, config.bit_depth), config.part(decode.PixelFormat)
    )
    probabilities = model.probabilities([image[None]], 1)
    target = int(model.decision.choose(probabilities)[0])
    heat, maps = _look_inside(model, image, target, layer)
    large = np.atleast_3d(cv2.resize(image, (512, 512), interpolation=cv2.INTER_CUBIC))
    overlay = ""
    if heat is not None:
        margin = round(256 * (1 - (config.crop or config.image_size) / config.image_size))
        seen = cv2.resize(heat, (512 - 2 * margin,) * 2, interpolation=cv2.INTER_CUBIC)
        overlay = pictures.embedded(
            pictures.tinted(large, np.pad(seen, margin, constant_values=np.nan)), 512
        )
    threshold = model.decision.threshold
    rule = "" if threshold is None else f" It calls {model.decision.positive} from {threshold:.4g}."
    return probabilities[0], {
        "summary": f"The model gives class {model.classes[target]} a probability of "
        f"{probabilities[0, target]:.3f}.{rule}",
        "picture": pictures.embedded(large, 512),
        "heat": overlay,
        "heat_title": f"Evidence for class {model.classes[target]} (Grad-CAM)",
        "heat_note": "Red is the strongest evidence within this image. "
        "It shows where the model looked, not where disease ends.",
        "tiles": {},
        "feature_maps": maps,
    }


def _tiled(
    model: Model, location: files.Location, layer: str, output: Path, progress: Progress
) -> tuple[np.ndarray, dict[str, Any]]:
    scored, verdict, _ = model.score_slide(location, progress)
    scored.write(output.with_name(f"{output.stem}_tiles"))
    slide, name = scored.slide, model.classes[scored.shown]
    top = scored.table().nlargest(_TILES_SHOWN, f"p_{name}")
    tiles = [slide.read_block(slide.cells[[position]])[0] for position in top.index]
    cards = [
        pages.Card(f"x {x:,}, y {y:,}", f"p({name}) = {p:.3f}", pictures.embedded(tile))
        for x, y, p, tile in zip(top["x"], top["y"], top[f"p_{name}"], tiles, strict=True)
    ]
    called = int((scored.decision.choose(scored.probabilities) == scored.shown).sum())
    rule = NO_VERDICT if np.isnan(verdict[0]) else _RULES[model.config.verdict]
    return verdict, {
        "summary": f"{called:,} of {len(slide.cells):,} tiles with tissue are of class {name}. "
        + rule,
        "picture": pictures.embedded(slide.thumbnail, 1200),
        "heat": pictures.embedded(scored.heat_map(), 1200),
        "heat_title": f"Probability of class {name}, by tile",
        "heat_note": "From 0 (blue) to 1 (red). Background is not scored.",
        "tiles": {"The highest-scoring tiles; the feature maps are of the first": cards},
        "feature_maps": _look_inside(model, tiles[0], scored.shown, layer)[1],
    }


def _look_inside(
    model: Model, image: np.ndarray, target: int, layer: str
) -> tuple[np.ndarray | None, dict[str, str]]:
    heat, maps = introspection.explain(model.network, model.weights[0], image, target)
    if layer and layer not in maps:
        raise UserError(
            f"There is no convolution {layer}. The model has: {', '.join(maps) or 'none'}."
        )
    return heat, {
        f"{name} ({' x '.join(map(str, values.shape))})": pictures.embedded(
            pictures.mosaic(values[..., :64]), 800
        )
        for name, values in maps.items()
        if layer in ("", name)
    }
