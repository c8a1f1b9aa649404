"""One watch under an agent: which directories to look at, and when."""

import dataclasses
import itertools
import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator

from runstow.store.repository import Repository
from runstow.store.system.paths import is_within, upwards
from runstow.watcher.agent.agenda import Agenda
from runstow.watcher.agent.copying import CopyQueue
from runstow.watcher.agent.directory_state import BUSY_SHARE, DirectoryState, log_work_done
from runstow.watcher.agent.events import Hints
from runstow.watcher.agent.notifier import Notifier
from runstow.watcher.agent.writer_search import WriterSearch
from runstow.watcher.recovery.directory import RunDirectory
from runstow.watcher.recovery.outcomes import Outcome
from runstow.watcher.recovery.pacing import LARGE_BYTES
from runstow.watcher.recovery.passes import Pass, Unstored, Visit
from runstow.watcher.recovery.quiet import QuietTimer
from runstow.watcher.recovery.snapshots.timer import SnapshotTimer
from runstow.watcher.settings import Mode, Watch

log = logging.getLogger("runstow")

# Scans that find nothing may take this share of one core.
_IDLE_SHARE = 0.005
_LEAST_SECONDS_BETWEEN_SCANS = 1
# A walk pauses after this long, so that a large tree doesn't hold up the other directories.
_SLICE_SECONDS = 0.1
_RETRY_WHILE_COPYING_SECONDS = 1
# No event says that the watch's own directory was replaced or mounted over. It takes one stat.
# Writes to logs wait for that step too.
_CHECK_EVENTS_SECONDS = 2

# A walk through a tree. It deals with one directory at each step, and can be paused between them.
_Walk = Iterator[None]


