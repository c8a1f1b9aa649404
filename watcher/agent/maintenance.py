"""When an agent or `run` applies retention, scrubs, packs, pushes and writes its metrics.

This module only schedules. The store does the work, through `Upkeep`.
"""

import logging
import threading
import time
from collections.abc import Callable

from runstow.store.errors import DamageError, RunstowError, describe
from runstow.store.pushing import Pushed
from runstow.store.repository import Move, Repository
from runstow.store.system.clock import Clock
from runstow.store.system.text import count, show_size
from runstow.store.upkeep import SCRUB_SHARES, Upkeep
from runstow.watcher.agent.pusher import Pusher, Remote, RemoteChoice, push_once
from runstow.watcher.recovery import margin
from runstow.watcher.settings import Config

log = logging.getLogger("runstow")

_HOUR_SECONDS = 3600
_RETRY_SECONDS = 60
# Nothing announces that the remote was changed or that a push has ended, so `step` looks.
_POLL_SECONDS = 0.5
# A task's cost grows with the store. These are the shares of a core that it may take when it is
# asked for again and again, and when it only runs by the clock.
_CPU_SHARE_ON_REQUEST = 0.02
_CPU_SHARE_BY_THE_CLOCK = 0.002
_LONGEST_REST_SECONDS = 600
_LEAST_LOGGED_BYTES = 1 << 20


class _Task:
    """Work that recurs. A failure is logged once, and the work is tried again until it succeeds."""

    def __init__(
        self, name: str, work: Callable[[], None], every_seconds: float, clock: Clock
    ) -> None:
        self._name = name
        self._work = work
        self._every_seconds = every_seconds
        self._clock = clock
        self._scheduled = 0.0
        self._resting_until = 0.0
        self._is_requested = False
        self.problem = ""

    @property
    def due(self) -> float:
        """When it is to run next, on the monotonic clock."""
        if self._is_requested:
            return self._resting_until
        return max(self._scheduled, self._resting_until)

    def request(self) -> None:
        """Make it due as soon as it has rested from its last run, even one under way."""
        self._is_requested = True

    def run_if_due(self) -> None:
        if self._clock.monotonic() >= self.due:
            self.run()

    def run(self) -> None:
        self._is_requested = False
        cpu_at_start = time.thread_time()
        has_succeeded = self._attempt()
        cpu_seconds = time.thread_time() - cpu_at_start
        interval_seconds = self._every_seconds if has_succeeded else _RETRY_SECONDS
        now = self._clock.monotonic()
        self._scheduled = now + max(interval_seconds, cpu_seconds / _CPU_SHARE_BY_THE_CLOCK)
        self._resting_until = now + min(_LONGEST_REST_SECONDS, cpu_seconds / _CPU_SHARE_ON_REQUEST)

    def _attempt(self) -> bool:
        try:
            self._work()
        except Exception as error:
            problem = f"{self._name} fails: {describe(error)}"
            if problem != self.problem:
                log.warning("%s", problem)
            self.problem = problem
            return False
        if self.problem:
            log.info("%s works again", self._name)
        self.problem = ""
        return True


