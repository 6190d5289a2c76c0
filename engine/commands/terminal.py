"""Progress on standard error: bars on a terminal, and plain lines in a log."""

import re
import sys
import time
from typing import Any

from engine.progress import Advance, EpochEnded, Event, Note

_LOG_SECONDS = 30  # between progress lines when there is no terminal


class Terminal:
    def __init__(self) -> None:
        self._bar: Any = None
        self._logged = time.monotonic()

    def __call__(self, event: Event) -> None:
        match event:
            case Note(text):
                self.say(text)
            case EpochEnded(row, epochs, run):
                self.say(
                    f"epoch {row['epoch']:>{len(str(epochs))}}/{epochs}  loss {row['loss']:.4f}  "
                    f"valid loss {row['valid_loss']:.4f}  accuracy {row['valid_accuracy']:.4f}  "
                    f"AUC {figure(row['valid_auc'])}  {row['images_per_second']:,.0f} images/s"
                    + f"  {run}"
                    * bool(run)
                )
            case Advance():
                self._advance(event)

    def say(self, text: str) -> None:
        self.close()
        print(printable(text), file=sys.stderr, flush=True)
        self._logged = time.monotonic()

    def _advance(self, event: Advance) -> None:
        stage, on_terminal = printable(event.stage), sys.stderr.isatty()
        if self._bar is None or self._bar.desc != stage:
            self.close()
            if event.done == event.total:
                return
            import tqdm

            self._bar = tqdm.tqdm(
                desc=stage,
                total=event.total,
                initial=event.done,
                unit=f" {event.unit}",
                leave=False,
                delay=0.2 if on_terminal else float("inf"),
            )
        self._bar.update(event.done - self._bar.n)
        if event.done == event.total:
            self.close()
        elif not on_terminal and time.monotonic() - self._logged > _LOG_SECONDS:
            text = self._bar.format_meter(**self._bar.format_dict | {"ncols": 0})
            print(text, file=sys.stderr, flush=True)
            self._logged = time.monotonic()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def printable(text: str) -> str:
    """A file's name must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text)


def figure(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.4f}"


def table(frame: Any) -> str:
    return printable(frame.to_string(index=False, float_format=figure, na_rep="-"))


def results(frame: Any, workdir: str, terminal: Terminal) -> None:
    """A comparison, with the spreads of only its first two scores, so that it fits a screen."""
    print(table(frame.drop(columns=[name for name in frame if name.endswith("_sd")][2:])))
    terminal.say(
        f"These are means over each setting's runs. The full table is {workdir}/results.csv."
    )
