"""The errors that end a command with a message instead of a traceback."""

import difflib
import re
from collections.abc import Iterable, Sequence


class PatchjetError(Exception):
    """A job could not finish. The message names the cause and the remedy."""


class UserError(PatchjetError):
    """The settings or the data are at fault."""


class Interrupted(PatchjetError):
    """A signal stopped training, after a checkpoint was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def is_out_of_memory(error: Exception) -> bool:
    """XLA raises either type, depending on the call, and CUDA's libraries have their own words."""
    words = "RESOURCE_EXHAUSTED|out.of.memory|_STATUS_ALLOC_FAILED"
    from_xla = isinstance(error, RuntimeError | ValueError) and re.search(words, str(error), re.I)
    return isinstance(error, MemoryError) or bool(from_xla)


def some(items: Iterable[object], limit: int = 3) -> str:
    """The first few items for a message, and how many more there are."""
    listed = [str(item) for item in items]
    more = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def suggestion(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from {some(known, 12)}."
