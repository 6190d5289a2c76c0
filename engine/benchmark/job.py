"""What a contender is asked to do, and the few lines that every contender's program shares."""

import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

Result = dict[str, Any]
RATE = "images_per_second"
TURNS = "PATCHJET_BENCHMARK_TURNS"  # if set, the bursts to time, each when the parent says so


class Job(NamedTuple):
    task: str
    manifest: str = ""  # CSV with path, label (0 or 1) and split
    model: str = "cnn7_bn"
    image_size: int = 96
    channels: int = 3
    batch_size: int = 32
    epochs: int = 2
    optimizer: str = "adam"
    patience: int = 0
    views: int = 1
    augmentation: dict[str, Any] | None = None  # ImageDataGenerator's arguments
    norm_group: int = 0  # the peers take BatchNorm's statistics over a device's whole batch
    recipe: str = ""  # for our step: all its settings, in place of the network and optimizer above
    width: int = 16  # of `jet`
    pretrained: str = ""  # a published network's folder, or a run
    exports: str = ""  # a folder of ONNX files
    runtime: str = ""  # that runs them
    seed: int = 0
    saved: str = ""  # where a trained model is, or goes

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.image_size, self.image_size, self.channels


def serve(**tasks: Callable[[Job], Result]) -> None:
    """Run the job given as the first argument, and write its result as the last line."""
    job = Job(*json.loads(sys.argv[1]))
    sys.stdout.write("\n" + json.dumps(tasks[job.task](job)) + "\n")


def step_rate(run_steps: Callable[[int], object], batch_size: int) -> Result:
    """Median images/s of bursts of about a second. `run_steps(n)` returns when n have finished."""

    def each(steps: int) -> float:
        start = time.perf_counter()
        run_steps(steps)
        return (time.perf_counter() - start) / steps

    each(1)  # compiles
    seconds = each(2)  # lets CUDA graphs be recorded
    seconds = each(max(1, min(8, int(3 / seconds))))  # lets the heap grow to its size
    steps = max(1, round(1 / seconds))
    return _in_bursts(lambda: batch_size / each(steps))


def work_rate(work: Callable[[], int]) -> Result:
    """For a whole job, which returns how many examples it took. Its first run is not timed."""

    def rate() -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    work()
    return _in_bursts(rate)


def _in_bursts(rate: Callable[[], float]) -> Result:
    rates = []
    for _ in range(int(os.environ.get(TURNS, 3))):
        if TURNS in os.environ:
            os.kill(os.getpid(), signal.SIGSTOP)  # with all its threads, while the others work
        rates.append(rate())
    return {RATE: statistics.median(rates)}
