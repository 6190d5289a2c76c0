"""From --pretrained to a backbone, its weights, and the record of where they came from."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from engine.errors import UserError, some
from engine.models import layers, resnet
from engine.models.classifier import Variables
from engine.models.network import Architecture
from engine.models.pretrained import cards, layouts
from engine.models.pretrained.files import Files
from engine.models.resnet import ResNet
from engine.models.vit import ViT


@dataclass(frozen=True)
class Stated:
    """What the user says, where a model's files are silent."""

    heads: int = 0
    pixel_mean: str = ""
    pixel_std: str = ""


@dataclass(frozen=True)
class Origin:
    """A run stores this, and so needs neither the Hub nor the folder again."""

    name: str
    sha256: str
    image_size: int  # that the model is meant for
    unused: tuple[str, ...]  # tensors of the publisher's own task, such as its classifier
    backbone: ViT | ResNet

    @property
    def model(self) -> str:
        return self.backbone.variant if isinstance(self.backbone, ResNet) else "vit"

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Origin":
        """The way back from `dataclasses.asdict`."""
        fields = stored["backbone"].items()
        own: Any = {name: tuple(x) if isinstance(x, list) else x for name, x in fields}
        backbone = ResNet(**own) if "variant" in own else ViT(**own)
        unused = tuple(stored["unused"])
        return Origin(stored["name"], stored["sha256"], stored["image_size"], unused, backbone)

    def __str__(self) -> str:
        mean, deviation = (
            ", ".join(f"{value:.4g}" for value in colour)
            for colour in (self.backbone.mean, self.backbone.deviation)
        )
        unused = f" Left out, as parts of its own task: {some(self.unused, 6)}." * bool(self.unused)
        return f"Using {self.name}, with pixel mean {mean} and deviation {deviation}.{unused}"


def read(source: str, stated: Stated, model: str = "resnet18") -> tuple[Origin, Variables]:
    """Every tensor finds its place, or is named. `model` says which ResNet `imagenet` means."""
    if source == "imagenet" and model not in resnet.DEPTHS:
        raise UserError("--pretrained=imagenet needs --model=resnet18, resnet50 or another ResNet.")
    files = Files(f"hf:timm/{model}.a1_in1k" if source == "imagenet" else source)
    card = cards.Card() if source == "imagenet" else cards.read(files)
    tensors = files.tensors()
    unused = tuple(sorted(filter(layouts.TASK.match, tensors)))
    tensors = {name: tensor for name, tensor in tensors.items() if name not in unused}
    backbone: ViT | ResNet
    if "conv1.weight" in tensors:
        if source == "imagenet" or files.is_one_file:
            card = cards.Card(mean=ResNet.mean, deviation=ResNet.deviation)
        flat, size = layouts.of_resnet(tensors), card.size or 224
        backbone = ResNet(_variant(files, flat), 5, *_normalisation(files, card, stated))
    else:
        if not card.is_transformers and any("embeddings." in name for name in tensors):
            raise files.refusal(
                "is in transformers' layout, so give a folder with its config.json."
            )
        flat = layouts.of_vit(tensors)
        backbone = _vit(files, card, stated, flat)
        flat, size = layouts.with_tokens(flat, backbone.grid), card.size
        size = size or backbone.grid * backbone.patch
    origin = Origin(files.name, files.checksum(), size, unused, backbone)
    _require_fit(files, origin, flat)
    return origin, traverse_util.unflatten_dict(flat)


def _variant(files: Files, flat: layouts.Flat) -> str:
    names = {layer for _, layer, _ in flat}
    depths = tuple(
        sum(name.startswith(f"stage{n}_") and name.endswith("conv1") for name in names)
        for n in (1, 2, 3, 4)
    )
    for variant, known in resnet.DEPTHS.items():
        if known == depths and (variant in resnet.BASIC) != ("stage1_0_conv3" in names):
            return variant
    raise files.refusal(f"is none of {', '.join(resnet.DEPTHS)}.")


