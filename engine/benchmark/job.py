"""What a contender is asked to do, and the few lines that every contender's program shares."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

Result = dict[str, Any]
RATE = "images_per_second"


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

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.image_size, self.image_size, self.channels


def serve(**tasks: Callable[[Job], Result]) -> None:
    """Run the job given as the first argument, and write its result as the last line."""
    job = Job(*json.loads(sys.argv[1]))
    sys.stdout.write("\n" + json.dumps(tasks[job.task](job)) + "\n")


def step_rate(run_steps: Callable[[int], object], batch_size: int) -> Result:
    """Median images/s of three bursts. `run_steps(n)` returns once n steps have finished."""

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        run_steps(steps)
        return time.perf_counter() - start

    seconds(3)  # compiles, and lets CUDA graphs be recorded
    seconds(8)  # lets the heap grow to its size
    steps = max(2, round(3 / seconds(2)))  # about a second and a half
    burst = statistics.median(seconds(steps) for _ in range(3))
    return {RATE: steps * batch_size / burst}
