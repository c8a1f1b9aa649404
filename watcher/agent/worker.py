"""A thread that does slow work for the watch loop."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from runstow.store.system import progress


class Worker:
    """Does one piece of work at a time, and calls `on_done` after each.

    Its thread has the nice value of the thread that made it.
    """

    def __init__(self, name: str, on_done: Callable[[], None]) -> None:
        self._on_done = on_done
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._must_stop = False
        self._error: BaseException | None = None
        self.is_busy = False
        # Each sign of progress sets this, and whoever checks for a hang clears it.
        self.has_progressed = False
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def start(self, work: Callable[[], None]) -> None:
        """Hand it work. It must not be busy."""
        self.is_busy = True
        self.has_progressed = True
        self._inbox.put(work)

    def raise_if_failed(self) -> None:
        """Raise, on the caller's thread, what its work has raised."""
        if self._error:
            raise self._error

    def stop(self) -> None:
        """End the work at its next sign of progress, and then the thread. This does not wait.

        Stopping is safe anywhere, as a kill would be.
        """
        self._must_stop = True
        self._inbox.put(None)

    def join(self, seconds: float | None) -> None:
        self._thread.join(seconds)

    def _on_progress(self, _size_bytes: int) -> None:
        self.has_progressed = True
        if self._must_stop:
            raise progress.Stopped

    def _serve(self) -> None:
        while work := self._inbox.get():
            try:
                with suppress(progress.Stopped), progress.listening(self._on_progress):
                    work()
            except BaseException as error:
                self._error = error
            self.is_busy = False
            self._on_done()
