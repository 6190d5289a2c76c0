"""Writing files so that a crash leaves the old one whole, and text stays text."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*(?!-\d+(\.\d+)?$)[=+\-@\t\r]")
_SUSPECT = set("'=+-@\t\r")  # a quick look at the first character clears most columns
_TEXT_COLUMNS = ("id", "label", "group", "split", "prediction", "problem")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that becomes `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    texts = {
        name: [f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in cells.tolist()]
        for name, cells in table.items()
        if cells.dtype.kind not in "biuf" and any(str(c)[:1] in _SUSPECT for c in cells.tolist())
    }
    return table.assign(**texts)


def write_csv(path: Path, table: pd.DataFrame) -> None:
    with replacing(path) as partial:
        as_text(table).to_csv(partial, index=False)


def read_csv(path: Path) -> pd.DataFrame:
    """A table exactly as it was given to `write_csv`."""
    header = pd.read_csv(path, nrows=0).columns
    texts = [name for name in header if name in _TEXT_COLUMNS]
    gaps = {name: [""] for name in header if name not in texts}
    types = dict.fromkeys(texts, str)
    table = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=gaps)
    escaped = [name for name in texts if table[name].str.startswith("'").any()]
    return table.assign(**{name: table[name].map(unescaped) for name in escaped})


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
