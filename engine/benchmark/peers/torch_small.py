"""What an expert would do with a few hundred images: fine-tune ResNet-18 in PyTorch."""

import math

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from engine.benchmark.job import Job, Result, serve
from engine.benchmark.peers.torch_networks import ResNet
from engine.benchmark.peers.torch_peer import DEVICE, Trainer, read_image

PEAK_RATE = 1e-3
_SHIFT = 8  # pixels


def _varied(images: Tensor) -> Tensor:
    """A mirroring, a gain and an offset for each of [N, H, W, C], and one shift for all."""
    count, side = images.shape[:2]
    mirrored, gain, offset = torch.rand(3, count, 1, 1, 1, device=DEVICE) * 2 - 1
    images = torch.where(mirrored > 0, images.flip(2), images) * (1 + 0.2 * gain) + 25 * offset
    top, left = torch.randint(2 * _SHIFT + 1, (2,)).tolist()
    padded = nn.functional.pad(images.permute(0, 3, 1, 2), [_SHIFT] * 4, "reflect")
    return padded[:, :, top : top + side, left : left + side].permute(0, 2, 3, 1)


def few_images(job: Job) -> Result:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from sklearn.metrics import roc_auc_score

    torch.manual_seed(0)
    network = ResNet(job.model, 1)
    weights = load_file(hf_hub_download(f"timm/{job.model}.a1_in1k", "model.safetensors"))
    network.load_state_dict({n: w for n, w in weights.items() if n[:3] != "fc."}, strict=False)
    mean, deviation = 255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    trainer, rows = Trainer(job, network, weight_decay=0.01), pd.read_csv(job.manifest)
    images = torch.from_numpy(np.stack([read_image(job, path) for path in rows["path"]])).to(DEVICE)
    labels = torch.tensor(rows["label"].to_numpy(np.float32), device=DEVICE)
    train, valid = (torch.tensor(rows.index[rows["split"] == name]) for name in ("train", "valid"))

    def prepare(batch: Tensor) -> Tensor:
        return ((batch - mean.to(DEVICE)) / deviation.to(DEVICE)).contiguous().permute(0, 3, 1, 2)

    steps = math.ceil(len(train) / job.batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        trainer.optimizer, PEAK_RATE, job.epochs * steps, pct_start=0.2
    )
    for _ in range(job.epochs):
        for some in train[torch.randperm(len(train))].tensor_split(steps):
            trainer.step(prepare(_varied(images[some])), labels[some])
            schedule.step()
    scores = trainer.score(images[valid], prepare, job.views)
    return {"auc": roc_auc_score(labels[valid].cpu(), scores)}


if __name__ == "__main__":
    serve(few_images=few_images)
