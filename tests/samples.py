"""Small data sets and settings that tests share."""

import os
import subprocess
import sys
from pathlib import Path

import cv2
import jax
import numpy as np

import engine
from engine.runs import checkpoints

ROOT = Path(__file__).parents[1]
SIDE = 16
TINY = {
    "model": "cnn2_32",
    "image_size": SIDE,
    "optimizer": "adam",
    "learning_rate": 0.003,
    "batch_size": 8,
    "epochs": 3,
    "jitter": 0,
    "contrast": 0.1,
    "report": False,
}


def picture(rng, channel, side=SIDE):
    """Noise, with one colour brighter than the others."""
    image = rng.integers(40, 170, (side, side, 3), dtype=np.uint8)
    image[..., channel] += 70
    return image


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), image[..., ::-1] if image.ndim == 3 else image)
    return path


def class_folders(root, counts=None, suffix=".png", seed=0, side=SIDE):
    rng = np.random.default_rng(seed)
    for channel, (name, count) in enumerate((counts or {"normal": 61, "tumour": 42}).items()):
        for number in range(count):
            save(root / name / f"{channel}{number:03d}{suffix}", picture(rng, channel % 3, side))
    return root


def tiny(data, workdir, config="images", **changes):
    return engine.configure(config, data=data, workdir=workdir, **TINY | changes)


def tiny_flags(data, workdir, config="images", **changes):
    settings = {"config": config, "data": data, "workdir": workdir} | TINY | changes
    return [f"--{name}={value}" for name, value in settings.items()]


def start(*arguments, devices=1, **environment):
    """launch.py in a process of its own."""
    return subprocess.Popen(
        [sys.executable, ROOT / "launch.py", *map(str, arguments)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    try:
        output, log = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, log
    return output, log


def weights(workdir):
    """Every stored value of a run, as one vector."""
    tree = checkpoints.restore_weights(Path(workdir) / "checkpoints")
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}
