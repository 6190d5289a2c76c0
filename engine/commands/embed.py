"""Write the features of pictures and slides, from a pretrained network or a run.

  patchjet embed --pretrained=hf:facebook/dinov2-small --data=PATH --output=DIR
  patchjet embed --workdir=RUN --data=PATH --output=DIR

Pictures go to DIR/features.h5, and each slide to DIR/STEM.h5. The same command resumes.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from engine.commands.flags import Option
from engine.commands.terminal import Terminal
from engine.errors import UserError

OPTIONS = [
    Option("pretrained", "", "hf:NAME, or a model's folder."),
    Option("workdir", "", "A run, in place of --pretrained."),
    Option("data", None, "An image, slide, folder, zip, table, HDF5 file, shards or tfds:NAME."),
    Option("tiles", False, "Take every image as a slide, and not only those that are."),
    Option("output", None, "The folder to write to."),
]
SETTINGS = ["image_size", "bit_depth", "window", "microns_per_pixel", "image_microns_per_pixel"]
SETTINGS += ["stride", "pooling", "heads", "pixel_mean", "pixel_std", "precision", "cache_dir"]


def run(options: SimpleNamespace, settings: dict[str, Any], terminal: Terminal) -> None:
    if bool(options.pretrained) == bool(options.workdir):
        raise UserError("Name the network with one of --pretrained and --workdir.")

    from engine import recipes
    from engine.workflows.embed import embed

    source = options.pretrained or options.workdir
    config = recipes.configure("slides", encoder=source, data=options.data, **settings)
    embed(config, Path(options.output), terminal, options.tiles)
    terminal.say(f"The features are in {options.output}.")
