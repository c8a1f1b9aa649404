"""When an agent or `run` applies retention, scrubs, packs, pushes and writes its metrics.

This module only schedules. The store does the work, through `Upkeep`.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from runstow.store import pushing
from runstow.store.errors import DamageError, RunstowError, describe
from runstow.store.pushing import Pushed
from runstow.store.repository import Repository
from runstow.store.system.clock import Clock
from runstow.store.system.text import count, show_size
from runstow.store.upkeep import SCRUB_SHARES, Upkeep
from runstow.watcher.agent.pusher import Pusher, Question, Remote, RemoteChoice, push_once
from runstow.watcher.agent.retention import Retention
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


class _Task:
    """Work that recurs. A failure is logged once, and the work is tried again until it succeeds."""

    def __init__(
        self, name: str, work: Callable[[], None], every_seconds: float, clock: Clock
    ) -> None:
        self.name = name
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
            problem = f"{self.name} fails: {describe(error)}"
            if problem != self.problem:
                log.warning("%s", problem)
            self.problem = problem
            return False
        if self.problem:
            log.info("%s works again", self.name)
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
        self._retention = Retention(repository, config, self._has_remote)

        self._choice = RemoteChoice(repository, config.remote)
        self._remote: Remote | None = None
        self._remote_problem = ""
        self._pusher: Pusher | None = None

        scrub_seconds = min(60, config.scrub_every / SCRUB_SHARES)
        metrics_seconds = min(15, config.scan_every)
        self._retention_task = _Task("retention", self._retain, _HOUR_SECONDS, self._clock)
        # Its cost grows with the store and not with the news, so it rests apart from retention.
        self._gc_task = _Task("gc", self._retention.collect, _HOUR_SECONDS, self._clock)
        self._room_task = _Task("making room", self._make_room, _HOUR_SECONDS, self._clock)
        self._scrub_task = _Task("scrub", self._scrub, scrub_seconds, self._clock)
        self._pack_task = _Task("pack", self._pack, _HOUR_SECONDS, self._clock)
        self._metrics_task = _Task("metrics", self._write_metrics, metrics_seconds, self._clock)

    def problems(self) -> list[str]:
        """What is wrong now, for `status`."""
        problems = [self._retention.size_problem, self._remote_problem]
        problems += [task.problem for task in (*self._tasks(), *self._idle_tasks())]
        return [problem for problem in problems if problem]

    def troubles(self) -> dict[str, str]:
        """Those problems and the store's own, by keys that stay while their wording changes."""
        troubles = {"size": self._retention.size_problem, "remote": self._remote_problem}
        for task in (*self._tasks(), *self._idle_tasks()):
            troubles[task.name] = task.problem
        with suppress(OSError, RunstowError):  # The tasks report a store that can't be read.
            push = pushing.state(self._repository)
            if self._remote and push and push.get("error"):
                troubles["push"] = f"pushing fails: {push['error']}"
            damaged = self._upkeep.known_damage()
            if damaged:
                places = count(len(damaged), "place")
                advice = "run `runstow verify --repair`"
                troubles[f"damage in {places}"] = f"the store has damage in {places}; {advice}"
        return {key: text for key, text in troubles.items() if text}

    def note_stored(self, refs: set[str]) -> None:
        """Have the next step deal with these refs' new entries. The set is copied."""
        with self._inbox_lock:
            self._inbox |= refs

    def step(self) -> float:
        """Do what is due, and return the monotonic time at which to call again."""
        self._follow_remote()
        self._tend_pusher()
        self._take_stored()
        if self._needs_room():
            self._room_task.request()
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

    def make_room(self) -> bool:
        """Push, and make room for what was refused. Returns whether storing is worth another try.

        This and `wind_up` are for `run`, which has no later step.
        """
        if not self._repository.exists():
            return False
        self._repository.open()
        if not self._needs_room():
            return False
        self._retention.room_gate.pushed = self._push_now(Question(is_about_all=True))
        try:
            return self._retention.make_room()
        except (OSError, RunstowError) as error:
            log.warning("making room fails: %s", describe(error))
            return False

    def wind_up(self) -> None:
        """Push, and then apply retention."""
        if not self._repository.exists():
            return
        self._repository.open()
        pushed = self._push_now(Question())
        self._take_stored()
        self._retention.expiry_gate.pushed = pushed
        self._retention_task.run()
        if pushed and self._retention.expiry_gate.is_waiting:
            pushed = self._push_now(self._question())
            self._retention.expiry_gate.pushed = pushed
            self._retention_task.run()
        self._gc_task.run()
        if self._needs_room():
            if pushed:
                pushed = self._push_now(Question(is_about_all=True))
            self._retention.room_gate.pushed = pushed
            self._room_task.run()
        if pushed and self._retention.has_added_entries:
            pushed = self._push_now(Question())
        has_all_arrived = pushed is not None and not pushed.sent.problems
        if self._remote_problem or (self._remote and not has_all_arrived):
            log.warning("not all is pushed; run `runstow push`")

    def _question(self) -> Question:
        """What retention is waiting to learn of the remote."""
        held_refs = frozenset(self._retention.expiry_gate.held_refs)
        return Question(held_refs, is_about_all=self._retention.room_gate.is_waiting)

    def _push_now(self, question: Question) -> Pushed | None:
        """Push to the remote that is chosen when the push ends, if there is one."""
        self._follow_remote()
        self.stop()
        while self._remote:
            remote = self._remote
            backlog = pushing.backlog(self._repository, remote.url)
            pushed = push_once(self._repository, remote, self._choice, backlog, question)
            self._follow_remote()
            if self._remote == remote:
                return pushed
        return None

    def _tasks(self) -> list[_Task]:
        """The tasks of a step, in their order."""
        tasks = [self._retention_task, self._gc_task, self._room_task]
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
        self._retention.note_stored(stored)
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
        self._retention.forget_pushes()
        self._retention_task.request()

    def _has_remote(self) -> bool:
        self._follow_remote()
        return bool(self._remote or self._remote_problem)

    def _tend_pusher(self) -> None:
        """Keep a pusher running, and pass its result to the retention that waits for one."""
        if not self._remote:
            return
        pusher = self._pusher
        if pusher is None or not pusher.is_alive():
            pusher = Pusher(self._repository, self._remote, self._choice)
            self._pusher = pusher
        pusher.question = self._question()
        pushed = pusher.take_result()
        if pushed and self._retention.expiry_gate.is_waiting:
            self._retention.expiry_gate.pushed = pushed
            self._retention_task.request()
        if pushed and self._retention.room_gate.is_waiting:
            self._retention.room_gate.pushed = pushed

    def _retain(self) -> None:
        self._retention.expire()
        self._gc_task.request()
        if self._retention.expiry_gate.is_waiting and self._pusher:
            self._pusher.ask_for_result(self._question())

    def _needs_room(self) -> bool:
        """A store that can't be looked at is for the tasks to report."""
        with suppress(OSError):
            return self._retention.needs_room()
        return False

    def _make_room(self) -> None:
        was_answered = self._retention.room_gate.pushed is not None
        self._retention.make_room()
        # What a push has just left behind, the next one would leave too.
        if self._retention.room_gate.is_waiting and self._pusher and not was_answered:
            self._pusher.ask_for_result(self._question())

    def _scrub(self) -> None:
        for damage in self._upkeep.scrub_share(self._config.scrub_every):
            log.error(
                "%s is damaged: %s; run `runstow verify --repair`", damage.hash[:12], damage.why
            )
            self._metrics_task.request()

    def _pack(self) -> None:
        packed = self._upkeep.pack(margin.margin_bytes(self._repository, self._config.min_free))
        if packed.files:
            log.info(
                "packed %s from %s to %s",
                count(packed.files, "file"),
                show_size(packed.bytes_before),
                show_size(packed.bytes_after),
            )
            self._metrics_task.request()
        if packed.problems:
            raise DamageError(packed.problems[0])

    def _write_metrics(self) -> None:
        # Most agents write no metrics, and need not load what that takes.
        from runstow.watcher.agent import metrics

        metrics.write(self._repository, self._config.metrics_file or "")
