"""The hand-over between the worker that repairs directories and the one that copies from them."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from runstow.store.system.clock import Clock
from runstow.store.system.paths import is_within
from runstow.watcher.agent.directory_state import log_work_done
from runstow.watcher.recovery.outcomes import Outcome
from runstow.watcher.recovery.passes import Pass, Visit

# Each waiting visit holds its directory's listing in memory.
MAX_WAITING = 32
# A copy that takes longer is a slow one, which nothing waits for.
_QUICK_COPY_SECONDS = 1


class _Copy(NamedTuple):
    """A visit that has artifacts to store, and the pass that it belongs to."""

    recovery: Pass
    visit: Visit


class Copied(NamedTuple):
    """What storing a visit has given, and what it has cost."""

    outcomes: list[Outcome]
    cpu_seconds: float


class CopyQueue:
    """The visits that wait for the copier, in order. It keeps the two workers out of one folder.

    The copier calls `copy_next`, the loop `has_ready`, and the looker all the rest. `on_ready` is
    called when there may be a visit to take, and `on_copied` after each, with the refs it moved.
    """

    def __init__(
        self, clock: Clock, *, on_ready: Callable[[], None], on_copied: Callable[[set[str]], None]
    ) -> None:
        # The monotonic time until which the latest copy counts as a quick one.
        self.quick_until = 0.0
        self._clock = clock
        self._on_ready = on_ready
        self._on_copied = on_copied
        self._lock = threading.Lock()
        # Each of these is by the path of the directory.
        self._waiting: dict[str, _Copy] = {}
        self._copiers_folders: dict[str, set[str]] = {}  # kept until its outcomes are collected
        self._copied: dict[str, Copied] = {}
        self._lookers_folders: set[str] = set()

    def room(self) -> int:
        """How many more visits may wait."""
        return MAX_WAITING - len(self._waiting)

    def is_moving(self) -> bool:
        """Whether the copier has taken a visit just now."""
        return self._clock.monotonic() < self.quick_until

    def is_idle(self) -> bool:
        """Whether a visit would be copied at once."""
        with self._lock:
            return not self._waiting and len(self._copiers_folders) == len(self._copied)

    @contextmanager
    def reserving(self, folders: set[str]) -> Iterator[bool]:
        """Keep the copier out of these folders. Yields False if it is in one of them already."""
        with self._lock:
            is_free = all(map(folders.isdisjoint, self._copiers_folders.values()))
            self._lookers_folders = folders
        try:
            yield is_free
        finally:
            with self._lock:
                self._lookers_folders = set()
            if self._waiting:
                self._on_ready()

    def offer(self, recovery: Pass, visit: Visit) -> bool:
        """Queue a visit of a reserved directory, or return False if there is no room.

        It takes the place of the directory's earlier visit, so that a busy one gets its turn too.
        """
        path = visit.directory.path
        with self._lock:
            if path not in self._waiting and not self.room():
                return False
            self._waiting[path] = _Copy(recovery, visit)
        return True

    def withdraw(self, path: str) -> None:
        """Drop the directory's visit, if one is waiting."""
        with self._lock:
            self._waiting.pop(path, None)

    def collect(self, top: str) -> dict[str, Copied]:
        """The outcomes of the copies that have ended, for the directories at or below `top`."""
        collected = {}
        with self._lock:
            for path in list(self._copied):
                if is_within(path, top):
                    collected[path] = self._copied.pop(path)
                    del self._copiers_folders[path]
        return collected

    def has_ready(self) -> bool:
        with self._lock:
            return self._first_ready() is not None

    def copy_next(self) -> None:
        """Store the artifacts of the first visit that is ready, and report on its directory."""
        with self._lock:
            path = self._first_ready()
            if path is None:
                return
            recovery, visit = self._waiting.pop(path)
            self._copiers_folders[path] = _folders_of(visit)
            self.quick_until = self._clock.monotonic() + _QUICK_COPY_SECONDS
        started_cpu = time.thread_time()
        number_from_repair = len(visit.outcomes)
        try:
            recovery.store(visit)
        finally:
            # What was stored before a stop gets its line too.
            outcomes = visit.outcomes[number_from_repair:]
            log_work_done(outcomes)
        recovery.report(visit)
        with self._lock:
            self._copied[path] = Copied(outcomes, time.thread_time() - started_cpu)
        self._on_copied({outcome.ref for outcome in visit.outcomes if outcome.ref})

    def _first_ready(self) -> str | None:
        for path, copy in self._waiting.items():
            if self._lookers_folders.isdisjoint(_folders_of(copy.visit)):
                return path
        return None


def _folders_of(visit: Visit) -> set[str]:
    return {folder.path for folder in visit.directory.view.folders}
