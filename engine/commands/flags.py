"""absl flags, generated from `Config` and from each command's own options."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from absl import flags

from engine.config import SETTINGS
from engine.errors import UserError, suggestion


class Option(NamedTuple):
    name: str
    default: Any  # None if it is required; a list if it may be repeated
    help: str
    choices: tuple[str, ...] = ()


WORKDIR = Option("workdir", None, "A run; or as an ensemble, a sweep or RUN,RUN.")
THRESHOLD = Option("threshold", "", "Call the positive class from this probability.")
_BUILT_IN = "pcam, dogs_vs_cats, pneumonia, wdbc, prostate, demo, images, slides, table"
CONFIG = Option("config", None, f"{_BUILT_IN}; NAME:RECIPE; or a file.")
MODEL_FILE = Option("config", "", "The Python file of a run that has a model of its own.")
EVERY_SETTING = [name for name in SETTINGS if name != "config"]
_TILING = ["verdict", "stride", "skip_edges", "image_microns_per_pixel"]
_DECIDING = ["positive_class", "target_recall", "calibrate"]
MODEL_SETTINGS = ["views", *_DECIDING, *_TILING, "encoder", "precision", "cache_dir"]
_DEFINE: dict[type, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    list: flags.DEFINE_multi_string,
}


def parse(
    arguments: Sequence[str], options: Sequence[Option], settings: Sequence[str]
) -> tuple[SimpleNamespace, dict[str, Any]]:
    """Every option's value, and the settings that were given."""
    values = flags.FlagValues()
    defaults = {name: SETTINGS[name].default for name in settings}
    defaults |= {option.name: option.default for option in options}
    for name, default in defaults.items():
        define = _DEFINE.get(type(default), flags.DEFINE_string)
        define(name, default, name, flag_values=values, allow_overwrite=False)
    # A flag may be said again, but not with another value.
    once = [word for n, word in enumerate(arguments) if not ("=" in word and word in arguments[:n])]
    try:
        _, *stray = values(["patchjet", *once])
    except flags.UnrecognizedFlagError as error:
        advice = suggestion(f"--{error.flagname}", [f"--{name}" for name in defaults])
        raise UserError(f"this command has no flag --{error.flagname}. {advice}") from None
    except flags.Error as error:
        raise UserError(f"{error}. See --help.") from None
    if stray:
        raise UserError(f"{stray[0]} is not a flag. Write --name=value, after the command.")
    for option in options:
        value = values[option.name].value
        if option.default is None and not value:
            raise UserError(f"--{option.name} is required: {option.help}")
        if option.choices and value != option.default and value not in option.choices:
            advice = suggestion(str(value), option.choices)
            raise UserError(f"--{option.name} cannot be {value}. {advice}")
    given = {name: values[name].value for name in settings if values[name].present}
    return SimpleNamespace(**{o.name: values[o.name].value for o in options}), given


def output_file(name: str, suffix: str, earlier: str = "") -> Path:
    """The suffix is insisted on, so that a slip cannot overwrite an image or a checkpoint."""
    if Path(name).suffix.lower() != suffix or Path(name).is_dir():
        raise UserError(f"{name} must be the name of a {suffix} file.")
    from engine.runs import outputs

    outputs.require_replaceable(Path(name), earlier)
    return Path(name)


def variation(text: str) -> tuple[str, list[Any]]:
    """SETTING=A,B or SETTING=FIRST..LAST, with values of the setting's own type."""
    name, equals, listed = text.partition("=")
    if not equals or not listed:
        raise UserError(f"--vary={text} should read --vary=SETTING=A,B.")
    first, dots, last = listed.partition("..")
    is_range = dots and first.isdecimal() and last.isdecimal()
    words = list(map(str, range(int(first), int(last) + 1))) if is_range else listed.split(",")
    if name == "recipe":
        return name, words
    return name, [parse([f"--{name}={word}"], [], list(SETTINGS))[1][name] for word in words]


def describe(name: str, command: ModuleType) -> str:
    described = ((o, o.help + " Required." * (o.default is None)) for o in command.OPTIONS)
    topics = {"Options": [_line(option.name, text, option.choices) for option, text in described]}
    for own, about in ((n, SETTINGS[n].metadata) for n in SETTINGS if n in command.SETTINGS):
        topics.setdefault(about["topic"], []).append(_line(own, about["help"], about["choices"]))
    sections = [f"{topic}:\n" + "\n".join(lines) for topic, lines in topics.items() if lines]
    return "\n\n".join([f"patchjet {name}: {str(command.__doc__).strip()}", *sections])


def _line(name: str, text: str, choices: Sequence[Any]) -> str:
    listed = f" One of {', '.join(map(str, choices))}." if choices else ""
    flag, rest = f"  --{name}".ljust(29), " " * 29
    return textwrap.fill((text + listed).strip(), 100, initial_indent=flag, subsequent_indent=rest)
