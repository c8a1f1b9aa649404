"""Signs of progress from long work, and the threads that share such work.

Every loop over blocks or files calls `beat`. The agent's listener feeds systemd's watchdog from
there, so that a hang starves it and a long hash does not. A listener may raise to stop the work.
"""

import contextvars
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")
_listeners: contextvars.ContextVar[tuple[Callable[[int], None], ...]] = contextvars.ContextVar(
    "listeners", default=()
)


class Stopped(BaseException):
    """Raised by a listener to end the work at its next beat."""


def advance(size_bytes: int = 0) -> None:
    for listener in _listeners.get():
        listener(size_bytes)


def expect(size_bytes: int) -> None:
    """Announce bytes that later beats will report. Listeners hear a negative size."""
    advance(-size_bytes)


@contextmanager
def listening(listener: Callable[[int], None]) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def cores() -> int:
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
            raise Stopped

    def task(item: _In) -> _Out:
        with listening(stop_if_abandoned):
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
