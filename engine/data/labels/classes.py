"""The order of classes, and which one is the disease."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import pandas as pd

from engine.errors import UserError, some

MAX_CLASSES = 1000
_PAIRS = {  # (negative, positive)
    *[("0", "1"), ("-1", "1"), ("-", "+"), ("false", "true")],
    *[("b", "m"), ("n", "y"), ("n", "p")],
}
_NEGATIONS = {"no", "not", "non", "un", "without", "neg", "negative", "absent", "free"}
# How ill a word sounds. The first match counts, so a benign tumour is benign. Names must be two
# steps apart: an unknown word (0) beside a named disease (1) may well be another disease.
_SICKNESS = {
    -2: r"normals?|healthy?|benign|controls?|clear|well|intact|none",
    2: r"malign.*|cancer(s|ous)?|tumou?r(s|al|ous)?|metasta.*|abnormal.*|anomal.*|diseased?|sick"
    r"|ill|infected|affected|patholog(ic|ical)|findings?|pos|positive|yes|present",
    -1: r"na?ev(us|i)|nv|moles?|stroma|others?|rest|background",
    1: r".{3,}(omas?|itis|[^n]osis|pathy|emia|plasia|megaly)|pneumo.*|covid|tb|mel|idc|dcis|dr"
    r"|lesions?|polyps?|nodules?|mass|cysts?|stones?|ulcers?|fractured?|stroke|ha?emorrhage"
    r"|infection|inflammation|effusion|o?edema|stenosis|cataracts?|diabet.*|dement.*|alzheimers?"
    r"|parkinsons?|malaria|parasiti[sz]ed|influenza|flu|asthma|eczema|psoriasis|atelectasis",
}


def classes_of(labels: pd.Series) -> tuple[str, ...]:
    names = [name for name in labels.unique() if name]
    if not names:
        raise UserError("No example has a label. Give class folders or a label table as --data.")
    if len(names) == 1:
        raise UserError(f"All examples are of one class, {names[0]}. Training needs two or more.")
    if len(names) > MAX_CLASSES:
        raise UserError(
            f"There are {len(names):,} classes ({some(names)}), and the limit is {MAX_CLASSES:,}. "
            "Check --label_column, or the folders."
        )
    return ordered(names)


def ordered(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=lambda name: name.zfill(20) if name.isdecimal() else name))


def positive_of(classes: Sequence[str], chosen: str) -> str:
    """The class that scores are about; "" when none was chosen and the names do not say."""
    if chosen:
        alike = [name for name in classes if _folded(name) == _folded(chosen)]
        if chosen not in classes and len(alike) != 1:
            raise UserError(f"--positive_class={chosen} is not among the classes {some(classes)}.")
        return chosen if chosen in classes else alike[0]
    if len(classes) != 2:
        return ""
    return next((name for name, other in (classes, classes[::-1]) if _is_sicker(name, other)), "")


def speak_of_disease(names: Sequence[str]) -> bool:
    """Whether folders of these names are plainly classes, and not sites or scanners."""
    return any(_level(_words(name)) not in (0, -1) for name in names)


def healthy(names: Iterable[str]) -> list[str]:
    """Those that say that there is no disease."""
    named = [name for name in names if name]
    positive = positive_of(named, "")
    return [n for n in named if n != positive and (positive or _sickness(_words(n), set()) == -2)]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _words(name: str) -> set[str]:
    """Also splits camelCase, and spells 1.0, 01 and +1 as 1."""
    spaced = _folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    words = re.findall(r"(?:^-)?\d+(?:\.\d+)?|[^\W\d_]+|[+-]$", spaced)
    return {f"{float(word):g}" if word[-1].isdecimal() else word for word in words}


def _is_sicker(name: str, other: str) -> bool:
    ours, theirs = _words(name), _words(other)
    if any((theirs - ours, ours - theirs) == ({low}, {high}) for low, high in _PAIRS):
        return True
    return _sickness(ours, theirs) - _sickness(theirs, ours) >= 2


def _sickness(words: set[str], beside: set[str]) -> float:
    """NaN for a negation that may be part of a disease's name, as in triple_negative."""
    words = {part for word in words for part in _unglued(word, beside)}
    subject = words - _NEGATIONS
    level = _level(subject)
    if subject == words:
        return level
    if any(word.isalpha() and not _level({word}) for word in subject - beside):
        return float("nan")
    return 2 if level < 0 else -2


def _unglued(word: str, beside: set[str]) -> tuple[str, ...]:
    """nontumour is two words, and nodule and nocardiosis are one."""
    for prefix in ("non", "not", "no", "un"):
        rest = word.removeprefix(prefix)
        if rest != word and (rest in beside or abs(_level({rest})) > (prefix != "non")):
            return prefix, rest
    return (word,)


def _level(words: set[str]) -> int:
    known = (n for n, kind in _SICKNESS.items() if any(re.fullmatch(kind, w) for w in words))
    return next(known, 0)
