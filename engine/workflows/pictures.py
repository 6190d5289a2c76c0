"""Examples as pictures for a page."""

import contextlib

import pandas as pd

from engine.config import Config
from engine.data import files
from engine.data.pixels import decode, slides
from engine.reports.pictures import embedded


def of(examples: pd.DataFrame | None, config: Config, ids: list[str]) -> list[str]:
    """A data URI for each id, or "" where there is no image to show."""
    if examples is None or "kind" not in examples:
        return [""] * len(ids)
    found = {
        location.id: location for location in files.locations(examples[examples["id"].isin(ids)])
    }
    return [_picture(found[name], config) for name in ids]


def _picture(location: files.Location, config: Config) -> str:
    try:
        if not config.tiles:
            with contextlib.suppress(decode.NeedsTiles):
                image = decode.read_image(location, config.bit_depth)
                return embedded(decode.fit(image, config.part(decode.PixelFormat)))
        return embedded(slides.Slide(location, config.part(slides.Tiling)).thumbnail, 240)
    except decode.Unreadable:
        return ""


def centre_margin(config: Config) -> float:
    """The percentage of a side that lies on each side of the labelled centre; 0 without one."""
    return 50 * (1 - config.labelled_centre / config.image_size) if config.labelled_centre else 0
