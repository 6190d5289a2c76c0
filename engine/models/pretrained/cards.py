"""What a model's JSON files state and its tensors cannot: heads, normalisation and image size."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.models.pretrained.files import Files
from engine.models.resnet import DEPTHS

# The width and heads that timm's names stand for.
_SIZES = {
    "tiny": (192, 3),
    "small": (384, 6),
    "medium": (512, 8),
    "base": (768, 12),
    "large": (1024, 16),
    "huge": (1280, 16),
    "giant": (1408, 16),
    "giant dinov2": (1536, 24),
    "gigantic": (1664, 16),
}
_TIMM_VIT = re.compile(r"(?:vit|deit3?)_([a-z]+)_patch\d+(?:_reg\d+)?_(\d+|dinov2)")
# Arguments that change a timm network's arithmetic but none of its tensors.
_HIDDEN = ("act_layer", "norm_layer", "block_fn", "attn_layer", "output_stride", "aa_layer")
_TRANSFORMERS = {"vit": 1e-12, "dinov2": 1e-6, "dinov2_with_registers": 1e-6}  # usual epsilons


@dataclass(frozen=True)
class Card:
    """Zero or empty where the files are silent."""

    architecture: str = ""
    size: int = 0  # of the images that the model is meant for
    mean: Any = ()
    deviation: Any = ()
    width: int = 0  # that `heads` is stated for
    heads: int = 0
    epsilon: float = 1e-6
    antialias: bool = True

    @property
    def is_transformers(self) -> bool:
        return self.architecture in _TRANSFORMERS


def read(files: Files) -> Card:
    """Refuses a kind of network that we lack, before its weights are downloaded."""
    config = files.settings("config.json", required=files.on_hub)
    if not config:
        return Card()
    kind = config.get("architecture") or config.get("model_type", "unnamed")
    if "auto_map" in config and kind not in _TRANSFORMERS:
        raise files.refusal("needs its publisher's own code, which patchjet never runs.")
    try:
        if kind in _TRANSFORMERS:
            return _of_transformers(files, config)
        if kind in DEPTHS or _TIMM_VIT.fullmatch(kind):
            return _of_timm(files, config)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise files.refusal(f"has a config.json that cannot be followed: {error}.") from None
    raise files.refusal(
        f"is a network of the kind {kind}. Choose a ViT or DINOv2 from transformers or timm, or "
        f"one of timm's {', '.join(DEPTHS)}, such as hf:timm/resnet50.a1_in1k."
    )


def _of_transformers(files: Files, config: dict[str, Any]) -> Card:
    kind, processor = config["model_type"], files.settings("preprocessor_config.json")
    if config.get("hidden_act", "gelu") != "gelu" and not config.get("use_swiglu_ffn"):
        raise files.refusal(f"has the activation {config['hidden_act']}, and ours is exact GELU.")
    mean, deviation = processor.get("image_mean") or (), processor.get("image_std") or ()
    if processor.get("do_normalize") is False:
        mean, deviation = 0, 1
    white = 255 * processor.get("rescale_factor", 1 / 255)
    white = 255 if processor.get("do_rescale") is False else white
    size = processor.get("crop_size" if processor.get("do_center_crop") else "size")
    size = size or config.get("image_size", 0)
    return Card(
        kind,
        _side(
            size.get("height") or size.get("shortest_edge", 0) if isinstance(size, dict) else size
        ),
        np.divide(mean, white),
        np.divide(deviation, white),
        config.get("hidden_size", 0),
        config.get("num_attention_heads", 0),
        config.get("layer_norm_eps", _TRANSFORMERS[kind]),
        antialias=kind == "dinov2_with_registers",
    )


def _of_timm(files: Files, config: dict[str, Any]) -> Card:
    kind, arguments = config["architecture"], config.get("model_args", {})
    inputs = config.get("pretrained_cfg", config)  # older files have no section for them
    usual = (None, 32, "silu" if arguments.get("mlp_layer") else "gelu")
    if odd := [name for name in _HIDDEN if arguments.get(name) not in usual]:
        raise files.refusal(f"sets {odd[0]}={arguments[odd[0]]}, which our networks lack.")
    named = _TIMM_VIT.fullmatch(kind)
    width, heads = (named and (_SIZES.get(" ".join(named.groups())) or _SIZES.get(named[1]))) or (
        0,
        0,
    )
    return Card(
        kind,
        _side(arguments.get("img_size") or inputs.get("input_size", 0)),
        inputs.get("mean", ()),
        inputs.get("std", ()),
        arguments.get("embed_dim", width),
        arguments.get("num_heads", heads),
    )


def _side(size: Any) -> int:
    return int(np.ravel(size)[-1])
