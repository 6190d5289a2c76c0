"""--config: data set files, loaded by path, and the settings that their recipes give."""

import contextlib
import functools
import importlib.util
import os
import shlex
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd

from engine.config import MACHINE, SETTINGS, SPLITS, Config, names_in
from engine.data import files, sources
from engine.data.labels.amendments import Amendments
from engine.data.labels.columns import NO_LABEL
from engine.data.labels.folders import NONE, Question
from engine.data.sources import extras, memory
from engine.errors import UserError, some, suggestion
from engine.runs import folder
from engine.runs.folder import Run
from engine.training.hooks import Hooks

_PACKAGE = Path(__file__).parent
# Inside the package when installed, where it cannot clash with Hugging Face's `datasets`.
_BUILT_IN = next(filter(Path.is_dir, (_PACKAGE / "datasets", _PACKAGE.parent / "datasets")))
_SHAPE = ("width", "stages", "crop", "pooling")
_ARCHITECTURE = ("model", *_SHAPE, "image_size", "image_width", "channels", "normalise_stain")
_OF_ITS_NETWORK = (*_SHAPE, "freeze", "l2")
_OF_ITS_TRAINING = ("optimizer", "learning_rate", "schedule", "weight_decay", "epochs")
_OF_THE_SOURCE = ("pretrained", "workdir", "heads", "pixel_mean", "pixel_std")
_OF_BAGS = ("model", "width", "encoder", "pooling", "image_size", "microns_per_pixel", "stride")
FINE_TUNING = {"optimizer": "adamw", "schedule": "cosine", "weight_decay": 0.05}  # of a ViT
# When a run resumes. Data and config files may move; the data's content is compared instead.
_MAY_CHANGE = (*names_in(MACHINE), "config", "data", "workdir", "download")
PATHS = ("data", "pretrained")  # the settings that may be one


def names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.py"))


def configure(config: str, **changes: Any) -> Config:
    """The settings of NAME, NAME:RECIPE or a Python file, with `changes` on top."""
    name, recipe = split(config)
    recipes = getattr(module(config), "RECIPES", {"default": {}})
    if recipe not in recipes:
        raise UserError(f"{name} has no recipe {recipe}. {suggestion(recipe, list(recipes))}")
    settings = {"config": config, **recipes[recipe]}
    usual = Config().replace(**settings)
    settings["from_data"] = ",".join(name for name in usual.open if name not in changes)
    if changes.get("optimizer", usual.optimizer) != usual.optimizer:
        settings.pop("learning_rate", None)  # a rate tuned for one optimizer misleads another
    if changes.get("model", usual.model) != usual.model:
        settings = _without(settings, "pretrained", *_OF_ITS_NETWORK)
    if "image_size" in changes and settings.get("crop"):
        settings["crop"] = usual.crop * changes["image_size"] // usual.image_size
    if changes.get("channels") == 1:
        settings.pop("stain", None)
    if (settings | changes).get("bags"):
        return Config().replace(**_for_bags({"width": usual.width} | settings, changes))
    if (settings | changes).get("annotations"):  # what it learns from are patches of one scale
        changes |= {"tiles": False, "resize": "none"}
    if changes.get("pretrained") in ("", "none"):
        settings = _without(settings, "freeze", *["model", "pooling"] * (usual.model == "vit"))
    elif "pretrained" in changes or "model" not in settings:
        settings = _for_pretrained(settings, changes)
    if (settings | changes).get("model") == "vit":
        settings = FINE_TUNING | settings
    return Config().replace(**settings | changes)


