"""ResNet-18 and ResNet-50, and their ImageNet weights from timm."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
from flax import traverse_util
from jax import Array

from engine.errors import UserError
from engine.models import layers

DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}
_IMAGENET_MEAN = np.array([[[[0.485, 0.456, 0.406]]]], np.float32)
_IMAGENET_DEVIATION = np.array([[[[0.229, 0.224, 0.225]]]], np.float32)


@dataclass(frozen=True)
class ResNet:
    variant: str
    stages: int  # with the stem

    def stage(self, number: int, x: Array, mode: layers.Mode) -> Array:
        def conv(x: Array, name: str, filters: int, size: int, stride: int = 1) -> Array:
            margins = ((size // 2, size // 2),) * 2
            x = layers.Conv(filters, size, stride, margins, name=name.format("conv"))(x, mode)
            return layers.Norm(name=name.format("bn"))(x, mode)

        if number == 0:
            x = ((x - _IMAGENET_MEAN) / _IMAGENET_DEVIATION).astype(x.dtype)  # grey becomes three
            return nn.relu(mode.kernels.overlapping_max_pool(conv(x, "stage0_{}1", 64, 7, 2)))
        width = 32 << number
        for block in range(DEPTHS[self.variant][number - 1]):
            name, stride = f"stage{number}_{block}_{{}}", 2 if number > 1 and block == 0 else 1
            if self.variant == "resnet18":
                y = nn.relu(conv(x, name + "1", width, 3, stride))
                y = conv(y, name + "2", width, 3)
            else:
                y = nn.relu(conv(x, name + "1", width, 1))
                y = nn.relu(conv(y, name + "2", width, 3, stride))
                y = conv(y, name + "3", 4 * width, 1)
            if y.shape != x.shape:
                x = conv(x, name + "_shortcut", y.shape[3], 1, stride)
            x = nn.relu(x + y)
        return layers.FeatureMap()(x) if number == self.stages - 1 else x


def average(x: Array) -> Array:
    return x.mean((1, 2))


def imagenet_file(variant: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, name = f"timm/{variant}.a1_in1k", "model.safetensors"
    cached = try_to_load_from_cache(repository, name)  # a node without a network must not wait
    try:
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))
    except Exception:  # each of the hub's transports has errors of its own
        raise UserError(
            f"The ImageNet weights could not be downloaded. Bring {name} from "
            f"https://huggingface.co/{repository} and pass it as --pretrained=FILE."
        ) from None


def read_timm(path: Path) -> dict[str, Any]:
    """A timm or torchvision ResNet's tensors as the variables of `ResNet`."""
    import safetensors.numpy

    try:
        tensors = safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(
            f"--pretrained={path} is neither a run nor a safetensors file ({error})."
        ) from None
    variables = {}
    for key, tensor in tensors.items():
        module, _, role = key.rpartition(".")
        module = module.replace("downsample.0", "conv_shortcut")
        module = module.replace("downsample.1", "bn_shortcut")
        module = re.sub(r"^(conv1|bn1)$", r"layer0.\1", module).replace("fc", "output")
        module = module.replace("layer", "stage").replace(".", "_")
        if role in ("running_mean", "running_var"):
            variables["batch_stats", module, role.removeprefix("running_")] = tensor
        elif role == "weight" and tensor.ndim > 1:  # [out, in, ...] to [..., in, out]
            variables["params", module, "kernel"] = tensor.transpose(*range(2, tensor.ndim), 1, 0)
        elif role in ("weight", "bias"):
            variables["params", module, "scale" if role == "weight" else role] = tensor
    return traverse_util.unflatten_dict(variables)
