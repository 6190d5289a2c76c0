"""When two spellings are one class or one patient, and when two columns say the same."""

import re
import unicodedata
from collections.abc import Callable

import numpy as np
import pandas as pd

_MISSING = {"", "na", "nan", "n/a", "#n/a", "<na>", "null", "?"}
_NO_GROUP = _MISSING | {"none", "unknown", "-", "-1"}
_WHOLE = re.compile(r"(-?\d+)[.,]0+(?:[eE]\+?0+)?")


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def identity(name: str) -> str:
    """Equal for 7, 7.0 and 007."""
    name = _whole(name)
    return (name.lstrip("0") or "0") if name.isdecimal() else folded(name)


def _whole(cell: str) -> str:
    return found[1] if (found := _WHOLE.fullmatch(cell)) else cell


def label(cell: str) -> str:
    """1, 1.0 and True are one class, and NA is none."""
    lower = cell.lower()
    return "" if lower in _MISSING else {"true": "1", "false": "0"}.get(lower) or _whole(cell)


def group(cell: str) -> str:
    return "" if cell.lower() in _NO_GROUP else _whole(cell)


def each(function: Callable[[str], str], values: np.ndarray | pd.Series) -> np.ndarray:
    """The function of each value, computed once for each that is distinct."""
    codes, distinct = pd.factorize(values)
    return np.array(list(map(function, distinct.tolist())), object)[codes]


def merged(values: np.ndarray, key: Callable[[str], str] = folded) -> np.ndarray:
    """Names with one key take the commonest of their spellings."""
    codes, distinct = pd.factorize(values, sort=True)
    keys, spellings = list(map(key, distinct)), {}
    for position in np.argsort(np.bincount(codes), kind="stable").tolist():
        spellings[keys[position]] = unicodedata.normalize("NFC", distinct[position])
    return np.array([spellings[name] for name in keys], object)[codes]


def same(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return each(folded, one) == each(folded, other)


def determines(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether each value of `one` goes with a single value of `other`, where both are given."""
    both = (one != "") & (other != "")
    return pd.DataFrame({0: one[both], 1: other[both]}).drop_duplicates()[0].is_unique


def equivalent(one: np.ndarray, other: np.ndarray) -> bool:
    return determines(one, other) and determines(other, one)
