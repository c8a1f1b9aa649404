"""When the agent attempts a snapshot.

An attempt walks the whole run, so this goes by the listing of the one directory that has changed.
A checkpoint is stored at once, and what follows it closely after a short quiet. All else waits for
`snapshot_every`.
"""

import math
import os
import stat
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from runstow.store.repository import checkpoint_names
from runstow.store.system.clock import Clock
from runstow.watcher.layouts import roles
from runstow.watcher.recovery.directory import Context, RunDirectory
from runstow.watcher.recovery.outcomes import Outcome
from runstow.watcher.recovery.runs import Run
from runstow.watcher.recovery.snapshots.taking import Attempt, News, Taker
from runstow.watcher.settings import Watch

_QUIET_SECONDS = 2
_MAX_WAIT_FOR_QUIET_SECONDS = 60
# A job writes a checkpoint's companions, such as samples and scores, within this long of it.
_COMPANION_SECONDS = 10
_FIRST_BACKOFF_SECONDS = 2
_LONGEST_BACKOFF_SECONDS = 300
_LONGEST_PAUSE_SECONDS = 10
# Attempts that find nothing may take this share of one core.
_FRUITLESS_SHARE = 0.05
_NEVER = math.inf


class _Seen(NamedTuple):
    """A directory, as it was last listed."""

    run_path: str
    fingerprint: str
    newest_ctime_ns: int
    file_count: int
    folders: int  # a hash of their paths
    is_stored: bool


@dataclass(slots=True)
class _RunState:
    """One run. Times are on the monotonic clock."""

    taken_at: float
    checkpoint_at: float = -_NEVER  # when the last snapshot with a new checkpoint was taken
    changed_at: float = -_NEVER  # the last change to anything but a log
    pending_since: float = _NEVER
    not_before: float = -_NEVER
    paused_until: float = -_NEVER  # after an attempt that found nothing
    has_untried_checkpoint: bool = False  # one has changed since the last attempt
    backoff_seconds: float = _FIRST_BACKOFF_SECONDS
    # What an attempt must look for before `snapshot_every` is over, and when.
    urgent: dict[News, float] = field(default_factory=dict)
    lull_at: float = -_NEVER
    busy_directory: str = ""  # where the job has last written large files
    troubles: list[Outcome] = field(default_factory=list)
    troubled_directory: str = ""


