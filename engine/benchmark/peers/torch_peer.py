"""PyTorch as an expert would tune it.

Channels-last, a fused optimizer and all data on the device; on a GPU also bf16, cuDNN's
autotuner and torch.compile with CUDA graphs.
"""

import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from engine.benchmark.job import RATE, Job, Result, serve, step_rate, work_rate
from engine.benchmark.peers import reading
from engine.benchmark.peers.reading import read_image
from engine.benchmark.peers.torch_networks import GatedAttention, Jet, ResNet, ViT, from_blueprint
from engine.parallel import chunks

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


class Trainer:
    def __init__(self, job: Job, network: nn.Module, weight_decay: float = 0.0) -> None:
        torch.backends.cudnn.benchmark = True
        self.network = network.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload,unused-ignore]
        self.forward = torch.compile(network, mode="reduce-overhead") if ON_GPU else network
        self.optimizer = (
            torch.optim.SGD(network.parameters(), 0.01, fused=True)
            if job.optimizer == "sgd"
            else torch.optim.AdamW(network.parameters(), weight_decay=weight_decay, fused=True)
        )

    def step(self, images: Tensor, labels: Tensor) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            logits = self.forward(images)
        nn.functional.binary_cross_entropy_with_logits(logits[:, 0].float(), labels).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.inference_mode()
    def score(self, images: Tensor, prepare: Callable[[Tensor], Tensor], views: int) -> np.ndarray:
        self.network.eval()
        scores = []
        for batch in images.split(1024 if ON_GPU else 64):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
                logits = [self.network(prepare(_view(batch, view))) for view in range(views)]
            scores.append(torch.stack(logits).float().sigmoid().mean(0)[:, 0])
        self.network.train()
        return torch.cat(scores).cpu().numpy()


def _auc(truth: Tensor, scores: np.ndarray) -> float:
    from sklearn.metrics import roc_auc_score

    return roc_auc_score(truth.cpu(), scores)


def _wait() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def _read(job: Job, split: str) -> tuple[Tensor, Tensor]:
    """uint8 [N, H, W, C] and float [N], on the device."""
    rows = pd.read_csv(job.manifest)
    rows = rows[rows["split"] == split]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        images = np.stack(list(pool.map(functools.partial(read_image, job), rows["path"])))
    labels = torch.tensor(rows["label"].to_numpy(np.float32))
    return torch.from_numpy(images).to(DEVICE), labels.to(DEVICE)


def _unit_range(images: Tensor) -> Tensor:
    """uint8 [N, H, W, C] to channels-last float [N, C, H, W]."""
    return images.contiguous().permute(0, 3, 1, 2) / 255


def _view(images: Tensor, view: int) -> Tensor:
    """One of the eight symmetries of [N, H, W, C], in patchjet's order."""
    images = images.flip([axis for bit, axis in ((1, 2), (2, 1)) if view & bit])
    return images.transpose(1, 2) if view & 4 else images


def _network(job: Job) -> nn.Module:
    torch.manual_seed(job.seed)
    if job.model == "jet":
        return Jet(job.width, job.channels)
    if job.model == "vit":
        return ViT(job.image_size)
    if job.model.startswith("resnet"):
        return ResNet(job.model, 1)
    return from_blueprint(job.model, job.channels, job.image_size)


def step(job: Job) -> Result:
    trainer = Trainer(job, _network(job))
    shape = (job.batch_size, *job.shape)
    images = _unit_range(torch.randint(256, shape, dtype=torch.uint8, device=DEVICE))
    labels = torch.rand(job.batch_size, device=DEVICE).round()

    def run(steps: int) -> None:
        for _ in range(steps):
            trainer.step(images, labels)
        _wait()

    return step_rate(run, job.batch_size) | {"on_gpu": ON_GPU}


def _shuffled(count: int, batch_size: int) -> tuple[Tensor, ...]:
    """Full batches only, wrapping round, since another shape would compile again."""
    order = torch.randperm(count, device=DEVICE)
    return torch.cat([order, order[: -count % batch_size]]).split(batch_size)


