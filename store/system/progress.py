"""Signs of progress from long work, and the way to stop it.

Every loop over blocks or files calls `advance`. The agent's listener feeds systemd's watchdog from
there, so that a hang starves it and a long hash does not. A listener may raise to stop the work.
"""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Stopped(BaseException):
    """Raised by a listener to end the work."""


class _Listener(NamedTuple):
    """The two callbacks of `listening`."""

    on_advance: Callable[[int], object]
    on_expect: Callable[[int], object] | None


_listeners: contextvars.ContextVar[tuple[_Listener, ...]] = contextvars.ContextVar(
    "listeners", default=()
)


def advance(size_bytes: int = 0) -> None:
    """Report that the work goes on, and how many bytes it has written since the last report."""
    for listener in _listeners.get():
        listener.on_advance(size_bytes)


def expect(size_bytes: int) -> None:
    """Announce bytes that later calls of `advance` will report."""
    for listener in _listeners.get():
        if listener.on_expect:
            listener.on_expect(size_bytes)
    advance()


@contextmanager
def listening(
    on_advance: Callable[[int], object], on_expect: Callable[[int], object] | None = None
) -> Iterator[None]:
    """Hear of the progress of all work in this block, on its threads too."""
    token = _listeners.set((*_listeners.get(), _Listener(on_advance, on_expect)))
    try:
        yield
    finally:
        _listeners.reset(token)
