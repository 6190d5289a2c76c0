"""What a job tells its caller while it runs, and where its time went."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Advance:
    """`done` of `total` items of a stage are finished."""

    stage: str
    done: int
    total: int
    unit: str = "images"


@dataclass(frozen=True)
class EpochEnded:
    row: dict[str, Any]  # as in history.csv
    epochs: int
    run: str = ""  # its name, in a sweep


Event = Note | Advance | EpochEnded
Progress = Callable[[Event], None]


def quiet(event: Event) -> None:
    """The callback of a caller that does not listen."""


class Stopwatch:
    """Seconds by activity. Time inside a nested activity counts for that one alone."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def __call__(self, activity: str) -> Iterator[None]:
        start, booked = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            nested = sum(self.seconds.values()) - booked
            self.add(activity, time.perf_counter() - start - nested)

    def add(self, activity: str, seconds: float) -> None:
        self.seconds[activity] = self.seconds.get(activity, 0.0) + seconds
