"""Pictures and slides as features, from a network without its head."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from engine.data.files import Location
from engine.data.pixels import slides
from engine.data.pixels.slides import Slide, Tiling
from engine.data.sources import feature_files
from engine.progress import Advance, Progress

if TYPE_CHECKING:
    from engine.training.scoring import Scorer

USUAL_MICRONS = 0.5  # per pixel: the 20x at which most pathology encoders were trained


@dataclass(frozen=True)
class Embedder:
    weights: str  # their name and checksum, and the pooling
    scorer: "Scorer"
    tiling: Tiling

    @functools.cached_property
    def for_pictures(self) -> str:
        return f"{self.weights}, {self.tiling.pixels.image_size} pixels"

    @functools.cached_property
    def for_slides(self) -> str:
        """Features can be compared only if this is the same."""
        microns = self.tiling.microns_per_pixel
        return self.for_pictures + (f" of {microns:g} microns" if microns else " as they are")

    def scaled(self, found: Sequence[Location]) -> Self:
        """At the resolution that suits these slides, unless one was given."""
        if self.tiling.microns_per_pixel:
            return self
        stated = slides.common_resolution(found, self.tiling) or self.tiling.image_microns_per_pixel
        finer = stated < USUAL_MICRONS * 1.04  # scanners of one magnification differ a little
        microns = USUAL_MICRONS if stated and finer else stated
        return replace(self, tiling=replace(self.tiling, microns_per_pixel=microns))

    def features(self, chunks: Iterable[np.ndarray], most: int) -> Iterator[np.ndarray]:
        """float32 [n, D] at a time, while the next pixels are read."""
        return (own for (own,) in self.scorer.outputs(chunks, most))

    def write_slide(self, location: Location, path: Path, progress: Progress) -> None:
        slide = Slide(location, self.tiling)
        total, size, stride = len(slide.cells), self.tiling.pixels.image_size, self.tiling.stride

        def blocks() -> Iterator[np.ndarray]:
            done = 0
            for block in self.features(slide.tiles(), total):
                progress(Advance(location.id, done := done + len(block), total, "tiles"))
                yield block

        zoom, microns = slide.tile_side / (stride or size), slide.microns_per_pixel
        geometry = {
            "patch_size": size,
            "patch_size_level0": round(size * zoom),
            "overlap": size - (stride or size),
            "level0_width": slide.width,
            "level0_height": slide.height,
            "level0_magnification": round(10 / microns) if microns else "None",
            "target_magnification": round(10 / microns / zoom) if microns else "None",
            "level0_microns_per_pixel": microns or "None",
            "microns_per_pixel": microns * zoom or "None",
            "bounds_x": slide.origin[0],
            "bounds_y": slide.origin[1],
        }
        about = {"name": path.stem, "encoder": self.for_slides, "file_bytes": location.size}
        about["fingerprint"] = np.uint64(slide.fingerprint)
        feature_files.write(path, blocks(), about, ("coords", slide.corners, geometry))