class Scheduler:
    """Scans a watch, repairs its directories, and queues those that have something to store.

    One thread calls `step`. Any may call `note_job_end`, and read `problem` and `last_scan`.
    `wake` is called, on another thread, when a step is needed sooner than the last one said.
    """

    def __init__(
        self,
        repository: Repository,
        watch: Watch,
        mode: Mode,
        scan_every: float,
        copies: CopyQueue,
        wake: Callable[[], None],
        notifier: Notifier,
        search: WriterSearch | None = None,
    ) -> None:
        self.watch = watch
        self.problem = ""
        # In seconds since 1970. The first scan counts once all that it found has been stored.
        self.last_scan: float | None = None
        self._repository = repository
        self._clock = repository.clock
        self._mode = mode
        self._copies = copies
        self._wake = wake
        self._notifier = notifier
        self._search = search
        self._ended_runs: deque[str] = deque()
        self._timer = QuietTimer(self._clock)
        self._snapshot_timer = SnapshotTimer(self._clock, watch)
        self._hints = self._new_hints()

        self._known: dict[str, DirectoryState] = {}
        self._agenda = Agenda()  # their `next_listing`; see `_schedule`
        self._paused_walks: dict[str, _Walk] = {}  # by where they started
        # The directories that have something to store. The backlog has, in order, those of them
        # that found the queue full. Their listings were dropped, so they need another look.
        self._unstored: set[str] = set()
        self._backlog: dict[str, None] = {}

        self._scan_every = min(scan_every, max(1, watch.stall_after))
        self._scan: _Walk | None = None
        self._seen_during_scan: set[str] = set()
        self._next_scan = 0.0
        self._scan_not_before = 0.0
        self._scan_ended: float | None = None
        self._unstored_of_first_scan: set[str] = set()

    def stop(self) -> None:
        self._hints.stop()

    def note_job_end(self, run_path: str) -> None:
        if is_within(run_path, self.watch.path):
            self._ended_runs.append(run_path)
            self._wake()

    def step(self) -> float:
        """Do what is due, and return the monotonic time at which to call again."""
        self._check_events()
        self._take_hints()
        self._take_job_ends()
        self._collect_copies()
        self._visit_backlog()
        self._visit_due_directories()
        self._go_on_scanning()
        if not self._unstored_of_first_scan:
            self.last_scan = self._scan_ended
        now = self._clock.monotonic()
        if self._paused_walks or (self._backlog and self._copies.room()):
            return now
        if self._scan and not self._scan_waits_for_copier():
            return now
        scan_due = self._copies.quick_until if self._scan else self._next_scan
        return min(now + _CHECK_EVENTS_SECONDS, scan_due, self._agenda.earliest())

    def _schedule(self, path: str) -> None:
        """This must follow each change to the times of a directory's state."""
        state = self._known.get(path)
        self._agenda.put(path, state.next_listing if state else math.inf)

    def _hint(self, path: str) -> None:
        if path in self._known:
            self._known[path].is_hinted = True
            self._schedule(path)

    def _new_hints(self) -> Hints:
        return Hints(self.watch.path, self._repository.path, self._clock, self._wake, self._search)

    def _check_events(self) -> None:
        """Restart the events if that may help, and scan soon if some were missed."""
        if self._clock.monotonic() >= self._scan_not_before and self._hints.needs_restart:
            self._hints.stop()
            self._hints = self._new_hints()
            self._hints.lost = True
        # A scan that is under way may be past the place, so the loss is left for the next one.
        if self._hints.lost and not self._scan:
            self._hints.lost = False
            self._next_scan = min(self._next_scan, self._scan_not_before)
        problem = self._find_problem()
        if problem != self.problem:
            self.problem = problem
            log.warning("%s: %s", self.watch.path, problem or "it is watched again")

    def _find_problem(self) -> str:
        if not os.path.isdir(self.watch.path):
            return "it is missing"
        if self._hints.problem:
            return f"events are incomplete, so it is only scanned: {self._hints.problem}"
        return ""

    def _take_hints(self) -> None:
        """Mark the nearest known directory at or above each folder that had an event."""
        for folder, has_checkpoint in self._hints.take().items():
            while folder not in self._known and is_within(os.path.dirname(folder), self.watch.path):
                folder = os.path.dirname(folder)
            if has_checkpoint and folder in self._known:
                self._known[folder].note_checkpoint()
            self._hint(folder)

    def _take_job_ends(self) -> None:
        while self._ended_runs:
            run_path = self._ended_runs.popleft()
            self._snapshot_timer.note_job_end(run_path)
            # A layout may have claimed the run as a part of a directory above it.
            around = next((path for path in upwards(run_path) if path in self._known), run_path)
            for path, state in self._known.items():
                if path == around or is_within(path, run_path):
                    state.note_job_end()
                    self._schedule(path)

    def _collect_copies(self) -> None:
        for path, copied in self._copies.collect(self.watch.path).items():
            if path in self._known:
                self._known[path].note_copy_end(copied.cpu_seconds)
                self._end_visit(path, copied.outcomes)

    def _visit_backlog(self) -> None:
        for path in list(itertools.islice(self._backlog, self._copies.room())):
            self._backlog.pop(path, None)
            if path in self._known:
                self._known[path].due = 0
                self._start_walk(path)

    def _visit_due_directories(self) -> None:
        paused = list(self._paused_walks.items())
        for path in self._agenda.take_due(self._clock.monotonic()):
            self._start_walk(path)
        for path, walk in paused:
            if self._advance(walk):
                del self._paused_walks[path]
                self._schedule(path)

    def _start_walk(self, path: str) -> None:
        if path not in self._known or path in self._paused_walks:
            return
        self._known[path].is_hinted = False
        walk = self._walk_from(path)
        if not self._advance(walk):
            self._paused_walks[path] = walk

    def _go_on_scanning(self) -> None:
        if not self._scan and self._clock.monotonic() >= self._next_scan:
            self._scan = self._walk_everything()
        if not self._scan or self._scan_waits_for_copier():
            return
        if self._advance(self._scan):
            self._scan = None

    def _scan_waits_for_copier(self) -> bool:
        """Whether the queue is full but will soon have room.

        A scan that ran ahead would have to look at each directory twice. It does behind a slow
        copy, because repairs must not wait for that.
        """
        return not self._copies.room() and self._copies.is_moving()

    def _advance(self, walk: _Walk) -> bool:
        """Go on with a walk for one slice of time, and return whether it has ended."""
        deadline = self._clock.monotonic() + _SLICE_SECONDS
        for _ in walk:
            if self._clock.monotonic() >= deadline:
                return False
            if walk is self._scan and self._scan_waits_for_copier():
                return False
        return True

    def _walk_from(self, start: str) -> _Walk:
        """Visit a directory, and those below it that are new."""
        is_still_a_run = False
        if os.path.isdir(start) and os.path.realpath(start) == start:
            recovery = self._new_pass()
            listings = recovery.directories(start, lambda path: path not in self._known)
            for found, cpu_seconds in _with_cpu_seconds(listings):
                is_still_a_run = True
                self._visit(recovery, found, cpu_seconds)
                yield
        if not is_still_a_run:
            self._forget(start)

    def _walk_everything(self) -> _Walk:
        """The scan: visit every directory, and forget those that have gone."""
        self._seen_during_scan = set()
        cost_seconds = 0.0
        recovery = self._new_pass()
        for found, cpu_seconds in _with_cpu_seconds(recovery.directories(self.watch.path)):
            cost_seconds += cpu_seconds
            # During a pause another walk may have visited it, with a listing that is no older.
            if found.path not in self._seen_during_scan:
                self._visit(recovery, found, cpu_seconds)
            yield
        for path in self._known.keys() - self._seen_during_scan:
            self._forget(path)
        if self._scan_ended is None:
            self._unstored_of_first_scan = set(self._unstored)
        self._scan_ended = self._clock.now()
        now = self._clock.monotonic()
        self._next_scan = now + max(self._scan_every, cost_seconds / _IDLE_SHARE)
        self._scan_not_before = now + max(_LEAST_SECONDS_BETWEEN_SCANS, cost_seconds / BUSY_SHARE)

    def _new_pass(self) -> Pass:
        return Pass(
            self._repository,
            self.watch,
            self._mode,
            timer=self._timer,
            snapshot_timer=self._snapshot_timer,
        )

    def _visit(self, recovery: Pass, found: RunDirectory | Outcome, cpu_seconds: float) -> None:
        """Deal with a directory, or with its error. Listing it took `cpu_seconds`."""
        started_cpu = time.thread_time()
        self._seen_during_scan.add(found.path)
        state = self._known.get(found.path) or self._add(found.path)
        if isinstance(found, Outcome):
            state.note_repair([found], self._clock.monotonic())
            self._end_visit(found.path, [])
        elif found.fingerprint != state.fingerprint or state.is_due(self._clock.monotonic()):
            self._tend_unless_copying(recovery, found, state)
        look_seconds = time.thread_time() - started_cpu
        state.pause_after_look(cpu_seconds, look_seconds, self._clock.monotonic())
        self._schedule(found.path)

    def _add(self, path: str) -> DirectoryState:
        # What a new directory holds may make it part of its parent's run.
        if self._scan_ended is not None:
            self._hint(os.path.dirname(path))
        self._known[path] = DirectoryState(path)
        return self._known[path]

    def _tend_unless_copying(
        self, recovery: Pass, directory: RunDirectory, state: DirectoryState
    ) -> None:
        folders = {folder.path for folder in directory.view.folders}
        with self._copies.reserving(folders) as is_free:
            if not is_free:
                state.put_off(self._clock.monotonic() + _RETRY_WHILE_COPYING_SECONDS)
                return
            for claimed in folders - {directory.path}:
                self._forget(claimed)
            self._tend(recovery, directory, state)

    def _tend(self, recovery: Pass, directory: RunDirectory, state: DirectoryState) -> None:
        """Repair a directory, and leave what it has to store to the copier."""
        state.fingerprint = directory.fingerprint
        self._listen_for_writes(directory)
        visit = recovery.repair(directory)
        state.note_repair(visit.outcomes, self._clock.monotonic())
        log_work_done(visit.outcomes)
        self._notifier.note_repairs(self.watch, directory.path, visit.outcomes)
        self._notifier.note_findings(self.watch, directory.path, state.troubles)
        unstored = recovery.unstored_of(visit)
        if unstored:
            self._hand_over(recovery, visit, unstored, state)
        else:
            recovery.report(visit)
            self._end_visit(directory.path, [])

    def _listen_for_writes(self, directory: RunDirectory) -> None:
        for folder in directory.view.folders:
            if self._search and folder.files:
                written = max(status.st_ctime for status in folder.files.values())
                self._search.note_folder(folder.path, written)

    def _hand_over(
        self, recovery: Pass, visit: Visit, unstored: Unstored, state: DirectoryState
    ) -> None:
        path = visit.directory.path
        has_repaired = any(outcome.state == "repaired" for outcome in visit.outcomes)
        # One report is enough for a small visit, and for any while `status` is still incomplete.
        is_quick = unstored.size_bytes < LARGE_BYTES or self._scan_ended is None
        can_wait = is_quick and self._copies.is_moving() and not visit.outcomes
        if has_repaired or not (can_wait or self._copies.is_idle()):
            # `status` need not wait for the copy. What could not be stored last time still stands.
            outcomes = [*visit.outcomes, *state.storing.troubles]
            recovery.report(dataclasses.replace(visit, outcomes=outcomes))
        self._unstored.add(path)
        if self._copies.offer(recovery, visit, unstored):
            self._backlog.pop(path, None)
        else:
            self._backlog[path] = None

    def _end_visit(self, path: str, outcomes_of_storing: list[Outcome]) -> None:
        self._known[path].note_storing(outcomes_of_storing, self._clock.monotonic())
        self._notifier.note_findings(self.watch, path, self._known[path].troubles)
        self._store_nothing_more(path)
        self._schedule(path)

    def _forget(self, path: str) -> None:
        if self._known.pop(path, None):
            self._snapshot_timer.forget(path)
            self._notifier.forget(path)
            self._store_nothing_more(path)
            self._schedule(path)

    def _store_nothing_more(self, path: str) -> None:
        self._copies.withdraw(path)
        self._backlog.pop(path, None)
        self._unstored.discard(path)
        self._unstored_of_first_scan.discard(path)


def _with_cpu_seconds(
    listings: Iterator[RunDirectory | Outcome],
) -> Iterator[tuple[RunDirectory | Outcome, float]]:
    """Each listing, with the processor time that it took."""
    started = time.thread_time()
    for found in listings:
        yield found, time.thread_time() - started
        started = time.thread_time()
