"""The tensors of timm's and transformers' networks, renamed and reshaped as our variables."""

import re
from collections import defaultdict

import numpy as np

Tensors = dict[str, np.ndarray]
Flat = dict[tuple[str, str, str], np.ndarray]  # by collection, layer and role

# They served the publisher's own task, and no feature depends on them.
TASK = re.compile(r"(classifier|head|fc|(vit\.)?pooler)\.|(.*\.)?mask_token$")

# Our layer, and what timm and then transformers call it. The parts of a fused layer are numbered.
_BLOCK = {
    "norm1": "norm1|layernorm_before",
    "qkv": "attn.qkv|attention.attention.query|attention.q_proj",
    "qkv+1": "attention.attention.key|attention.k_proj",
    "qkv+2": "attention.attention.value|attention.v_proj",
    "projection": "attn.proj|attention.output.dense|attention.o_proj",
    "scale1": "ls1|layer_scale1",
    "norm2": "norm2|layernorm_after",
    "widen": "mlp.fc1|mlp.fc1_g|intermediate.dense|mlp.weights_in|mlp.gate_proj",
    "widen+1": "mlp.fc1_x|mlp.up_proj",
    "narrow": "mlp.fc2|output.dense|mlp.weights_out|mlp.down_proj",
    "scale2": "ls2|layer_scale2",
}
_OURS = {theirs: ours for ours, names in _BLOCK.items() for theirs in names.split("|")}
_AS_TIMM = {
    r"^(vit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.cls_token": "cls_token",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"^layernorm\.": "norm.",
}


def of_resnet(tensors: Tensors) -> Flat:
    variables: Flat = {}
    for key, tensor in tensors.items():
        layer, _, role = key.rpartition(".")
        layer = layer.replace("downsample.0", "conv_shortcut").replace(
            "downsample.1", "bn_shortcut"
        )
        layer = re.sub(r"^(conv1|bn1)$", r"layer0.\1", layer)
        if role != "num_batches_tracked":  # a counter, not a weight
            variables |= _variable(layer.replace("layer", "stage").replace(".", "_"), role, tensor)
    return variables


def of_vit(tensors: Tensors) -> Flat:
    """Tokens and positions keep timm's names, for `with_tokens`. So does whatever is unknown."""
    named = {_as_timm(key): tensor for key, tensor in tensors.items()}
    depth = len({key.split(".")[1] for key in named if key.startswith("blocks.")})
    outer = {"patch_embed.proj": "stage0_patches", "norm": f"stage{depth}_norm"}
    parts = defaultdict(list)
    for key, tensor in named.items():
        layer, _, role = key.rpartition(".")
        if (block := re.fullmatch(r"blocks\.(\d+)\.(.+)", layer)) and block[2] in _OURS:
            layer = f"stage{int(block[1]) + 1}_{_OURS[block[2]]}"
        layer, _, place = outer.get(layer, layer).partition("+")
        parts[layer, role].append((place, tensor))
    variables: Flat = {}
    for (layer, role), pieces in parts.items():
        ordered = [tensor for _, tensor in sorted(pieces, key=lambda piece: piece[0])]
        variables |= _variable(layer, role, np.concatenate(ordered) if pieces[1:] else ordered[0])
        if layer.endswith("_qkv") and (layer, "bias") not in parts:
            variables["params", layer, "bias"] = np.zeros(sum(map(len, ordered)), np.float32)
    return variables


def with_tokens(variables: Flat, grid: int) -> Flat:
    """Rows of the position table before its grid are added to their tokens, once and for all."""
    rest = dict(variables)
    table, token = rest.pop(("params", "", "pos_embed")), rest.pop(("params", "", "cls_token"))
    leading = np.concatenate([token, rest.pop(("params", "", "reg_token"), token[:, :0])], 1)
    placed = table.shape[1] - grid**2
    leading[:, :placed] += table[:, :placed]
    return rest | {
        ("params", "stage0_tokens", "leading"): leading,
        ("params", "stage0_tokens", "positions"): table[0, placed:].reshape(grid, grid, -1),
    }


def _as_timm(key: str) -> str:
    for pattern, replacement in _AS_TIMM.items():
        key = re.sub(pattern, replacement, key)
    return key


def _variable(layer: str, role: str, tensor: np.ndarray) -> Flat:
    if role in ("running_mean", "running_var"):
        return {("batch_stats", layer, role.removeprefix("running_")): tensor}
    if role == "weight" and tensor.ndim > 1:  # [out, in, ...] to [..., in, out]
        return {("params", layer, "kernel"): tensor.transpose(*range(2, tensor.ndim), 1, 0)}
    return {("params", layer, "scale" if role in ("weight", "gamma", "lambda1") else role): tensor}
