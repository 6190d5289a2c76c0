"""The order of classes, and which one is the disease."""

import re
from collections.abc import Sequence

import pandas as pd

from engine.errors import UserError, some

MAX_CLASSES = 1000
_HEALTHY = re.compile(
    r"0|-1|b|n|normal|benign|healthy|control|uninfected|absent|neg(ative)?|no|not?[ _-].*|non.*"
)
_DISEASED = re.compile(r"m|malignant|cancer|tumou?r|abnormal|diseased?|pos(itive)?|yes|metasta.*")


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
    return tuple(sorted(names, key=lambda name: name.zfill(20) if name.isdecimal() else name))


def positive_of(classes: Sequence[str], chosen: str) -> str:
    """The class that scores are about; "" when there are several and none was chosen."""
    if chosen and chosen not in classes:
        raise UserError(f"--positive_class={chosen} is not among the classes {some(classes, 10)}.")
    if chosen or len(classes) > 2:
        return chosen

    def sickness(name: str) -> int:
        name = name.casefold()
        return bool(_DISEASED.fullmatch(name)) - bool(_HEALTHY.fullmatch(name))

    return max(reversed(classes), key=sickness)
