"""--config: data set files, loaded by path, and the settings that their recipes give."""

import functools
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd

from engine.config import Config
from engine.data import files, sources
from engine.errors import UserError, suggestion
from engine.workflows import run_folder

_PACKAGE = Path(__file__).parents[1]
# Inside the package when installed, where it cannot clash with Hugging Face's `datasets`.
_BUILT_IN = (
    _PACKAGE / "datasets" if (_PACKAGE / "datasets").is_dir() else _PACKAGE.parent / "datasets"
)
_ARCHITECTURE = ("model", "width", "stages", "crop", "image_size", "channels", "normalise_stain")


def names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.py"))


def configure(config: str, **changes: Any) -> Config:
    """The settings of NAME, NAME:RECIPE or a Python file, with `changes` on top."""
    name, recipe = split(config)
    recipes = getattr(module(config), "RECIPES", {"default": {}})
    if recipe not in recipes:
        raise UserError(f"{name} has no recipe {recipe}. {suggestion(recipe, list(recipes))}")
    settings = {"config": config, **recipes[recipe]}
    if changes.get("optimizer", settings.get("optimizer")) != settings.get("optimizer"):
        settings.pop("learning_rate", None)  # a rate tuned for one optimizer misleads another
    if changes.get("model", settings.get("model")) != settings.get("model"):
        for own in ("pretrained", "freeze", "stages", "crop", "l2", "width"):
            settings.pop(own, None)  # these describe the recipe's network
    if "image_size" in changes and settings.get("crop"):
        settings["crop"] = (
            settings["crop"] * changes["image_size"] // settings.get("image_size", 96)
        )
    if changes.get("channels") == 1:
        settings.pop("stain", None)
    if changes.get("pretrained") == "":
        settings.pop("freeze", None)
    elif "pretrained" in changes and Path(changes["pretrained"]).is_dir():
        earlier = run_folder.read(Path(changes["pretrained"])).config
        settings |= {setting: getattr(earlier, setting) for setting in _ARCHITECTURE}
    return Config().replace(**settings | changes)


def split(config: str) -> tuple[str, str]:
    name, colon, recipe = config.rpartition(":")
    return (name, recipe) if colon and not config.endswith(".py") else (config, "default")


def is_built_in(config: str) -> bool:
    return split(config)[0] in names()


def module(config: str) -> ModuleType:
    name = split(config)[0]
    if is_built_in(config):
        return _execute(files.of_file(_BUILT_IN / f"{name}.py", name))
    if not name.endswith(".py"):
        raise UserError(f"There is no config {name}. {suggestion(name, names())}")
    if not Path(name).is_file():
        raise UserError(f"The config file {name} does not exist.")
    return _execute(files.of_file(Path(name).absolute(), Path(name).stem))


@functools.cache
def _execute(version: files.Location) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"patchjet_config_{version.id}", version.file)
    assert spec and spec.loader
    loaded = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(loaded)
    except Exception as error:
        lines = [
            f.lineno
            for f in traceback.extract_tb(error.__traceback__)
            if f.filename == version.file
        ]
        where = f", line {lines[-1]}" if lines else ""
        raise UserError(f"{version.file}{where}: {type(error).__name__}: {error}") from None
    return loaded


def find(config: Config) -> pd.DataFrame:
    """The data set's index, by its file's `find`, or as any folder of images."""
    index = getattr(module(config.config), "find", sources.find_images)(config)
    absent = {column: "" for column in ("group", "split") if column not in index}
    index = index.assign(**absent).reset_index(drop=True)
    texts = ["id", "label", "group", "split"]
    index[texts] = index[texts].astype(str).fillna("")
    if index["id"].duplicated().any():
        raise UserError(
            f"Two examples have the id {index['id'][index['id'].duplicated()].iloc[0]}."
        )
    return index


def builder(config: Config) -> Any:
    """The file's own `build_model(config, outputs)`, if it has one."""
    return getattr(module(config.config), "build_model", None)
