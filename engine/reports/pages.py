"""Filling a template. Everything that goes in is escaped."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from engine import storage


class Card(NamedTuple):
    """One example in a gallery."""

    id: str
    caption: str
    picture: str  # a data URI, or "" for a table's row


def write(path: Path, template: str, **content: Any) -> None:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["cell"] = _cell
    storage.write_text(path, environment.get_template(template).render(content))


def _cell(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "n/a"
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if type(value) is int else str(value)