def _for_pretrained(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The weights decide the network. What the recipe tuned for another network is dropped."""
    given = settings | changes
    source = str(given.get("pretrained", ""))
    if source in ("", "none", "imagenet"):
        return settings
    from engine.runs.origins import Start

    start = Config().replace(**{name: given[name] for name in _OF_THE_SOURCE if name in given})
    origin = start.part(Start).origin()
    if origin and changes.get("model", origin.model) != origin.model:
        raise UserError(f"--pretrained={source} is a {origin.model}. Leave out --model.")
    ours = "pretrained" not in changes  # so the recipe was written for these weights
    if origin and not ours and origin.model != settings.get("model"):
        settings = _without(settings, *_OF_ITS_NETWORK, *_OF_ITS_TRAINING * (origin.model == "vit"))
    if folder.can_be_parent(Path(source)):
        earlier = of(folder.read(Path(source)))
        settings = {"window": earlier.window} | settings
        return settings | {setting: getattr(earlier, setting) for setting in _ARCHITECTURE}
    if origin and origin.model == "vit" and not (ours and "image_size" in settings):
        settings = _enlarged(settings, changes.get("image_size", origin.image_size))
    return settings | ({"model": origin.model} if origin else {})


def _for_bags(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """--pretrained names the tiles' encoder, which decides their size, unless it is a bags' run."""
    source = Path(changes.get("pretrained") or "none")
    if folder.can_be_parent(source) and (earlier := of(folder.read(source))).bags:
        return settings | {n: getattr(earlier, n) for n in _OF_BAGS} | changes
    if str(source) != "none":
        changes = _without(changes, "pretrained") | {"encoder": changes["pretrained"]}
    given = settings | changes
    encoder = str(given.get("encoder", ""))
    if encoder and "image_size" not in (changes if "encoder" in changes else given):
        from engine.runs.origins import Start

        stated = {name: given[name] for name in _OF_THE_SOURCE[2:] if name in given}
        start = Config().replace(pretrained=encoder, model="resnet18", **stated).part(Start)
        own = (
            of(folder.read(Path(encoder)))
            if folder.can_be_parent(Path(encoder))
            else start.origin()
        )
        given["image_size"] = own and own.image_size
    return given


def _enlarged(settings: dict[str, Any], size: int) -> dict[str, Any]:
    """Patches that the recipe takes as they are get resized, and so does what measures them."""
    usual, settings = Config().replace(**settings), settings | {"image_size": size}
    if usual.resize != "none" or usual.tiles or size in (0, usual.image_size):
        return settings
    return settings | {
        "resize": "area",
        "microns_per_pixel": usual.microns_per_pixel * usual.image_size / size,
        "labelled_centre": usual.labelled_centre * size // usual.image_size,
    }


def _without(settings: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def of(run: Run) -> Config:
    return Config().replace(**run.settings)


def continued(run: str | os.PathLike, /, config: str = "", **changes: Any) -> Config:
    """The settings that train a finished run on: its own, with its weights and its split."""
    parent = folder.read(Path(run))
    if not parent.metrics:
        raise UserError(f"{run} is unfinished. Resume it by running its command again.")
    if not changes.get("workdir") or Path(changes["workdir"]).resolve() == parent.path.resolve():
        raise UserError("--continue_from leaves that run as it is. Name a new --workdir.")
    for name in changes.keys() & {*_ARCHITECTURE, *names_in(SPLITS), "pretrained"}:
        raise UserError(f"--continue_from keeps the run's network and split. Leave out --{name}.")
    own = of(parent)
    if not config and not is_built_in(own.config):
        raise UserError(f"{run} needs its config file again: --config={own.config}")
    machine = {name: SETTINGS[name].default for name in names_in(MACHINE) if name != "precision"}
    start = {"config": config or own.config, "pretrained": parent.path.absolute()}
    return own.replace(**machine | start | {"keep_split": True} | changes)


def changed(config: Config) -> list[str]:
    """The settings that are not the recipe's."""
    return _asked(config, _usual(config.config))


def resumed(given: Config, run: Run, free: Sequence[str] = ()) -> Config:
    """The run's own settings, unless others were asked for. Those in `free` may differ.

    What was left to the recipe, then and now, stays as stored: a default may have changed since.
    """
    stored = of(run)
    asked = {*run.changed, *_asked(given, _usual(stored.config))} - set(free)
    if differences := [
        f"--{name} was {getattr(stored, name)!r} and is now {getattr(given, name)!r}"
        for name in _differing(given, stored)
        if name in asked
    ]:
        raise UserError(
            f"{run.path} holds a run with other settings: {some(differences, 4)}. "
            "Use its settings to resume it, or choose another --workdir. "
            "--continue_from trains a finished run on into a new folder."
        )
    return stored.replace(**{name: getattr(given, name) for name in (*_MAY_CHANGE, *free)})


def command(run: Run, shareable: bool = False) -> str:
    """With every setting that matters, so that it survives a change of the recipe's defaults."""
    config = of(run)
    # A user's file is never run unasked, so its defaults are unknown.
    usual = [Config(config=""), configure(config.config)] if is_built_in(config.config) else []
    flags = [
        f"--{name}={'PATH' if shareable and _is_path(name, value) else value}"
        for name, value in vars(config).items()
        if name not in ("workdir", *names_in(MACHINE))
        and {getattr(other, name) for other in usual} != {value}
    ]
    return shlex.join(["patchjet", *flags, "--workdir=NEW_RUN"])


def _is_path(name: str, value: Any) -> bool:
    if name == "config":
        return not is_built_in(value)
    published = value in ("", "none", "imagenet") or str(value).startswith(("tfds:", "hf:"))
    return name in PATHS and not published


def _usual(config: str) -> Config:
    """An edit to a user's file is a change that they asked for, so its recipes do not count."""
    return configure(config) if is_built_in(config) else Config()


def _asked(config: Config, usual: Config) -> list[str]:
    """Also what was taken from the data's say, even if it was given the recipe's own value."""
    names = {*_differing(config, usual), *usual.open * bool(config.open)} - set(config.open)
    return [name for name in SETTINGS if name in names]


def _differing(ours: Config, theirs: Config) -> list[str]:
    fixed = (name for name in SETTINGS if name not in (*_MAY_CHANGE, "from_data"))
    return [name for name in fixed if getattr(ours, name) != getattr(theirs, name)]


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
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == version.file]
        where = f", line {lines[-1]}" if lines else ""
        raise UserError(f"{version.file}{where}: {type(error).__name__}: {error}") from None
    return loaded