def train(job: Job) -> Result:
    trainer = Trainer(job, _network(job))
    (images, labels), (held_out, truth) = _read(job, "train"), _read(job, "valid")
    for _ in range(job.epochs):
        start = time.perf_counter()
        for rows in _shuffled(len(images), job.batch_size):
            trainer.step(_unit_range(images[rows]), labels[rows])
        _wait()
        seconds = time.perf_counter() - start
        scores = trainer.score(held_out, _unit_range, job.views)
    return {RATE: len(images) / seconds, "auc": _auc(truth, scores)}


def _augmented(images: Tensor) -> Tensor:
    """A random symmetry, and a random gain and offset for each colour, per example."""
    count = len(images)
    for changed in (1, 2, 4):
        chosen = torch.rand(count, 1, 1, 1, device=DEVICE) < 0.5
        images = torch.where(chosen, _view(images, changed), images)
    gain, offset = torch.rand(2, count, 1, 1, 3, device=DEVICE) * 2 - 1
    return (images * (1 + 0.1 * gain) + 0.05 * 255 * offset).clamp(0, 255)


@functools.cache
def _imagenet_colours() -> Tensor:
    means_and_deviations = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]
    return torch.tensor(means_and_deviations, device=DEVICE).view(2, 1, 3, 1, 1)


def _standardised(images: Tensor) -> Tensor:
    mean, deviation = _imagenet_colours()
    return (_unit_range(images) - mean) / deviation


def fine_tune(job: Job) -> Result:
    """ImageNet weights, dihedral and colour augmentation, one-cycle AdamW."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    network = _network(job)
    weights = load_file(hf_hub_download(f"timm/{job.model}.a1_in1k", "model.safetensors"))
    del weights["fc.weight"], weights["fc.bias"]
    network.load_state_dict(network.state_dict() | weights)
    trainer = Trainer(job, network, weight_decay=0.01)
    (images, labels), (held_out, truth) = _read(job, "train"), _read(job, "valid")
    steps = job.epochs * math.ceil(len(images) / job.batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(trainer.optimizer, 2e-3, steps, pct_start=0.2)
    for _ in range(job.epochs):
        for rows in _shuffled(len(images), job.batch_size):
            trainer.step(_standardised(_augmented(images[rows])), labels[rows])
            schedule.step()
    torch.save(network.state_dict(), job.saved)
    return {"auc": _auc(truth, trainer.score(held_out, _standardised, job.views))}


def score(job: Job) -> Result:
    """What `fine_tune` saved, on the array of images that the manifest names."""
    trainer, images = Trainer(job, _network(job)), torch.from_numpy(np.load(job.manifest))
    trainer.network.load_state_dict(torch.load(job.saved))
    scores = trainer.score(images.to(DEVICE), _standardised, job.views)
    return {"probabilities": scores.tolist(), "called": (scores >= 0.5).tolist()}


def _for_inference(job: Job) -> Callable[[Tensor], Tensor]:
    """uint8 images to probabilities. The first call, which is not timed, saves the weights."""
    network, saved = _network(job), Path(job.manifest).with_name(f"{job.model}.pt")
    if not saved.exists():
        torch.save(network.state_dict(), saved)
    network.load_state_dict(torch.load(saved))
    network = network.eval().to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload,unused-ignore]

    @torch.inference_mode()
    def score(images: Tensor) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            return network(_unit_range(images.to(DEVICE)))[:, 0].float().sigmoid().cpu()

    return score


def predict(job: Job) -> Result:
    """Files to a CSV, with the next batches decoding while this one is scored."""
    score, paths = _for_inference(job), reading.listed(job)
    scores = torch.cat([score(torch.from_numpy(batch)) for batch in reading.batches(job, paths)])
    reading.write_scores(job, paths, scores.numpy())
    return {}


def export(job: Job) -> Result:
    """As ONNX that takes what ours takes."""

    class Whole(nn.Sequential):
        def forward(self, images: Tensor) -> Tensor:
            return self[0](images.permute(0, 3, 1, 2).float() * (1 / 255)).sigmoid()

    _for_inference(job)  # saves the weights
    images, path = torch.zeros(2, *job.shape, dtype=torch.uint8), f"{job.exports}/pytorch.onnx"
    ports: Any = {"input_names": ["images"], "dynamic_axes": {"images": {0: "N"}}}
    torch.onnx.export(Whole(_network(job)).eval(), (images,), path, dynamo=False, **ports)
    return {}


def embed(job: Job) -> Result:
    """From the weights' file and the pictures to a file of features."""
    from safetensors.torch import load_file

    @torch.inference_mode()
    def work() -> int:
        weights, paths = load_file(f"{job.pretrained}/model.safetensors"), reading.listed(job)
        with torch.device("meta"):
            network = ViT(job.image_size, outputs=0)
        weights["pos_embed"] = weights["pos_embed"][:, : network.pos_embed.shape[1]]
        network.load_state_dict(weights, assign=True)
        network.to(DEVICE)
        images = (torch.from_numpy(batch).to(DEVICE) for batch in reading.batches(job, paths))
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            features = torch.cat([network(_unit_range(batch)) for batch in images])
        np.save(Path(job.manifest).with_name("features.npy"), features.float().cpu().numpy())
        return len(paths)

    return work_rate(work)