def _vit(files: Files, card: cards.Card, stated: Stated, flat: layouts.Flat) -> ViT:
    shapes = {f"{layer}/{role}": tensor.shape for (_, layer, role), tensor in flat.items()}
    try:
        patch, _, _, width = shapes["stage0_patches/kernel"]
        hidden, widened = shapes["stage1_narrow/kernel"][0], shapes["stage1_widen/kernel"][1]
        rows, _ = shapes["/pos_embed"][1], shapes["/cls_token"]
    except KeyError as error:
        raise files.refusal(
            f"is neither a ResNet nor a ViT in timm's or transformers' layout: it lacks {error}."
        ) from None
    registers = shapes.get("/reg_token", (1, 0))[1]
    # Besides the grid, the table has rows for the class token, for all leading tokens, or for none.
    extras = (1,) if card.is_transformers else (0, 1 + registers)
    grids = [n for n in range(1, rows + 1) if rows - n * n in extras]
    grids = [n for n in grids if len(grids) == 1 or n == card.size // patch]
    if not grids:
        raise files.refusal(f"has {rows} positions, which do not make one square grid.")
    heads = card.heads if card.width == width else 0
    if not (heads or stated.heads):
        raise files.refusal("does not state its attention heads. Give --heads from its model card.")
    if stated.heads and (width % stated.heads or heads not in (0, stated.heads)):
        has = f"states {heads} heads" if heads else f"is {width} wide"
        raise files.refusal(f"{has}, so --heads cannot be {stated.heads}.")
    return ViT(
        patch,
        grids[0],
        card.antialias,
        registers,
        width,
        sum(name.endswith("_qkv/kernel") for name in shapes),
        heads or stated.heads,
        hidden,
        widened == 2 * hidden,
        "stage1_scale1/scale" in shapes,
        card.epsilon,
        *_normalisation(files, card, stated),
    )


def _normalisation(
    files: Files, card: cards.Card, stated: Stated
) -> tuple[layers.Colour, layers.Colour]:
    def colour(flag: str, given: str, published: Any, least: float) -> layers.Colour:
        if not given and not np.size(published):
            raise files.refusal(
                "does not state how pixels are normalised. Give --pixel_mean=R,G,B and "
                "--pixel_std=R,G,B from its model card, on a scale of 0 to 1."
            )
        try:
            values = np.broadcast_to(np.array(given.split(",") if given else published, float), 3)
        except ValueError:
            values = np.full(3, math.nan)
        if not ((least <= values) & (values <= 1)).all():
            raise UserError(
                f"--{flag} must be R,G,B on a scale of 0 to 1, not {given or published}."
            )
        return tuple(values.tolist())

    return (
        colour("pixel_mean", stated.pixel_mean, card.mean, 0),
        colour("pixel_std", stated.pixel_std, card.deviation, 1e-6),
    )


@functools.cache  # tracing a transformer takes longer than reading its weights
def _places(model: str, backbone: ViT | ResNet) -> dict[tuple[str, ...], Any]:
    network, side = Architecture(model, 0, 4).network(0, backbone), getattr(backbone, "patch", 32)
    shapes = jax.eval_shape(
        lambda x: network.init(jax.random.key(0), x, layers.SCORE),
        jax.ShapeDtypeStruct((1, side, side, 3), np.float32),
    )
    return traverse_util.flatten_dict(shapes)


def _require_fit(files: Files, origin: Origin, flat: layouts.Flat) -> None:
    wanted = _places(origin.model, origin.backbone)
    for problem, paths in (
        ("has weights that our network has no place for", flat.keys() - wanted.keys()),
        ("lacks weights", wanted.keys() - flat.keys()),
        (
            "has weights of another shape",
            {p for p in flat if p in wanted and flat[p].shape != wanted[p].shape},
        ),
        ("has weights that are not finite", {p for p in flat if not np.isfinite(flat[p]).all()}),
    ):
        if paths:
            names = sorted(".".join(filter(None, path[1:])) for path in paths)
            raise files.refusal(f"{problem}: {some(names)}.")
