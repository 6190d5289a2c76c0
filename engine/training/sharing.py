"""Several jobs at once, each on devices of its own. Small models use many GPUs best this way."""

import queue
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

import jax

from engine.errors import Interrupted
from engine.training.signals import StopRequest

Job = TypeVar("Job")


class Share(NamedTuple):
    devices: Sequence[Any]
    stop: StopRequest  # only the main thread hears signals


def side_by_side(jobs: Sequence[Job], work: Callable[[Job, Share], None]) -> Iterator[Job]:
    """Each job as it ends. Each has one device, but the last few share all of them out."""
    everything = jax.devices()
    whole = len(jobs) - len(jobs) % len(everything)
    with StopRequest() as stop:
        for wave in filter(None, (jobs[:whole], jobs[whole:])):
            each = max(1, len(everything) // len(wave))
            starts = range(0, len(everything) - each + 1, each)
            yield from _run(wave, work, [Share(everything[n : n + each], stop) for n in starts])


def _run(
    jobs: Sequence[Job], work: Callable[[Job, Share], None], shares: list[Share]
) -> Iterator[Job]:
    idle, stop = queue.SimpleQueue[Share](), shares[0].stop
    for share in shares:
        idle.put(share)

    def one(job: Job) -> Job:
        if stop.signal:
            raise Interrupted("Stopped. The same command resumes.", stop.signal)
        share = idle.get()
        try:
            work(job, share)
        finally:
            idle.put(share)
        return job

    with futures.ThreadPoolExecutor(len(shares)) as pool:
        try:
            waiting = {pool.submit(one, job) for job in jobs}
            while waiting:  # a signal that reaches another thread is handled once this one wakes
                ended, waiting = futures.wait(waiting, 0.2, futures.FIRST_COMPLETED)
                yield from (own.result() for own in ended)
        except BaseException:
            stop.signal = stop.signal or signal.SIGTERM  # the others save and leave
            raise
