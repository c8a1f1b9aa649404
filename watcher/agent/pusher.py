"""Pushing in the background, on a thread of its own: an outage must not hold up repairs."""

import logging
import queue
import threading
import time
from contextlib import suppress

from runstow.store import pushing
from runstow.store.errors import RunstowError, describe
from runstow.store.pushing import Backlog, Pushed, Question, Remote, RemoteChoice
from runstow.store.repository import Repository
from runstow.store.system import progress
from runstow.store.system.text import count, show_size

__all__ = ["Pusher", "Question", "Remote", "RemoteChoice", "push_once"]
log = logging.getLogger("runstow")

_LOOK_EVERY_SECONDS = 5
# A scan of all logs costs more as the store grows, and may take this share of a core.
_SCANNING_SHARE = 1 / 400
_LONGEST_BACKOFF_SECONDS = 60


def push_once(
    repository: Repository,
    remote: Remote,
    choice: RemoteChoice,
    backlog: Backlog,
    question: Question,
) -> Pushed | None:
    """One push, or None if it fails or the remote is changed. A lasting failure is logged once."""
    state = pushing.state(repository)
    was_failing = bool(state and state.get("error"))
    try:
        pushed = choice.push(remote, backlog, question)
    except Exception as error:
        _log_change_of_health(describe(error), was_failing=was_failing)
        return None
    if pushed is None:
        return None
    if pushed.sent.objects:
        objects = count(pushed.sent.objects, "object")
        log.info("pushed %s, %s", objects, show_size(pushed.sent.bytes))
    _log_change_of_health(pushed.problem, was_failing=was_failing)
    return pushed


def _log_change_of_health(problem: str | None, *, was_failing: bool) -> None:
    if problem and not was_failing:
        log.warning("pushing fails, and will be retried: %s", problem)
    elif was_failing and not problem:
        log.info("pushing works again")


def _backoff_seconds(failures: int) -> int:
    """One second after the first failure, and twice as long after each further one."""
    doublings = min(failures - 1, 8)
    return min(1 << doublings, _LONGEST_BACKOFF_SECONDS)


class Pusher:
    """A thread that keeps one remote up to date, until it is stopped or the remote is changed."""

    def __init__(self, repository: Repository, remote: Remote, choice: RemoteChoice) -> None:
        self._repository = repository
        self._remote = remote
        self._choice = choice
        # What each push is to confirm, besides what it sends. Any thread may set it.
        self.question = Question()
        self._scan_due = 0.0
        self._wakeup = threading.Event()
        self._must_stop = threading.Event()
        self._must_push = threading.Event()
        self._results: queue.SimpleQueue[Pushed | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def nudge(self) -> None:
        """Look for new entries now."""
        self._wakeup.set()

    def ask_for_result(self, question: Question) -> None:
        """Push even if nothing is new, to answer `question`."""
        self.question = question
        self._must_push.set()
        self._wakeup.set()

    def take_result(self) -> Pushed | None:
        """The last push that has ended since the previous call, unless it failed."""
        result = None
        while not self._results.empty():
            result = self._results.get()
        return result

    def stop(self) -> None:
        """Ask the thread to end, without waiting for it."""
        self._must_stop.set()
        self._wakeup.set()

    def _stop_if_asked(self, _size_bytes: int) -> None:
        if self._must_stop.is_set():
            raise progress.Stopped

    def _serve(self) -> None:
        with suppress(progress.Stopped), progress.listening(self._stop_if_asked):
            self._push_whenever_needed()

    def _push_whenever_needed(self) -> None:
        backlog = pushing.backlog(self._repository, self._remote.url)
        self._must_push.set()
        failures = 0
        while True:
            self._wakeup.clear()
            if self._must_stop.is_set() or not self._choice.is_still(self._remote):
                return
            is_due = self._has_changes(backlog) or backlog.is_comparison_due()
            if is_due or failures or self._must_push.is_set():
                has_arrived = self._push(backlog)
                failures = 0 if has_arrived else failures + 1
            if failures:
                self._must_stop.wait(_backoff_seconds(failures))
            else:
                self._wakeup.wait(_LOOK_EVERY_SECONDS)

    def _has_changes(self, backlog: Backlog) -> bool:
        """It is true if the logs can't be read. The push that follows reports why."""
        try:
            self._scan_if_due(backlog)
            return backlog.has_changes()
        except (OSError, RunstowError):
            return True

    def _scan_if_due(self, backlog: Backlog) -> None:
        clock = self._repository.clock
        if clock.monotonic() < self._scan_due:
            return
        cpu_seconds_before = time.thread_time()
        backlog.scan()
        cpu_seconds = time.thread_time() - cpu_seconds_before
        self._scan_due = clock.monotonic() + cpu_seconds / _SCANNING_SHARE

    def _push(self, backlog: Backlog) -> bool:
        """Returns whether everything has arrived."""
        self._must_push.clear()
        result = push_once(self._repository, self._remote, self._choice, backlog, self.question)
        self._results.put(result)
        return result is not None and not result.sent.problems
