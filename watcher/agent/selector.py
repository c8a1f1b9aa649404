"""The one place where the watch loop waits."""

import os
import selectors
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_PIPE_BYTES = 1 << 16


class Selector:
    """Waits for file descriptors, for a call of `wake` on another thread, and for signals."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._read_fd, self._write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        # A late `wake` must not write to a descriptor that is closed, and may be a file's by now.
        self._closing = threading.Lock()
        self._is_closed = False
        self.register(self._read_fd, self._empty_the_pipe)

    def register(self, fd: int, on_readable: Callable[[], None]) -> None:
        """Have `wait` call `on_readable`, which must be quick, whenever `fd` can be read."""
        self._selector.register(fd, selectors.EVENT_READ, on_readable)

    def unregister(self, fd: int) -> None:
        self._selector.unregister(fd)

    def wait(self, seconds: float | None) -> None:
        """Wait until something happens, but no longer than `seconds` unless that is None."""
        for key, _ in self._selector.select(seconds):
            key.data()

    def wake(self) -> None:
        """End the present wait, or the next one. Any thread may call it, but no signal handler."""
        # If the pipe is full, the wait ends anyway.
        with self._closing, suppress(BlockingIOError):
            if not self._is_closed:
                os.write(self._write_fd, b"\0")

    @contextmanager
    def woken_by_signals(self) -> Iterator[None]:
        """In this block, each signal that has a handler ends the wait. For the main thread only."""
        earlier_fd = signal.set_wakeup_fd(self._write_fd, warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier_fd)

    def close(self) -> None:
        with self._closing:
            self._is_closed = True
            self._selector.close()
            os.close(self._read_fd)
            os.close(self._write_fd)

    def _empty_the_pipe(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._read_fd, _PIPE_BYTES)