class Maintenance:
    """The maintenance of one agent or `run`.

    One thread calls `step`, and another `do_idle_work`, so that retention goes on during a long
    pack. Any thread may call `note_stored`, `has_idle_work` and `problems`.
    """

    def __init__(self, repository: Repository, config: Config) -> None:
        self._repository = repository
        self._config = config
        self._clock = repository.clock
        self._upkeep = Upkeep(repository)

        self._inbox: set[str] = set()
        self._inbox_lock = threading.Lock()
        # After a start, retention looks at every ref once, and from then on at those that changed.
        self._has_seen_all_refs = False
        self._changed_refs: set[str] = set()
        self._unpushed_refs: set[str] = set()
        self._size_problem = ""

        self._choice = RemoteChoice(repository, config.remote)
        self._remote: Remote | None = None
        self._remote_problem = ""
        self._pusher: Pusher | None = None
        # A push that has just ended serves one turn of retention only, since a remote can be lost.
        self._pushed: Pushed | None = None

        scrub_seconds = min(60, config.scrub_every / SCRUB_SHARES)
        metrics_seconds = min(15, config.scan_every)
        self._retention_task = _Task("retention", self._retain, _HOUR_SECONDS, self._clock)
        self._scrub_task = _Task("scrub", self._scrub, scrub_seconds, self._clock)
        self._pack_task = _Task("pack", self._pack, _HOUR_SECONDS, self._clock)
        self._metrics_task = _Task("metrics", self._write_metrics, metrics_seconds, self._clock)

    def problems(self) -> list[str]:
        """What is wrong now, for `status`."""
        problems = [self._size_problem, self._remote_problem]
        problems += [task.problem for task in (*self._tasks(), *self._idle_tasks())]
        return [problem for problem in problems if problem]

    def note_stored(self, refs: set[str]) -> None:
        """Have the next step deal with these refs' new entries. The set is copied."""
        with self._inbox_lock:
            self._inbox |= refs

    def step(self) -> float:
        """Do what is due, and return the monotonic time at which to call again."""
        self._follow_remote()
        self._tend_pusher()
        self._take_stored()
        tasks = self._tasks()
        for task in tasks:
            task.run_if_due()
        next_poll = self._clock.monotonic() + _POLL_SECONDS
        return min(next_poll, *(task.due for task in tasks))

    def has_idle_work(self) -> bool:
        now = self._clock.monotonic()
        return any(now >= task.due for task in self._idle_tasks())

    def do_idle_work(self) -> None:
        """Scrub and pack, if they are due. This can take hours."""
        for task in self._idle_tasks():
            task.run_if_due()

    def stop(self) -> None:
        """Stop pushing in the background. A later step starts it again."""
        pusher = self._pusher
        self._pusher = None
        if pusher:
            pusher.stop()

    def wind_up(self) -> None:
        """Push, and then apply retention. This is for `run`, which has no later step."""
        if not self._repository.exists():
            return
        self._repository.open()
        self._follow_remote()
        self.stop()
        while self._remote:
            remote = self._remote
            self._pushed = push_once(self._repository, remote, self._choice)
            self._follow_remote()
            if self._remote == remote:
                break
        has_all_arrived = self._pushed is not None and not self._pushed.sent.problems
        if self._remote_problem or (self._remote and not has_all_arrived):
            log.warning("not all is pushed; run `runstow push`")
        self._take_stored()
        self._retention_task.run()

    def _tasks(self) -> list[_Task]:
        """The tasks of a step, in their order."""
        tasks = [self._retention_task]
        if self._config.metrics_file:
            tasks.append(self._metrics_task)
        return tasks

    def _idle_tasks(self) -> list[_Task]:
        tasks = []
        if self._config.scrub_every:
            tasks.append(self._scrub_task)
        if self._config.pack:
            tasks.append(self._pack_task)
        return tasks

    def _take_stored(self) -> None:
        """Ask for all the work that new entries bring."""
        with self._inbox_lock:
            stored = self._inbox
            self._inbox = set()
        if not stored:
            return
        self._changed_refs |= stored
        for task in (self._retention_task, self._pack_task, self._metrics_task):
            task.request()
        if self._pusher:
            self._pusher.nudge()

    def _follow_remote(self) -> None:
        """Notice that the remote was set, changed or unset, and forget all about the old one."""
        problem = ""
        try:
            remote = self._choice.current()
        except (OSError, RunstowError) as error:
            remote = None
            problem = f"pushing fails: {describe(error)}"
        if remote == self._remote and problem == self._remote_problem:
            return
        if problem:
            log.warning("%s", problem)
        elif self._remote and not remote:
            log.info("the remote is unset, so nothing is pushed")
        elif self._remote and remote and remote.url != self._remote.url:
            log.info("the remote is now %s", remote.url)
        self.stop()
        self._remote = remote
        self._remote_problem = problem
        self._pushed = None
        self._retention_task.request()

    def _tend_pusher(self) -> None:
        """Keep a pusher running, and pass its result to the retention that waits for one."""
        if not self._remote:
            return
        pusher = self._pusher
        if pusher is None or not pusher.is_alive():
            pusher = Pusher(self._repository, self._remote, self._choice)
            self._pusher = pusher
        pushed = pusher.take_result()
        if pushed and self._unpushed_refs:
            self._pushed = pushed
            self._retention_task.request()

    def _retain(self) -> None:
        """Apply `keep_last`, free what has expired, and apply `max_store_size`."""
        only_refs = None
        if self._has_seen_all_refs:
            only_refs = self._changed_refs | self._unpushed_refs
        try:
            expired = self._expire(only_refs)
        finally:
            self._pushed = None
        if self._unpushed_refs and self._pusher:
            self._pusher.ask_for_result()
        # With nothing new, this is the hourly turn, which takes what has left its grace period.
        is_hourly_turn = self._has_seen_all_refs and not only_refs
        if expired or is_hourly_turn:
            _log_freed(expired, self._upkeep.collect())
        self._has_seen_all_refs = True
        self._changed_refs = set()
        self._keep_within_size()

    def _expire(self, only_refs: set[str] | None) -> int:
        """Apply each watch's `keep_last`, and return how many entries have expired."""
        expired = 0
        unpushed_refs: set[str] = set()
        for watch in self._config.watches:
            expiry = self._upkeep.expire_agent_entries(
                watch.name, watch.keep_last, only_refs=only_refs, gate=self._without_unpushed
            )
            expired += expiry.entries
            unpushed_refs |= expiry.waiting_refs
        self._unpushed_refs = unpushed_refs
        return expired

    def _without_unpushed(self, moves: list[Move]) -> list[Move]:
        """With a remote, an entry waits for its push, because it may be the only copy."""
        if not moves:
            return moves
        self._follow_remote()
        if not self._remote and not self._remote_problem:
            return moves
        if self._pushed is None:
            return []
        return [move for move in moves if self._pushed.covers(move)]

    def _keep_within_size(self) -> None:
        limit_bytes = self._config.max_store_size
        if limit_bytes is None:
            return
        trimmed = self._upkeep.keep_within(limit_bytes)
        _log_freed(trimmed.entries_expired, trimmed.bytes_freed)
        if trimmed.fits:
            self._size_problem = ""
        elif not self._size_problem:
            self._size_problem = (
                f"the store is over max_store_size ({show_size(limit_bytes)}), and all that is left"
                " are heads, named entries or repairs; remove some with `runstow rm`"
            )
            log.warning("%s", self._size_problem)

    def _scrub(self) -> None:
        for damage in self._upkeep.scrub_share(self._config.scrub_every):
            log.error(
                "%s is damaged: %s; run `runstow verify --repair`", damage.hash[:12], damage.why
            )

    def _pack(self) -> None:
        packed = self._upkeep.pack(margin.margin_bytes(self._repository, self._config.min_free))
        if packed.files:
            log.info(
                "packed %s from %s to %s",
                count(packed.files, "file"),
                show_size(packed.bytes_before),
                show_size(packed.bytes_after),
            )
        if packed.problems:
            raise DamageError(packed.problems[0])

    def _write_metrics(self) -> None:
        # Most agents write no metrics, and need not load what that takes.
        from runstow.watcher.agent import metrics

        metrics.write(self._repository, self._config.metrics_file or "")


def _log_freed(entries_expired: int, bytes_freed: int) -> None:
    if bytes_freed >= _LEAST_LOGGED_BYTES:
        log.info(
            "expired %s, and freed %s", count(entries_expired, "entry"), show_size(bytes_freed)
        )
