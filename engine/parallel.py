"""Ordered, bounded parallel maps."""

import collections
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from engine import host

T = TypeVar("T")


@functools.cache
def threads() -> int:
    return min(host.cores(), 16)


def in_threads(work: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    with ThreadPoolExecutor(threads()) as pool:
        yield from _a_little_ahead(pool, work, items, 2 * threads())


def in_background(work: Callable[[], T]) -> Future[T]:
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(work)
    finally:
        pool.shutdown(wait=False)


def in_processes(work: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """For work that holds Python's lock. Starting the processes takes about half a second."""
    from joblib.externals import loky

    workers = min(host.cores(), 32)
    alone = {"OPENCV_FOR_THREADS_NUM": "1"}  # each core has a worker already
    pool = loky.ProcessPoolExecutor(
        workers, initializer=_end_with, initargs=(os.getpid(),), env=alone
    )
    try:
        yield from _a_little_ahead(pool, work, items, 8 * workers)
    finally:
        pool.shutdown(kill_workers=True)


def _a_little_ahead(
    pool: Executor, work: Callable[[Any], T], items: Iterable[Any], lead: int
) -> Iterator[T]:
    """Results in order, with at most `lead` of them waiting, so that memory stays flat."""
    return (future.result() for future in ahead((pool.submit(work, x) for x in items), lead))


def ahead(items: Iterable[T], lead: int) -> Iterator[T]:
    """The same items, each taken `lead` turns before it is needed."""
    pending: collections.deque[T] = collections.deque()
    for item in items:
        pending.append(item)
        if len(pending) > lead:
            yield pending.popleft()
    yield from pending


def _end_with(parent: int) -> None:
    """A worker must not outlive a job that was killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
