"""Small random models, saved by transformers and timm themselves, and their own features."""

import functools
import json
import sys
from unittest import mock

import torch

MEAN, DEVIATION = (0.7, 0.55, 0.65), (0.2, 0.25, 0.15)


@functools.cache
def import_timm():
    """timm imports torchvision, which its networks do not use and a CPU build of torch breaks."""
    parts = ("", ".datasets", ".models.feature_extraction", ".ops.misc", ".transforms")
    names = [f"torchvision{part}" for part in (*parts, ".transforms.functional")]
    sys.modules.update(dict.fromkeys(names, mock.MagicMock()))
    try:
        import timm
    finally:
        for name in names:
            del sys.modules[name]
    return timm


def by_transformers(folder, kind, task="Model", stored=torch.float32, shard="1GB", **settings):
    """Saves a model, and returns its function from pixels to tokens."""
    import transformers

    config = getattr(transformers, f"{kind}Config")(
        **{"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
        | {"intermediate_size": 40, "image_size": 16, "patch_size": 4}
        | settings
    )
    model = _scrambled(getattr(transformers, kind + task)(config))
    model.to(stored).save_pretrained(folder, max_shard_size=shard)
    processor = {"image_mean": MEAN, "image_std": DEVIATION, "size": {"height": 16, "width": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    resizing = {"interpolate_pos_encoding": True} if kind == "ViT" else {}
    return _of_pixels(lambda x: model.float().base_model(x, **resizing).last_hidden_state)


def by_timm(folder, name, safe=True, **arguments):
    """Saves a model, and returns its function from pixels to tokens or to a feature map."""
    timm = import_timm()
    if "resnet" not in name:
        small = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": 3}
        arguments = small | {"dynamic_img_size": True} | arguments
    inputs = {"mean": MEAN, "std": DEVIATION}
    model = _scrambled(timm.create_model(name, pretrained_cfg_overlay=inputs, **arguments))
    # As in Virchow2's and UNI2's files, the classes that they were built with go unmentioned.
    unsaid = {key: None for key, value in arguments.items() if callable(value)}
    timm.models.save_for_hf(model, folder, model_args=unsaid, safe_serialization=safe)
    return _of_pixels(model.forward_features)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _scrambled(model):
    """No weight keeps a 0 or a 1, at which one could be taken for another."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5 if "weight" in name else 0.5)
        elif tensor.ndim:
            tensor.uniform_(*((-0.3, 0.3) if "bias" in name or "mean" in name else (0.5, 1.2)))
    return model.eval()


def _of_pixels(forward):
    @torch.inference_mode()
    def features(images):
        x = torch.tensor((images / 255 - MEAN) / DEVIATION, dtype=torch.float32)
        return forward(x.permute(0, 3, 1, 2)).numpy()

    return features
