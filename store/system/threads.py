"""Sharing work among threads, which report progress and stop as their caller does."""

import contextvars
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from runstow.store.system import progress

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def cores() -> int:
    """How many cores to work on: those that this process may use, up to 8."""
    return min(8, len(os.sched_getaffinity(0)))


def in_parallel(work: Callable[[_In], _Out], items: Iterable[_In], workers: int) -> Iterator[_Out]:
    """`map` on threads: in order, a bounded way ahead, and stopping when the caller does."""
    if workers <= 1:
        yield from map(work, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    abandoned = False

    def stop_if_abandoned(_: int) -> None:
        if abandoned:
            raise progress.Stopped

    def task(item: _In) -> _Out:
        with progress.listening(stop_if_abandoned):
            return work(item)

    pending: deque[Future[_Out]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(contextvars.copy_context().run, task, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        abandoned = True
        pool.shutdown(cancel_futures=True)
