"""The settings of --from_data: a network, a size, channels and augmentation that suit the images.

Only the data counts, so any machine trains the same model.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from engine import assembly, parallel, recipes
from engine.config import Config
from engine.data import files
from engine.data.pixels import decode
from engine.errors import UserError
from engine.inputs.pictures import Pictures
from engine.models.pretrained.files import Unavailable
from engine.runs.origins import Start
from engine.training.augment import Augmentation

ENCODER = "hf:facebook/dinov2-small"
_PATCH, _STAGES = 14, 13  # of that network
_MANY = 10_000  # images, from which `jet` learns enough by itself
_FEW = 500  # images, which are worth a closer look each
_SAMPLED = 64
Settings = dict[str, Any]


@dataclass(frozen=True)
class Glance:
    """What a sample shows of the images that may be trained on."""

    count: int
    side: int  # the median of their longer sides
    grey: bool
    stained: bool  # pink and purple, as under H&E


def applies(config: Config) -> bool:
    """Not if the user has named or shaped a network, or takes slides apart."""
    shaped = config.pretrained or config.width or config.crop or config.stages != 4
    shaped = shaped or config.model != "jet" or recipes.builder(config)
    whole = type(assembly.pictures(config)) is Pictures and not config.bags
    return "model" in config.open and whole and not shaped


def glance(config: Config, found: pd.DataFrame) -> Glance | None:
    """None if no image can be read, which loading will explain."""
    own = found[(found["label"] != "") & (found["split"] != "test") & (found["kind"] != "missing")]
    sample = files.locations(own.iloc[:: 1 + len(own) // _SAMPLED])
    form = decode.PixelFormat(32, 3, "area", config.bit_depth, config.window)
    read = functools.partial(decode.decode, form=form, provisional=True)
    seen = [one for one in parallel.in_threads(read, [[x] for x in sample]) if not one.problems]
    if not seen:
        return None
    pixels = np.concatenate([one.pixels for one in seen])
    red, green, blue = pixels.mean((1, 2)).T
    side = int(np.median([one.sizes.max() for one in seen]))
    stained = np.mean(np.minimum(red, blue) > green + 4) > 0.75
    return Glance(len(own), side, bool(np.ptp(pixels, axis=3).max() <= 2), bool(stained))


def chosen(config: Config, seen: Glance) -> Settings:
    """What differs from `config`. Nothing that the user gave does."""
    fixed_scale = config.resize == "none" or config.microns_per_pixel or config.labelled_centre
    free = set(config.open) - ({"image_size"} if fixed_scale or config.image_width else set())

    def size(least: int, most: int, unit: int, more: int = 0) -> int:
        fitting = min(max(unit * math.ceil((seen.side + more) / unit), least), most)
        return fitting if "image_size" in free else config.image_size

    wanted: Settings = {"channels": 1} if seen.grey and not _needs_colour(config) else {}
    augmented: Settings = {}
    if seen.stained and config.channels == 3:
        augmented = {"flips": "both" if config.image_width else "dihedral", "stain": 0.1}
    closely = size(112, 224 if seen.count <= _FEW else 168, _PATCH, more=32)  # enlarging pays
    if seen.count >= _MANY or "pretrained" not in free:
        wanted |= {"image_size": size(48, 96, 16), **augmented}
    elif closely % _PATCH or config.image_width or _asks_for_fine_tuning(config):
        wanted |= {"pretrained": "imagenet", "model": "resnet18", "image_size": size(96, 160, 32)}
        wanted |= {"optimizer": "adamw", "epochs": config.epochs or 6, **augmented}
    else:
        pooling = config.pooling.replace("auto", "depths")
        wanted |= {"pretrained": ENCODER, "model": "vit", "image_size": closely, "pooling": pooling}
        wanted |= {"freeze": _STAGES, "augment": False, **recipes.FINE_TUNING}
    usual = recipes.configure(config.config)
    free |= {n for n in wanted if n not in usual.open and getattr(config, n) == getattr(usual, n)}
    return {n: value for n, value in wanted.items() if n in free and value != getattr(config, n)}


def _needs_colour(config: Config) -> bool:
    return bool(config.stain or config.normalise_stain)


def _asks_for_fine_tuning(config: Config) -> bool:
    """A head on frozen features has no use for augmentation, nor for a whole network's rates."""
    unasked = {n: getattr(Config(), n) for n in ("flips", "jitter", "contrast") if n in config.open}
    augments = config.replace(**unasked).part(Augmentation).changes
    return augments or bool(config.learning_rate) or "optimizer" not in config.open


def described(settings: Settings, seen: Glance) -> str:
    kind = "grey " * seen.grey + "stained " * seen.stained
    said = (
        f"Chosen for {seen.count:,} {kind}images of about {seen.side} pixels: {_flags(settings)}."
    )
    few = " So few learn best from pretrained weights; --pretrained=none starts without them."
    return said + few * ("pretrained" in settings)


def require_weights(config: Config, settings: Settings) -> None:
    """Stops if those that were chosen cannot be had. No other model takes their place."""
    if "pretrained" not in settings:
        return
    name = settings["pretrained"].replace("imagenet", "hf:timm/resnet18.a1_in1k")[3:]
    try:
        config.part(Start).origin()
    except Unavailable:
        flags = _flags(settings | {"pretrained": "FOLDER"})
        raise UserError(
            f"So few images need pretrained weights, and {name} is neither cached nor could it be "
            f"downloaded. Bring model.safetensors and the JSON files from "
            f"https://huggingface.co/{name} in a folder, and add {flags}. Or add "
            "--pretrained=none to train from scratch, which may score much lower."
        ) from None


def _flags(settings: Settings) -> str:
    return " ".join(
        f"--{name}={value}".replace("False", "false") for name, value in settings.items()
    )
