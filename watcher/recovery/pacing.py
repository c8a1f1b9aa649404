"""How long to put off storing an artifact that may not be finished, or whose job is busy."""

import os

from runstow.store.repository import Member, Move
from runstow.store.system.open_files import is_open_on_this_host
from runstow.watcher.layouts import roles
from runstow.watcher.recovery.candidates import Candidate
from runstow.watcher.recovery.directory import RunDirectory

LARGE_BYTES = 8 << 20
_LULL_SECONDS = 3
# A file whose ctime is this far past its mtime was copied here, with its old time.
_COPIED_NS = 2 * 10**9
_COPY_SETTLE_SECONDS = 10
_RELIST_SECONDS = 0.1
_BUSY_SINCE = "busy since"


class Pacing:
    """The waits of one directory, in seconds from now. Zero means that there is none."""

    def __init__(self, directory: RunDirectory) -> None:
        self._files = directory.view.files
        self._listed_at = directory.listed_at
        self._memo = directory.memo
        self._watch = directory.context.watch
        self._clock = directory.context.repository.clock
        self._is_unattended = directory.context.mode.unattended

    def until_lull(self) -> float:
        """While a job writes large files, copying would take its bandwidth.

        A job that never pauses still has its artifacts stored, once in `snapshot_every`.
        """
        seconds = self.note_if_busy()
        if not seconds:
            return 0
        now = self._clock.now()
        busy_since = self._memo.recall(_BUSY_SINCE, "")
        was_set_back = now < busy_since
        if was_set_back or now - busy_since >= self._watch.snapshot_every:
            self._memo.remember(_BUSY_SINCE, "", now)
            return 0
        return seconds

    def note_if_busy(self) -> float:
        """If the job writes large files, remember since when, and return the wait for a lull."""
        if not self._is_unattended:
            return 0
        now = self._clock.now()
        large = (status for path, status in self._files.items() if _is_large_write(path, status))
        last_write = max((status.st_mtime for status in large if status.st_mtime <= now), default=0)
        seconds = last_write + min(_LULL_SECONDS, self._watch.stall_after) - now
        if seconds <= 0:
            return 0
        busy_since = self._memo.recall(_BUSY_SINCE, "") or now
        self._memo.remember(_BUSY_SINCE, "", busy_since)
        return seconds

    def until_ready(self, candidate: Candidate, last_entry: Move | None) -> float:
        if self._is_unattended:
            seconds = max(self._to_settle(candidate, last_entry), self._for_copy(candidate))
            if seconds > 0:
                return seconds
        if candidate.artifact.grows or not any(map(is_open_on_this_host, candidate.files)):
            return 0
        age = self._clock.now() - candidate.mtime_ns / 1e9
        return min(60, max(1, age))  # the longer it has been open, the less often it is looked at

    def _to_settle(self, candidate: Candidate, last_entry: Move | None) -> float:
        now = self._clock.now()
        written = candidate.mtime_ns / 1e9
        if written > now:  # by another clock, or before this one was set back
            return 0
        due = written + min(candidate.artifact.settle_seconds, self._watch.stall_after)
        if candidate.artifact.grows and last_entry:
            # After the clock was set back, entries are dated ahead of it, but new files are not.
            times = (last_entry.time.timestamp(), last_entry.record.get("mtime_ns", 0) / 1e9)
            last_stored = next((moment for moment in times if moment <= now), 0)
            next_snapshot = last_stored + self._watch.snapshot_every
            due = max(due, min(next_snapshot, written + self._watch.stall_after))
        return self._until(due)

    def _for_copy(self, candidate: Candidate) -> float:
        """A copy comes in any order, so a folder or a series may look whole before it is."""
        has_parts = candidate.is_in_series or not isinstance(candidate.artifact.plan, Member)
        if not (has_parts and any(map(_is_copied, candidate.files.values()))):
            return 0
        now = self._clock.now()
        arrivals = (status.st_ctime for status in self._files.values() if _is_copied(status))
        last_arrival = max((moment for moment in arrivals if moment <= now), default=0)
        return self._until(last_arrival + min(_COPY_SETTLE_SECONDS, self._watch.stall_after))

    def _until(self, due: float) -> float:
        """The wait for a listing that shows that nothing has changed up to `due`.

        An earlier listing can't show that, however long it has waited behind other copies.
        """
        now = self._clock.now()
        if due <= min(now, self._listed_at):
            return 0
        return max(due - now, _RELIST_SECONDS)


def _is_large_write(path: str, status: os.stat_result) -> bool:
    """A line that is added to a long log is none."""
    return status.st_size >= LARGE_BYTES and not roles.is_log(os.path.basename(path))


def _is_copied(status: os.stat_result) -> bool:
    return status.st_ctime_ns - status.st_mtime_ns > _COPIED_NS
