"""When to search for the writers of a watch's files, and how much of a core that may take."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable

from runstow.store.system.clock import Clock
from runstow.store.system.open_files import is_being_written
from runstow.watcher.agent import sightings
from runstow.watcher.agent.selector import Selector
from runstow.watcher.agent.sightings import Sighting
from runstow.watcher.agent.write_alarms import WriteAlarms

_MAX_NEWS = 1000
_SET_ALARM_AGAIN_SECONDS = 0.05
# A survey of all open files follows each change, within this share of one core.
_SURVEY_SHARE = 0.005
_LEAST_SECONDS_BETWEEN_SURVEYS = 0.5
_SURVEY_EVERY_SECONDS = 60
# Searching for a file's writer may take this share, and this many seconds at a stretch.
_SEARCH_SHARE = 0.01
_SEARCH_BURST_SECONDS = 0.5


class WriterSearch:
    """Hears of writes, and finds who made them. Any thread may call the `note_` methods.

    Times are on the monotonic clock.
    """

    def __init__(self, clock: Clock, selector: Selector, is_watched: Callable[[str], bool]) -> None:
        self._clock = clock
        self._selector = selector
        self._is_watched = is_watched
        self._written: deque[str] = deque(maxlen=_MAX_NEWS)
        self._folders: deque[tuple[str, float]] = deque()
        self._alarms = WriteAlarms()
        self._alarms_to_set: deque[tuple[float, str]] = deque()
        self._search_not_before = -math.inf
        self._surveyed_at = -math.inf
        self._survey_not_before = 0.0
        self._has_changes = False  # since the last survey
        selector.register(self._alarms.fileno(), self._take_alarms)

    def note_created(self, path: str) -> None:
        self._written.append(path)
        self._selector.wake()

    def note_folder(self, folder: str, written: float) -> None:
        """Listen for writes in a folder. `written` is its last, in seconds since 1970."""
        self._folders.append((folder, written))
        self._has_changes = True
        self._selector.wake()

    @property
    def due(self) -> float:
        """When `set_alarms` or `survey_if_due` has work."""
        alarm_due = self._alarms_to_set[0][0] if self._alarms_to_set else math.inf
        return min(alarm_due, self._survey_due())

    def take_written(self) -> list[str]:
        """The watched files that were written since the last call, the latest first."""
        written = dict.fromkeys(self._written.popleft() for _ in range(len(self._written)))
        return [path for path in reversed(written) if self._is_watched(path)]

    def writers_of(self, paths: Iterable[str], likely_pids: list[int]) -> list[Sighting]:
        # A lease tells in microseconds whether a search could find anyone.
        unclaimed = set(filter(is_being_written, paths))
        found = list(sightings.writers_of(unclaimed, likely_pids))
        unclaimed -= {sighting.path for sighting in found}
        now = self._clock.monotonic()
        if not unclaimed or now < self._search_not_before:
            return found
        started_cpu = time.thread_time()
        found += sightings.writers_of(unclaimed, sightings.youngest_first())
        pause_seconds = (time.thread_time() - started_cpu) / _SEARCH_SHARE
        earliest = now - _SEARCH_BURST_SECONDS / _SEARCH_SHARE
        self._search_not_before = max(self._search_not_before, earliest) + pause_seconds
        return found

    def set_alarms(self) -> None:
        while self._folders:
            self._alarms.set(*self._folders.popleft())
        now = self._clock.monotonic()
        while self._alarms_to_set and self._alarms_to_set[0][0] <= now:
            _, folder = self._alarms_to_set.popleft()
            self._alarms.set(folder, self._clock.now())

    def survey_if_due(self) -> list[Sighting]:
        """Find the jobs that keep a file open, but were not heard writing to it."""
        now = self._clock.monotonic()
        if now < self._survey_due():
            return []
        self._has_changes = False
        started_cpu = time.thread_time()
        found = list(sightings.all_writers(self._is_watched))
        pause_seconds = (time.thread_time() - started_cpu) / _SURVEY_SHARE
        self._surveyed_at = now
        self._survey_not_before = now + max(_LEAST_SECONDS_BETWEEN_SURVEYS, pause_seconds)
        return found

    def close(self) -> None:
        self._selector.unregister(self._alarms.fileno())
        self._alarms.close()

    def _survey_due(self) -> float:
        if self._has_changes:
            return self._survey_not_before
        return max(self._survey_not_before, self._surveyed_at + _SURVEY_EVERY_SECONDS)

    def _take_alarms(self) -> None:
        due = self._clock.monotonic() + _SET_ALARM_AGAIN_SECONDS
        for path in self._alarms.take():
            self._written.append(path)
            self._alarms_to_set.append((due, os.path.dirname(path)))