def find(config: Config, strict: bool = True) -> pd.DataFrame:
    """The data set's index, by its file's `find`, or as any folder of images.

    Unless `strict`, --classes may name classes that this data does not have.
    """
    hook = getattr(module(config.config), "find", sources.find_images)
    index = _without_needless_questions(hook, config).reset_index(drop=True)
    texts = ["id", "label", "group", "split", "label_source", "group_source", "left_out"]
    index[texts] = index.reindex(columns=texts).astype(str).fillna("")
    index.loc[index["left_out"].isin([extras.MASKS, extras.COPIES]), "label"] = ""
    unexplained = index["left_out"].replace("", NO_LABEL)
    index["left_out"] = unexplained.where(index["label"] == "", "")
    index = config.part(Amendments)(index, strict)
    own = "file names" if is_built_in(config.config) else f"find in {split(config.config)[0]}"
    for role in ("label", "group"):
        source = index[f"{role}_source"].replace("", own)
        index[f"{role}_source"] = source.where(index[role] != "", "")
    for name in index["id"][index["id"].duplicated()][:1]:
        raise UserError(f"Two examples have the id {name}.")
    return index


def _without_needless_questions(hook: Any, config: Config) -> pd.DataFrame:
    """A `find` that supplies the labels or the groups itself is not asked where they are."""
    try:
        return hook(config)
    except Question as question:
        if hook in (sources.find_images, sources.find_rows):
            raise
        for roles in (["group"], ["label"], ["label", "group"]):
            unasked = {f"{role}_{place}": NONE for role in roles for place in ("column", "folder")}
            with contextlib.suppress(UserError):
                index = hook(config.replace(**unasked))
                if all(index[role].replace("", None).nunique() > 1 for role in roles):
                    return index
        raise question


def with_data(config: Config, data: Any, **roles: Any) -> Config:
    """Settings that name what Python hands over: `data`, and its label, group and split."""
    roles = {role: values for role, values in roles.items() if values is not None}
    if data is None:
        if roles:
            raise UserError("labels, groups and splits describe `data`, which was not given.")
        return config
    plain: dict[Any, str] = {sources.find_images: memory.IMAGES, sources.find_rows: memory.ROWS}
    takes = plain.get(getattr(module(config.config), "find", sources.find_images), "")
    return config.replace(**memory.saved(data, roles, takes, config.data, config.cache_dir))


def builder(config: Config) -> Any:
    """The file's own `build_model(config, outputs)`, if it has one."""
    return getattr(module(config.config), "build_model", None)


def hooks(config: Config) -> Hooks:
    """The file's own loss and augmentation."""
    own = vars(module(config.config))
    return Hooks(own.get("example_loss"), own.get("augment_example") if config.augment else None)
