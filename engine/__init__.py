"""patchjet: image classifiers trained at the speed of the hardware.

run = engine.train(engine.configure("pcam", data="pcam.zip", workdir="runs/pcam"))
engine.load("runs/pcam").predict("new_patches/")
"""

import importlib
from typing import Any

# Imported on first use, so that `--help` does not wait for JAX.
_HOMES = {
    "Config": "engine.config",
    "PatchjetError": "engine.errors",
    "UserError": "engine.errors",
    "configure": "engine.recipes",
    "continued": "engine.recipes",
    "evaluate": "engine.workflows.evaluate",
    "export": "engine.workflows.export",
    "load": "engine.workflows.predict",
    "sweep": "engine.workflows.sweep",
    "train": "engine.workflows.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