def bags(job: Job) -> Result:
    """From feature files, which it keeps on the device, to a validation score. It pads no bag."""
    import h5py

    def read(slide: int) -> Tensor:
        with h5py.File(f"{job.manifest}/{slide}.h5") as file:
            return torch.from_numpy(file["features"][:]).to(DEVICE)

    def work() -> int:
        table = pd.read_csv(f"{job.manifest}/labels.csv")
        tiles = list(map(read, table["slide_id"]))
        labels = torch.tensor(table["label"].to_numpy(np.float32), device=DEVICE)
        training, held_out = (np.flatnonzero(table["split"] == own) for own in ("train", "valid"))
        network = GatedAttention(tiles[0].shape[1], job.width).to(DEVICE)
        optimizer = torch.optim.AdamW(network.parameters(), fused=True)
        for _ in range(job.epochs):
            network.train()
            for rows in chunks(np.random.permutation(training).tolist(), job.batch_size):
                logits = torch.cat([network(tiles[row]) for row in rows])
                nn.functional.binary_cross_entropy_with_logits(logits, labels[rows]).backward()
                optimizer.step()
                optimizer.zero_grad()
            with torch.inference_mode():
                scores = torch.cat([network.eval()(tiles[row]) for row in held_out])
            _auc(labels[held_out], scores.cpu().numpy())
        return len(table)

    return work_rate(work)


def arrays(job: Job) -> Result:
    score = _for_inference(job)
    images = torch.randint(256, (job.batch_size, *job.shape), dtype=torch.uint8)
    return step_rate(lambda steps: [score(images) for _ in range(steps)], job.batch_size)


def _collated(job: Job, rows: list[tuple[str, int]]) -> list[Tensor]:
    examples = [(torch.from_numpy(read_image(job, path)), label) for path, label in rows]
    return torch.utils.data.default_collate([(x.permute(2, 0, 1) / 255, y) for x, y in examples])


def ordinary(job: Job) -> Result:
    """The script of a tutorial: a DataLoader over files, float32, and nothing tuned."""
    network = _network(job).to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters())
    loader = torch.utils.data.DataLoader(
        pd.read_csv(job.manifest)[["path", "label"]].to_numpy().tolist(),
        job.batch_size,
        shuffle=True,
        num_workers=torch.get_num_threads(),
        collate_fn=functools.partial(_collated, job),
        drop_last=True,
        persistent_workers=True,
    )
    for _ in range(job.epochs):
        start = time.perf_counter()
        for images, labels in loader:
            optimizer.zero_grad()
            logits, wanted = network(images.to(DEVICE))[:, 0], labels.float().to(DEVICE)
            nn.functional.binary_cross_entropy_with_logits(logits, wanted).backward()
            optimizer.step()
        _wait()
    return {RATE: len(loader) * job.batch_size / (time.perf_counter() - start), "on_gpu": ON_GPU}


if __name__ == "__main__":
    tasks = step, train, fine_tune, score, predict, arrays, export, embed, bags, ordinary
    serve(**{task.__name__: task for task in tasks})
