"""Generated patches that look like stained tissue, for the demo and for benchmarks.

Tumour nuclei are larger, fewer and less even than normal ones, but cover the same area, and each
slide has its own stain. So colour says nothing, and a model has to learn shapes.
"""

import shutil
from pathlib import Path

import cv2
import filelock
import numpy as np

CLASSES = ("synthetic_normal", "synthetic_tumour")
_PATCHES_PER_SLIDE = 50
_DENSITIES = np.array([[1.1, 1.3, 0.5], [0.15, 0.9, 0.35]])  # of haematoxylin and eosin, in RGB


def patch(rng: np.random.Generator, tumour: bool, side: int, stain: np.ndarray) -> np.ndarray:
    """uint8 [side, side, 3]. `stain` is the strength of haematoxylin and eosin."""
    nuclei = np.zeros((side, side), np.uint8)
    radius, unevenness = rng.normal((3.3, 0.3) if tumour else (2.6, 0.16), (0.25, 0.04))
    area = rng.uniform(0.12, 0.3) * side**2
    while area > 0:
        axes = radius * rng.lognormal(0, abs(unevenness), 2)
        box = (rng.uniform(0, side, 2).tolist(), (2 * axes).tolist(), rng.uniform(0, 180))
        cv2.ellipse(nuclei, box, (255,), -1)
        area -= np.pi * (axes + 0.5).prod()
    fibres = cv2.GaussianBlur(rng.standard_normal((side, side), np.float32), (0, 0), 2.5)
    chromatin = cv2.GaussianBlur(nuclei, (0, 0), 0.6) / 255 * rng.normal(1, 0.15, nuclei.shape)
    amounts = np.stack([chromatin, np.clip(0.5 + 2.5 * fibres, 0, 1)], 2)
    return (245 * np.exp(-np.maximum(amounts * stain @ _DENSITIES, 0))).astype(np.uint8)


def generated(parent: Path, count: int, side: int, suffix: str = ".png") -> Path:
    """A folder of images and labels.csv, which is made on first use."""
    folder = parent / f"synthetic_{count}_{side}_{suffix[1:]}"
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "labels.csv").exists():
            shutil.rmtree(folder, ignore_errors=True)
            (folder / "images").mkdir(parents=True)
            rng, rows = np.random.default_rng(0), ["id,label,slide"]
            stains = rng.uniform(0.7, 1.3, (count // _PATCHES_PER_SLIDE + 1, 2))
            for number in range(count):
                slide, tumour = number // _PATCHES_PER_SLIDE, bool(rng.random() < 0.4)
                image = patch(rng, tumour, side, stains[slide])
                cv2.imwrite(str(folder / "images" / f"{number:06d}{suffix}"), image[..., ::-1])
                rows.append(f"{number:06d},{CLASSES[tumour]},slide_{slide}")
            (folder / ".labels").write_text("\n".join(rows) + "\n")
            (folder / ".labels").rename(folder / "labels.csv")
    return folder
