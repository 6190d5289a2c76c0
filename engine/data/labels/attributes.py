"""What the tables say about examples besides their labels: sex, age, site and the like."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from engine.data.labels import names
from engine.data.labels.linking import Link
from engine.errors import UserError, some

UNKNOWN = "unknown"
_SYNONYMS = {"gender": "sex", "center": "centre"}
_CODES = {"site", "hospital", "centre", "institution", "scanner", "id", "code", "group"}
_YEARS = {"Y": 1, "M": 1 / 12, "W": 1 / 52, "D": 1 / 365}  # DICOM writes ages as 058Y
_MOST_UNBANDED, _MOST_VALUES = 10, 100


class Column(NamedTuple):
    name: str
    values: Callable[[], pd.Series]  # text by id; only a column that is asked for must be sound


def of_links(links: Sequence[Link]) -> Iterator[Column]:
    def column(link: Link, key: str) -> Column:
        def values() -> pd.Series:
            files, own = link.by_file(link.table.cells[key].to_numpy(object), link.table.spelt(key))
            return pd.Series(own, np.array(link.linker.paths, object)[files])

        return Column(link.table.spelt(key), values)

    return (column(link, key) for link in links for key in link.table.cells)


def of_frame(cells: pd.DataFrame, ids: pd.Series) -> list[Column]:
    texts = cells.astype(str).fillna("").set_axis(pd.Index(ids))
    return [Column(str(name), own.copy) for name, own in texts.items()]


def chosen(asked: str, *sources: Sequence[Column]) -> pd.Series:
    """The one column that `asked` can mean, from the first source that has any, over all tables."""
    wanted = _words(asked)
    fits: tuple[Callable[[str], bool], ...] = (
        lambda name: name == asked,
        lambda name: _squashed(name) == _squashed(asked),
        lambda name: _words(name) == wanted,
        lambda name: bool(wanted) and set(wanted) <= set(_words(name)),
    )
    for columns, fit in ((columns, fit) for columns in sources for fit in fits):
        found = {_squashed(column.name): column.name for column in columns if fit(column.name)}
        if len(found) > 1:
            raise UserError(f"--by={asked} could be {some(found.values(), 8)}. Name one in full.")
        if found:
            values = pd.concat(c.values() for c in columns if _squashed(c.name) in found)
            values = values[names.each(names.label, values) != ""]
            return values[~values.index.duplicated()].rename(*found.values())
    known = dict.fromkeys(column.name for columns in sources for column in columns)
    raise UserError(f"--by={asked} names no column of the data. It has {some(known, 30)}.")


def _squashed(name: str) -> str:
    return re.sub(r"[\W_]", "", names.folded(name))


def _words(name: str) -> list[str]:
    words = re.findall(r"[^\W_]+", names.folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))
    return [_SYNONYMS.get(word, word) for word in words]


def subgroups(values: pd.Series, ids: pd.Series) -> pd.Categorical:
    """The subgroup of each id, in order. Numbers of many values are put in bands."""
    # The bands are those of the whole data, so that they are the same in every split.
    texts = pd.Series(names.merged(values.to_numpy(object), names.identity), values.index)
    numbers = pd.Series(names.each(_number, texts), values.index, float)  # type: ignore[arg-type]
    measured = numbers.notna().mean() >= 0.9 and not _CODES & set(_words(str(values.name)))
    order = numbers.sort_values().index if numbers.notna().all() else texts.sort_values().index
    listed = texts[order].unique().tolist()
    if measured and numbers.nunique() > _MOST_UNBANDED:
        edges = _edges(numbers.dropna().to_numpy())
        ends = [f"{edge:.10g}" for edge in edges]
        listed = [f"under {ends[0]}", *map("{} to under {}".format, ends, ends[1:])]
        listed.append(f"{ends[-1]} and over")
        bands = np.array(listed)[edges.searchsorted(numbers, "right")]
        words = texts[numbers.isna()]  # such as "90+"
        texts, listed = texts.mask(numbers.notna(), bands), listed + sorted(words.unique())
    own = texts.reindex(ids).fillna(UNKNOWN)
    if own.nunique() > _MOST_VALUES:
        raise UserError(
            f"--by takes columns of up to {_MOST_VALUES} values, and {values.name} has "
            f"{own.nunique():,} here."
        )
    return pd.Categorical(own, dict.fromkeys([*listed, UNKNOWN]).keys()).remove_unused_categories()


def _number(cell: str) -> float:
    if age := re.fullmatch(r"(\d{3})([YMWD])", cell):
        return int(age[1]) * _YEARS[age[2]]
    plain = re.fullmatch(r"[+-]?\d*[.,]?\d+([eE][+-]?\d\d?)?", cell)
    return float(cell.replace(",", ".")) if plain else np.nan


def _edges(numbers: np.ndarray) -> np.ndarray:
    """Two to five round numbers, among the middle nine tenths of the distinct values."""
    low, high = np.quantile(np.unique(numbers), [0.05, 0.95])
    steps = 10 ** np.floor(np.log10((high - low) / 5)) * np.array([1, 2, 5, 10])
    step = steps[steps >= (high - low) / 5][0]
    return (np.arange(np.floor(low / step) + 1, np.floor(high / step) + 1) * step).round(12)