class SnapshotTimer:
    """Times the snapshots of one watch.

    The copiers call `take_if_due`, one at a time for each run, and the looker calls the rest.
    """

    def __init__(self, clock: Clock, watch: Watch) -> None:
        self._clock = clock
        self._watch = watch
        self._quiet_seconds = min(_QUIET_SECONDS, watch.stall_after)
        self._seen: dict[str, _Seen] = {}
        self._runs: dict[str, _RunState] = {}

    def is_pending(self, directory: RunDirectory) -> bool:
        """Whether the directory may have something that no snapshot has."""
        seen = self._seen.get(directory.path)
        if seen is None:
            return any(folder.files or folder.others for folder in directory.view.folders)
        return not seen.is_stored or seen.fingerprint != directory.fingerprint

    def forget(self, path: str) -> None:
        """A directory has gone, and the rest of its run may be about to."""
        seen = self._seen.pop(path, None)
        self._runs.pop(path, None)
        state = self._runs.get(seen.run_path) if seen else None
        if state:
            state.changed_at = self._clock.monotonic()

    def note_job_end(self, run_path: str) -> None:
        """What the job has left need not wait for `snapshot_every`."""
        self._runs.setdefault(run_path, _RunState(taken_at=-_NEVER)).taken_at = -_NEVER

    def take_if_due(self, directory: RunDirectory, until_lull: float) -> list[Outcome]:
        """The outcomes for this directory, one of which may ask for another look."""
        if not self.is_pending(directory):
            return []
        run = directory.context.runs.around(directory.path)
        state = self._runs.get(run.path) or self._add(directory.context, run)
        self._note_changes(state, run, directory)
        until_lull = self._until_lull_of_run(state, directory, until_lull)
        outcomes = []
        wanted, seconds = self._next(state)
        if seconds <= 0 and not until_lull:
            directory.memo.save()  # so that the walk checks no file a second time
            outcomes = self._attempt(state, run, directory, wanted)
            _, seconds = self._next(state)
        if state.troubled_directory == directory.path:
            outcomes += state.troubles
        if self.is_pending(directory):
            outcomes.append(Outcome.deferred(directory.path, max(seconds, until_lull)))
        return outcomes

    def is_checkpoint_paused(self, directory: RunDirectory) -> bool:
        """After `take_if_due`: whether only a pause puts off a new checkpoint's snapshot."""
        seen = self._seen.get(directory.path)
        state = self._runs.get(seen.run_path) if seen and not seen.is_stored else None
        if state is None or not state.has_untried_checkpoint:
            return False
        return state.not_before <= self._clock.monotonic() < state.paused_until

    def _until_lull_of_run(
        self, state: _RunState, directory: RunDirectory, seconds: float
    ) -> float:
        """A snapshot for one directory copies the large files of the others too."""
        now = self._clock.monotonic()
        if seconds or state.busy_directory == directory.path:
            state.busy_directory = directory.path
            state.lull_at = now + seconds
        return max(0, state.lull_at - now)

    def _add(self, context: Context, run: Run) -> _RunState:
        state = _RunState(taken_at=-_NEVER)
        repository = context.repository
        newest = next(repository.open().snapshots(run.name), None) if repository.exists() else None
        if newest and newest.source == run.path:
            state.taken_at = self._monotonic_time_of(newest.move.time.timestamp())
        self._runs[run.path] = state
        return state

    def _monotonic_time_of(self, moment: float) -> float:
        """A time that lies ahead, by another clock, counts as now."""
        return self._clock.monotonic() - max(0, self._clock.now() - moment)

    def _note_changes(self, state: _RunState, run: Run, directory: RunDirectory) -> None:
        now = self._clock.monotonic()
        state.pending_since = min(state.pending_since, now)
        before = self._seen.get(directory.path)
        if before and before.fingerprint == directory.fingerprint and before.run_path == run.path:
            return
        seen = _seen_of(directory, run, is_stored=False)
        self._seen[directory.path] = seen
        # A renamed folder keeps its files' ctimes, and a clock that was set back gives older ones.
        since_ns = 0
        if before and _has_same_folders(before, seen, directory):
            was_set_back = before.newest_ctime_ns / 1e9 > self._clock.now()
            since_ns = 0 if was_set_back else before.newest_ctime_ns
        changed = _changed_other_than_logs(directory, since_ns)

        if before and seen.file_count < before.file_count:
            state.changed_at = now
        if not changed:
            return
        changed_at = self._monotonic_time_of(max(status.st_ctime for status in changed.values()))
        state.changed_at = max(state.changed_at, changed_at)
        if _has_checkpoint_or_pointer(run, changed):
            state.has_untried_checkpoint = True
            state.urgent["checkpoint"] = now
        if changed_at <= state.checkpoint_at + _COMPANION_SECONDS:
            state.urgent["files"] = changed_at + self._quiet_seconds

    def _next(self, state: _RunState) -> tuple[News, float]:
        """What the next attempt looks for, and in how many seconds it is due."""
        every = self._watch.snapshot_every
        regular_at = max(state.taken_at + every, state.pending_since)
        # A copy or an `rm -rf` should end first, but a run that never rests has snapshots too.
        latest_at = regular_at + min(_MAX_WAIT_FOR_QUIET_SECONDS, every)
        quiet_at = min(state.changed_at + self._quiet_seconds, latest_at)
        times: dict[News, float] = {"anything": max(regular_at, quiet_at)}
        times |= state.urgent
        now = self._clock.monotonic()
        due = max(state.not_before, state.paused_until, min(times.values()))
        in_order: tuple[News, ...] = ("anything", "files", "checkpoint")
        wanted = next(news for news in in_order if times.get(news, _NEVER) <= max(now, due))
        return wanted, due - now

    def _attempt(
        self, state: _RunState, run: Run, directory: RunDirectory, wanted: News
    ) -> list[Outcome]:
        started_cpu = time.thread_time()
        attempt = Taker(directory.context, run).take(wanted)
        now = self._clock.monotonic()
        self._note_attempt(state, attempt, wanted, now)
        if not attempt.was_taken:
            pause_seconds = (time.thread_time() - started_cpu) / _FRUITLESS_SHARE
            state.paused_until = now + min(pause_seconds, _LONGEST_PAUSE_SECONDS)
        walked = attempt.walk.directories if attempt.walk else []
        if attempt.is_settled and all(each.path != directory.path for each in walked):
            walked = [*walked, directory]
        for each in walked:
            self._seen[each.path] = _seen_of(each, run, is_stored=attempt.is_settled)

        state.troubles = [outcome for outcome in attempt.outcomes if outcome.is_left]
        state.troubled_directory = directory.path
        return [outcome for outcome in attempt.outcomes if not outcome.is_left]

    def _note_attempt(self, state: _RunState, attempt: Attempt, wanted: News, now: float) -> None:
        state.has_untried_checkpoint = False
        if attempt.was_taken:
            state.taken_at = now
        if attempt.has_new_checkpoint:
            state.checkpoint_at = now
        if any(outcome.failed for outcome in attempt.outcomes):
            state.not_before = now + state.backoff_seconds
            state.backoff_seconds = min(2 * state.backoff_seconds, _LONGEST_BACKOFF_SECONDS)
            return
        state.backoff_seconds = _FIRST_BACKOFF_SECONDS
        if attempt.retry_in is not None:
            state.not_before = now + attempt.retry_in
            return

        if attempt.is_settled:
            state.pending_since = _NEVER
        if wanted == "anything" and not attempt.is_settled:
            state.taken_at = now  # A file that stays open must not cause an attempt at each look.
        if attempt.was_taken or wanted != "checkpoint":
            state.urgent.clear()
        state.urgent.pop("checkpoint", None)
        if attempt.checkpoint_in is not None:
            state.urgent["checkpoint"] = now + attempt.checkpoint_in


