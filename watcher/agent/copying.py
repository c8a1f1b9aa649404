"""The hand-over between the worker that repairs directories and those that copy from them.

Visits are stored one at a time and in order, which is best for the disk. But one that has waited
for a second goes beside the others, unless that makes two large copies. So no checkpoint waits for
a far larger copy, nor for one of many small files.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from runstow.store.system.clock import Clock
from runstow.store.system.paths import is_within
from runstow.watcher.agent.directory_state import log_work_done
from runstow.watcher.recovery.outcomes import Outcome
from runstow.watcher.recovery.passes import Pass, Unstored, Visit

# Each waiting visit holds its directory's listing in memory.
MAX_WAITING = 32
# A copy that takes longer is a slow one, which nothing waits for.
_QUICK_COPY_SECONDS = 1
# A visit is small up to this size, and also beside one of which it is at most this share.
_SMALL_BYTES = 10**9
_SMALL_SHARE = 1 / 4


class _Copy(NamedTuple):
    """A visit that has artifacts to store, and the pass that it belongs to."""

    recovery: Pass
    visit: Visit
    unstored: Unstored
    folders: set[str]
    waiting_since: float  # on the monotonic clock


class Copied(NamedTuple):
    """What storing a visit has given, and what it has cost."""

    outcomes: list[Outcome]
    cpu_seconds: float


class CopyQueue:
    """The visits that wait for a copier. It lets one worker into a folder, and one copier a run.

    The copiers call `copy_next`, the loop `due`, and the looker all the rest. `on_ready` is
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
        self._under_way: dict[str, _Copy] = {}
        self._copiers_folders: dict[str, set[str]] = {}  # kept until its outcomes are collected
        self._copied: dict[str, Copied] = {}
        self._lookers_folders: set[str] = set()

    def room(self) -> int:
        """How many more visits of any size may wait."""
        return max(0, MAX_WAITING - len(self._waiting))

    def is_moving(self) -> bool:
        """Whether a copier has taken a visit just now."""
        return self._clock.monotonic() < self.quick_until

    def is_idle(self) -> bool:
        """Whether a visit would be copied at once."""
        with self._lock:
            return not (self._waiting or self._under_way)

    @contextmanager
    def reserving(self, folders: set[str]) -> Iterator[bool]:
        """Keep the copiers out of these folders. Yields False if one is in them already."""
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

    def offer(self, recovery: Pass, visit: Visit, unstored: Unstored) -> bool:
        """Queue a visit of a reserved directory, or return False if there is no room.

        It takes the place of the directory's earlier visit, so that a busy one gets its turn too.
        """
        path = visit.directory.path
        folders = {folder.path for folder in visit.directory.view.folders}
        with self._lock:
            earlier = self._waiting.get(path)
            if not (earlier or self._has_room_for(unstored)):
                return False
            since = earlier.waiting_since if earlier else self._clock.monotonic()
            self._waiting[path] = _Copy(recovery, visit, unstored, folders, since)
        return True

    def _has_room_for(self, unstored: Unstored) -> bool:
        """Large visits, which may wait for hours, take no place from small ones."""
        if unstored.size_bytes > _SMALL_BYTES:
            return self.room() > 0
        sizes = [copy.unstored.size_bytes for copy in self._waiting.values()]
        return sum(size <= _SMALL_BYTES for size in sizes) < MAX_WAITING

    def withdraw(self, path: str) -> None:
        """Drop the directory's visit, if one is waiting."""
        with self._lock:
            self._waiting.pop(path, None)

    def collect(self, top: str) -> dict[str, Copied]:
        """The copies that have ended, for the directories at or below `top`."""
        collected = {}
        with self._lock:
            for path in list(self._copied):
                if is_within(path, top):
                    collected[path] = self._copied.pop(path)
                    del self._copiers_folders[path]
        return collected

    def due(self) -> float:
        """The monotonic time from which `copy_next` has a visit to take, or infinity."""
        with self._lock:
            return min(map(self._due_of, self._waiting.values()), default=math.inf)

    def copy_next(self) -> None:
        """Store the artifacts of a visit that is due, and report on its directory."""
        copy = self._take_next()
        if copy is None:
            return
        visit = copy.visit
        started_cpu = time.thread_time()
        number_from_repair = len(visit.outcomes)
        path = visit.directory.path
        try:
            copy.recovery.store(visit)
        finally:
            # What was stored before a stop gets its line too.
            outcomes = visit.outcomes[number_from_repair:]
            log_work_done(outcomes)
        copy.recovery.report(visit)
        with self._lock:
            del self._under_way[path]
            self._copied[path] = Copied(outcomes, time.thread_time() - started_cpu)
        self._on_copied({outcome.ref for outcome in visit.outcomes if outcome.ref})

    def _take_next(self) -> _Copy | None:
        now = self._clock.monotonic()
        with self._lock:
            ready = [copy for copy in self._waiting.values() if self._due_of(copy) <= now]
            if not ready:
                return None
            copy = self._first_among(ready)
            path = copy.visit.directory.path
            self._under_way[path] = self._waiting.pop(path)
            self._copiers_folders[path] = copy.folders
            self.quick_until = now + _QUICK_COPY_SECONDS
            return copy

    def _first_among(self, ready: list[_Copy]) -> _Copy:
        """One copier keeps to the order, so that every visit gets its turn. The rest go by size."""
        oldest = ready[0]
        if all(oldest.waiting_since < other.waiting_since for other in self._under_way.values()):
            return oldest
        return min(ready, key=lambda copy: copy.unstored.size_bytes)

    def _due_of(self, copy: _Copy) -> float:
        if not self._lookers_folders.isdisjoint(copy.folders):
            return math.inf
        if not self._under_way:
            return copy.waiting_since
        if all(_may_go_beside(copy, other) for other in self._under_way.values()):
            return copy.waiting_since + _QUICK_COPY_SECONDS
        return math.inf


def _may_go_beside(copy: _Copy, other: _Copy) -> bool:
    """Two large copies would slow each other, and might together fill a disk that holds either."""
    # A directory may have become a part of another since it was queued.
    if copy.unstored.run_path == other.unstored.run_path or copy.folders & other.folders:
        return False
    smaller_bytes, larger_bytes = sorted((copy.unstored.size_bytes, other.unstored.size_bytes))
    return smaller_bytes <= max(_SMALL_BYTES, _SMALL_SHARE * larger_bytes)
