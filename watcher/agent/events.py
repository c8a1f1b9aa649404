"""File events, as hints of where to look. Wherever they may have been missed, `lost` is set."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from watchdog import events
from watchdog.observers import Observer

from runstow.store.errors import InputError
from runstow.store.system import disk
from runstow.store.system.paths import is_within
from runstow.store.tensors.formats.names import is_tensor_name
from runstow.watcher.layouts.folders import is_own

MAX_HINTS = 10_000
_LASTING_TROUBLES = ("Unable to watch", "Unable to rebuild")
_RETRY_SECONDS = 600
# Not modifications, which would cost an event for each write. Filters need concrete classes.
_KINDS: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileClosedEvent,
    events.FileMovedEvent,
    events.FileDeletedEvent,
    events.DirCreatedEvent,
    events.DirMovedEvent,
    events.DirDeletedEvent,
    events.EventsLostEvent,
]


class Hints(events.FileSystemEventHandler, logging.Handler):
    """The directories below `path` in which something happened."""

    def __init__(self, path: str, store: str, wake: Callable[[], None]) -> None:
        logging.Handler.__init__(self)
        self.path, self._store, self._wake = path, store, wake
        self.lost = False
        self.problem = ""
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._folders: set[str] = set()
        self._identity = _identity(path)
        self._observer = Observer()
        self._threads: set[threading.Thread] = set()
        logging.getLogger("watchdog").addHandler(self)
        before = set(threading.enumerate())
        try:
            self._observer.schedule(self, path, recursive=True, event_filter=_KINDS)
            self._observer.start()
        except (OSError, RecursionError) as error:
            self.problem = getattr(error, "strerror", None) or "it is nested too deeply"
        else:
            # The reader thread can die while the observer's is_alive() stays true.
            self._threads = set(threading.enumerate()) - before

    def emit(self, record: logging.LogRecord) -> None:
        """watchdog only logs that its table is full, and stays blind to the new directory.

        It also logs an overflow of its queue, but gets over that by itself.
        """
        arguments = record.args if isinstance(record.args, tuple) else ()
        paths = [os.fsdecode(text) for text in arguments if isinstance(text, str | bytes)]
        is_ours = any(is_within(path, self.path) for path in paths)
        if record.levelno < logging.WARNING or not is_ours:
            return
        if str(record.msg).startswith(_LASTING_TROUBLES):
            self.problem = record.getMessage()
        self.lost = True
        self._wake()

    def dispatch(self, event: events.FileSystemEvent) -> None:
        try:
            self._note(event)
        except Exception:  # an error here would end all events, without a word
            self.lost = True
            self._wake()

    def _note(self, event: events.FileSystemEvent) -> None:
        if isinstance(event, events.EventsLostEvent) or len(self._folders) > MAX_HINTS:
            raise OverflowError
        for path in map(os.fsdecode, filter(None, (event.src_path, event.dest_path))):
            folder, name = os.path.split(path)
            if is_own(name) or is_within(path, self._store):
                continue
            if isinstance(event, events.FileMovedEvent) and is_tensor_name(name):
                _make_durable(path)
            if folder not in self._folders:
                with self._lock:
                    self._folders.add(folder)
                self._wake()

    def take(self) -> set[str]:
        with self._lock:
            taken, self._folders = self._folders, set()
        return taken

    @property
    def needs_restart(self) -> bool:
        """Whether new hints might see what these can't."""
        if self.problem and time.monotonic() - self._started > _RETRY_SECONDS:
            return True  # the watch table may have room again
        is_replaced = _identity(self.path) != self._identity  # or renamed, or mounted over
        return is_replaced or not all(thread.is_alive() for thread in self._threads)

    def stop(self) -> None:
        logging.getLogger("watchdog").removeHandler(self)
        with suppress(OSError, RuntimeError):
            self._observer.stop()


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _make_durable(path: str) -> None:
    """Dataset writers fsync the row but not its tensors, which a power cut would leave empty."""
    with suppress(OSError, InputError):
        fd, _ = disk.open_regular(path)
        try:
            disk.sync(fd)
        finally:
            os.close(fd)
        disk.sync_path(os.path.dirname(path))
