"""File events, as hints of where to look."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from watchdog import events
from watchdog.observers import Observer
from watchdog.utils import BaseThread

from runstow.store.errors import InputError
from runstow.store.repository import checkpoint_names
from runstow.store.system import disk
from runstow.store.system.clock import Clock
from runstow.store.system.paths import is_within
from runstow.store.tensors.formats.names import is_tensor_name
from runstow.watcher.agent.writer_search import WriterSearch
from runstow.watcher.layouts import roles
from runstow.watcher.layouts.folders import is_own

MAX_HINTS = 10_000
_RETRY_SECONDS = 600
# The watchdog library has no class or field for these, only the start of a log message.
_LASTING_TROUBLES = ("Unable to watch", "Unable to rebuild")
# Modifications are left out, because they would cost an event for each write. The filter takes
# only concrete classes.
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


class _WarningListener(logging.Handler):
    """Passes on the warnings that name a path at or below `path`."""

    def __init__(self, path: str, on_warning: Callable[[logging.LogRecord], None]) -> None:
        super().__init__(logging.WARNING)
        self._path = path
        self._on_warning = on_warning

    def emit(self, record: logging.LogRecord) -> None:
        if not isinstance(record.args, tuple):
            return
        texts = [os.fsdecode(text) for text in record.args if isinstance(text, str | bytes)]
        if any(is_within(text, self._path) for text in texts):
            self._on_warning(record)


class Hints(events.FileSystemEventHandler):
    """The directories below `path` in which something happened, except in the store.

    Whenever events may have been missed, `lost` is set. While they go on being missed, `problem`
    says why. `wake` is called, on another thread, when there is news other than a write to a log.
    That is never urgent, and costs less when many are taken together. `search` is told of new
    files.
    """

    def __init__(
        self,
        path: str,
        store_path: str,
        clock: Clock,
        wake: Callable[[], None],
        search: WriterSearch | None = None,
    ) -> None:
        self.lost = False
        self.problem = ""
        self._path = path
        self._store_path = store_path
        self._clock = clock
        self._wake = wake
        self._search = search
        self._started = clock.monotonic()
        self._identity = _identity(path)
        self._lock = threading.Lock()
        self._folders: dict[str, bool] = {}
        self._has_woken = False  # since the last `take`
        self._warnings = _WarningListener(path, self._on_warning)
        logging.getLogger("watchdog").addHandler(self._warnings)
        self._observer = Observer()
        # The reader thread can die while the observer's own is_alive() stays true.
        self._threads = self._start_observer()

    def take(self) -> dict[str, bool]:
        """The folders with events since the last call, and whether any was about a checkpoint."""
        with self._lock:
            taken = self._folders
            self._folders = {}
            self._has_woken = False
        return taken

    @property
    def needs_restart(self) -> bool:
        """Whether new hints might see what these can't."""
        if self.problem and self._clock.monotonic() - self._started > _RETRY_SECONDS:
            return True  # The watch table may have room again.
        if _identity(self._path) != self._identity:
            return True  # The directory was replaced, renamed or mounted over.
        return not all(thread.is_alive() for thread in self._threads)

    def stop(self) -> None:
        logging.getLogger("watchdog").removeHandler(self._warnings)
        with suppress(OSError, RuntimeError):
            self._observer.stop()

    def dispatch(self, event: events.FileSystemEvent) -> None:
        """Take one event from the observer."""
        try:
            self._note(event)
        except Exception:  # An error here would end all events, without a word.
            self._note_loss()

    def _start_observer(self) -> set[threading.Thread]:
        """Returns the threads that it has started."""
        threads_before = _threads_of_watchdog()
        try:
            self._observer.schedule(self, self._path, recursive=True, event_filter=_KINDS)
            self._observer.start()
        except OSError as error:
            self.problem = error.strerror or str(error)
        except RecursionError:
            self.problem = "it is nested too deeply"
        else:
            return _threads_of_watchdog() - threads_before
        return set()

    def _note(self, event: events.FileSystemEvent) -> None:
        if isinstance(event, events.EventsLostEvent) or len(self._folders) > MAX_HINTS:
            self._note_loss()
            return
        self._tell_search(event)
        for path in (event.src_path, event.dest_path):
            self._note_path(os.fsdecode(path), event)

    def _tell_search(self, event: events.FileSystemEvent) -> None:
        path = os.fsdecode(event.src_path)
        if self._search is None or is_within(path, self._store_path):
            return
        if isinstance(event, events.FileCreatedEvent):
            self._search.note_created(path)
        elif isinstance(event, events.DirCreatedEvent):
            self._search.note_folder(path, self._clock.now())

    def _note_path(self, path: str, event: events.FileSystemEvent) -> None:
        folder, name = os.path.split(path)
        if not path or is_own(name) or is_within(path, self._store_path):
            return
        if isinstance(event, events.FileMovedEvent) and is_tensor_name(name):
            _make_durable(path)
        can_wait = isinstance(event, events.FileClosedEvent) and roles.is_log(name)
        is_checkpoint = checkpoint_names.is_checkpoint_file(name) and not roles.is_log(name)
        with self._lock:
            self._folders[folder] = is_checkpoint or self._folders.get(folder, False)
            must_wake = not (can_wait or self._has_woken)
            self._has_woken |= must_wake
        if must_wake:
            self._wake()

    def _on_warning(self, record: logging.LogRecord) -> None:
        """With a full watch table, watchdog only logs that, and stays blind to the new directory.

        It also logs an overflow of its queue, but gets over that by itself.
        """
        if str(record.msg).startswith(_LASTING_TROUBLES):
            self.problem = record.getMessage()
        self._note_loss()

    def _note_loss(self) -> None:
        self.lost = True
        self._wake()


def _threads_of_watchdog() -> set[threading.Thread]:
    return {thread for thread in threading.enumerate() if isinstance(thread, BaseThread)}


def _identity(path: str) -> tuple[int, int] | None:
    """The device and inode numbers of a directory, or None if it is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _make_durable(path: str) -> None:
    """Sync a tensor file that was renamed into place.

    Dataset writers sync the row but not its tensors, which a power cut would leave empty.
    """
    with suppress(OSError, InputError):
        fd, _ = disk.open_regular(path)
        try:
            disk.sync(fd)
        finally:
            os.close(fd)
        disk.sync_path(os.path.dirname(path))
