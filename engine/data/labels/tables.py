"""Reading a CSV as people save it: finding its separator, header and columns."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from engine import storage
from engine.data import files
from engine.data.files import Location
from engine.errors import UserError, some

SUFFIXES = (".csv", ".tsv", ".txt")
NAMES = r"\.(csv|tsv|txt)$"
_EMPTY = "the cell is empty. Fill it in or delete the row."
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")

Rows = dict[int, tuple[str, ...]]  # tuples, which the garbage collector need not follow


def key(header: str) -> str:
    """A column's name without the case and spacing that people vary."""
    return re.sub(r"[\s_]+", "_", header.strip().casefold())


@dataclass(frozen=True)
class Table:
    name: str
    cells: pd.DataFrame  # text; columns named by `key`, rows by their line in the file
    separator: str = ","
    spellings: dict[str, str] = field(default_factory=dict)  # of the columns, as in the file

    def spelt(self, column: str) -> str:
        return self.spellings.get(column, column)

    def has(self, column: str) -> bool:
        return key(column) in self.cells

    def column(self, chosen: str, usual: Sequence[str]) -> str | None:
        """The column that the user chose, or else the first with a usual name."""
        return self.required(chosen) if chosen else next(filter(self.has, usual), None)

    def required(self, column: str) -> str:
        if not self.has(column):
            known = some(map(self.spelt, self.cells), 20)
            raise UserError(f"{self.name} has no column {column}. It has {known}.")
        return key(column)

    def fault(self, line: int, column: str, problem: str) -> UserError:
        return UserError(f"{self.name}, line {line}, column {self.spelt(column)}: {problem}")

    def filled(self, column: str) -> pd.Series:
        cells = self.cells[self.required(column)]
        for line in cells.index[cells == ""][:1]:
            raise self.fault(line, column, _EMPTY)
        return cells

    def numbers(self, columns: Sequence[str]) -> np.ndarray:
        """float32 [rows, columns], all finite."""
        if missing := [name for name in columns if name not in self.cells]:
            raise UserError(f"{self.name} lacks the feature {some(missing)}.")
        values = self._parsed(columns)
        if not np.isfinite(values).all():
            raise BadCells(self, columns, values)
        return values

    def _parsed(self, columns: Sequence[str]) -> np.ndarray:
        """Decimal commas are read where they cannot be thousands separators."""
        texts = [self.cells[name].tolist() for name in columns]
        everything = "\n".join(itertools.chain(*texts))
        decimal_commas = "." not in everything and (
            self.separator == ";" or re.search(r",(?!\d{3}\b)|(^|\s|-)0,|\d{4},", everything)
        )
        values = np.empty((len(self.cells), len(columns)), np.float32)
        for position, cells in enumerate(texts):
            plain = [cell.replace(",", ".") for cell in cells] if decimal_commas else cells
            with np.errstate(over="ignore"):
                values[:, position] = pd.to_numeric(plain, errors="coerce")
        return values


class BadCells(UserError):
    """Names the first cell that is not a number. `faults` has them all, for `inspect`."""

    def __init__(self, table: Table, columns: Sequence[str], values: np.ndarray) -> None:
        rows, positions = np.nonzero(~np.isfinite(values))
        cells = table.cells[list(columns)].to_numpy()[rows, positions]
        where = {"line": table.cells.index[rows], "column": np.array(columns)[positions]}
        self.table, self.faults = table, pd.DataFrame(where | {"cell": cells})
        line, column, cell = self.faults.iloc[0]
        problem = f"{cell!r} is not a number." if cell else _EMPTY
        if re.fullmatch(r"[-+\d.]+,[\d.,]+", cell):
            problem = f"{cell!r} may have a decimal comma or a thousands separator. Write 1234.5."
        elif cell and not np.isfinite(values[:, positions[0]]).any():
            problem += " Every column without another role is a feature, so delete this one."
        super().__init__(str(table.fault(line, column, problem)))


def read(location: Location) -> Table:
    name = location.id
    try:
        text = files.read_bytes(location).decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError
        separator = max(",;\t", key=lambda separator: _regularity(text, separator))
        rows = _rows(text, separator)
    except UnicodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (csv.Error, *files.READ_ERRORS) as error:
        raise UserError(f"{name} cannot be read as a table: {error}.") from None
    header_line = _header_line(rows)
    header = [key(cell) for cell in rows.get(header_line, ())]
    while header and not header[-1]:
        header.pop()
    body = {line: row for line, row in rows.items() if line > header_line}
    if not body:
        raise UserError(f"{name} has no rows below a header.")
    width = len(header)
    for line, row in body.items():
        if len(row) != width:
            if any(row[width:]):
                raise UserError(f"{name}, line {line} has more cells than the header's {width}.")
            body[line] = row[:width] + ("",) * (width - len(row))
    cells = pd.DataFrame(list(body.values()), index=list(body), columns=header)
    spellings = dict(zip(header, rows[header_line], strict=False))
    return Table(name, _named_columns(name, cells), separator, spellings)


def _rows(text: str, separator: str, limit: int | None = None) -> Rows:
    """The rows that are not blank, by line number."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    numbered = ((reader.line_num, tuple(map(str.strip, row))) for row in reader)
    rows = {line: row for line, row in itertools.islice(numbered, limit) if any(row)}
    if "'" in text:
        return {line: tuple(map(storage.unescaped, row)) for line, row in rows.items()}
    return rows


def _regularity(text: str, separator: str) -> tuple[int, bool]:
    """How many of the first rows this separator splits. Commas, which numbers hold, lose ties."""
    rows = _rows(text[:100_000], separator, limit=50).values()
    return sum(len(row) > 1 for row in rows), separator != ","


def _header_line(rows: Rows) -> int:
    """The first row that is nearly as full as most. Titles and notes above it are sparser."""
    first = dict(itertools.islice(rows.items(), 50))
    filled = {line: sum(map(bool, row)) for line, row in first.items()}
    usual = max(Counter(filled.values()).items(), key=lambda item: item[::-1], default=(0, 0))[0]
    enough = min(usual, max(2, usual - 2))  # index columns have no name
    return next((line for line, count in filled.items() if count >= enough), 0)


def _named_columns(name: str, cells: pd.DataFrame) -> pd.DataFrame:
    """Without empty columns and row numbers, which have no name."""
    kept = []
    for position, header in enumerate(cells.columns):
        column = cells.iloc[:, position]
        if header and not header.startswith("unnamed:"):
            kept.append(position)
        elif (column != "").any() and (kept or not column.str.fullmatch(r"\d+").all()):
            raise UserError(f"Column {position + 1} of {name} has values but no name. Name it.")
    cells = cells.iloc[:, kept]
    for twice in cells.columns[cells.columns.duplicated()]:
        raise UserError(f"{name} has two columns called {twice}.")
    if sum(bool(_NUMBER.fullmatch(header)) for header in cells.columns) * 2 >= len(kept) and not (
        {"label", "id"} & set(cells.columns)
    ):
        raise UserError(f"{name} seems to have no header. Add a first row that names the columns.")
    return cells