def _seen_of(directory: RunDirectory, run: Run, *, is_stored: bool) -> _Seen:
    view = directory.view
    newest_ns = max((status.st_ctime_ns for status in view.files.values()), default=0)
    folders = hash(tuple(folder.path for folder in view.folders))
    return _Seen(run.path, directory.fingerprint, newest_ns, len(view.files), folders, is_stored)


def _has_same_folders(before: _Seen, seen: _Seen, directory: RunDirectory) -> bool:
    """A listing that has put off some folders can't tell. The next full one will."""
    if before.run_path != seen.run_path:
        return False
    return before.folders == seen.folders or bool(directory.view.unlisted)


def _changed_other_than_logs(directory: RunDirectory, since_ns: int) -> dict[str, os.stat_result]:
    changed = {}
    for folder in directory.view.folders:
        for name, status in (folder.files | folder.others).items():
            if status.st_ctime_ns >= since_ns and not (roles.is_log(name) or roles.is_temp(name)):
                changed[folder.at(name)] = status
    return changed


def _has_checkpoint_or_pointer(run: Run, changed: dict[str, os.stat_result]) -> bool:
    for path, status in changed.items():
        if stat.S_ISLNK(status.st_mode) or roles.is_pointer(os.path.basename(path)):
            return True
    paths = [path.removeprefix(run.path).lstrip("/") for path in changed]
    return bool(checkpoint_names.checkpoints_among(paths))
