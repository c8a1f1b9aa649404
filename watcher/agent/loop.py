"""The watch loop, which both the agent and `run` use.

The loop only waits, follows jobs (tracking.py) and hands out work, so that it can react at once.
All that may be slow is done by workers:

    looker   scans, looks and repairs (scheduler.py)
    copiers  copy artifacts into the store (copying.py)
    upkeep   applies retention and writes metrics (maintenance.py)
    idler    scrubs and packs, starting only when the looker and the copiers are idle

Upkeep may run in the middle of a copy, a repair or a pack. That is as safe as `runstow gc` in
another process, because the store's locks exclude threads as they do processes. Retention only
expires an entry once `keep_last` newer ones exist, so half a series loses nothing that the whole
would keep.
"""

import logging
import math
from collections import deque
from collections.abc import Callable

from runstow.store.errors import describe
from runstow.store.repository import Repository
from runstow.store.system import progress
from runstow.watcher.agent.copying import CopyQueue
from runstow.watcher.agent.maintenance import Maintenance
from runstow.watcher.agent.notifier import Notifier
from runstow.watcher.agent.scheduler import Scheduler
from runstow.watcher.agent.selector import Selector
from runstow.watcher.agent.tracking import JobEnd, Tracker
from runstow.watcher.agent.worker import Worker
from runstow.watcher.settings import Config, Mode

log = logging.getLogger("runstow")

# Events come in bursts, so a look waits this long for the rest.
_BURST_SECONDS = 0.05
# With nothing else due for this long, there is time to scrub and to pack.
_IDLE_SECONDS = 0.5
_COPIERS = 4
_NEVER = math.inf


class WatchLoop:
    """Keeps the watches of one configuration. Its methods are for the thread that runs it.

    Each "due" is a time on the monotonic clock. `service` stays the same when an agent restarts.
    """

    def __init__(
        self,
        repository: Repository,
        config: Config,
        mode: Mode,
        selector: Selector,
        service: str = "",
    ) -> None:
        self._clock = repository.clock
        self._selector = selector
        # While a worker is busy, it alone uses its due time.
        self._look_due = 0.0
        self._upkeep_due = 0.0
        self._has_news_for_looker = False
        self._has_news_for_upkeep = False
        self._is_finishing = False

        self._notifier = Notifier(repository, config, service)
        self._maintenance = Maintenance(repository, config)
        self._copies = CopyQueue(self._clock, on_ready=selector.wake, on_copied=self._on_copied)
        self._tracker = self._new_tracker(repository, config) if mode.repair else None
        self._schedulers = [
            Scheduler(
                repository,
                watch,
                mode,
                config.scan_every,
                self._copies,
                self._wake_looker,
                self._notifier,
                self._tracker.search if self._tracker else None,
            )
            for watch in config.watches
        ]
        self._turns = deque(self._schedulers)
        self._looker = Worker("looker", selector.wake)
        self._copiers = [Worker("copier", selector.wake) for _ in range(_COPIERS)]
        self._upkeeper = Worker("upkeep", selector.wake)
        self._idler = Worker("idler", selector.wake)
        self._workers = (self._looker, *self._copiers, self._upkeeper, self._idler)

    def _new_tracker(self, repository: Repository, config: Config) -> Tracker | None:
        try:
            return Tracker(repository, config.watches, self._selector, self._on_job_end)
        except OSError as error:  # The user has no inotify instance left.
            log.warning("deaths of jobs are not noticed: %s", describe(error))
            return None

    def _on_job_end(self, end: JobEnd) -> None:
        job = end.job
        if job["state"] == "died":
            run = end.run
            log.warning("died: %s: %s: %.200s", run.path, job["why"], job["command"])
            ended = job["ended"] or self._clock.now()
            self._notifier.job_died(run.name, run.path, job["command"], job["why"], ended)
        for scheduler in self._schedulers:
            scheduler.note_job_end(end.run.path)

    def run(self, on_turn: Callable[[], float] = lambda: _NEVER) -> None:
        """Go on until `finish` has taken effect, or a progress listener of the caller raises.

        `on_turn` is called after each wait. It must be quick, and returns when it is due again.
        """
        while True:
            progress.advance()
            due = on_turn()
            for worker in self._workers:
                worker.raise_if_failed()
            if not self._is_finishing:
                due = min(due, self._hand_out_work())
            elif not any(worker.is_busy for worker in self._workers):
                return
            self._wait_until(due)

    def finish(self) -> None:
        """Have `run` return once no worker is busy.

        A repair is completed first. Copying and upkeep are stopped, because they can take hours,
        and the next loop takes them up again.
        """
        self._is_finishing = True
        for worker in (*self._copiers, self._upkeeper, self._idler):
            worker.stop()

    def close(self, wait_seconds: float | None = None) -> None:
        """Stop all work, and wait for its end: for `wait_seconds` at most, unless that is None."""
        for worker in self._workers:
            worker.stop()
        started = self._clock.monotonic()
        for worker in self._workers:
            if wait_seconds is None:
                worker.join(None)
            else:
                worker.join(max(0, started + wait_seconds - self._clock.monotonic()))
        if self._tracker:
            self._tracker.close()
        self._maintenance.stop()
        for scheduler in self._schedulers:
            scheduler.stop()
        self._notifier.close()

    def confirm_progress(self) -> bool:
        """Whether each busy worker has made progress since this last returned True."""
        if any(worker.is_busy and not worker.has_progressed for worker in self._workers):
            return False
        for worker in self._workers:
            worker.has_progressed = False
        return True

    def watch_names(self) -> list[str]:
        return [scheduler.watch.name for scheduler in self._schedulers]

    def last_scan(self) -> float | None:
        """The oldest of the watches' last scans, or None until each has had one."""
        scans = []
        for scheduler in self._schedulers:
            if scheduler.last_scan is None:
                return None
            scans.append(scheduler.last_scan)
        return min(scans, default=None)

    def problems(self) -> list[str]:
        """What is wrong now, for `status`."""
        problems = [*self._problems_of_watches().values(), *self._maintenance.problems()]
        if self._notifier.problem:
            problems.append(self._notifier.problem)
        return problems

    def _problems_of_watches(self) -> dict[str, str]:
        problems = {}
        for scheduler in self._schedulers:
            if scheduler.problem:
                problems[scheduler.watch.path] = f"{scheduler.watch.path}: {scheduler.problem}"
        return problems

    def _wait_until(self, due: float) -> None:
        if due == _NEVER:
            self._selector.wait(None)
        else:
            self._selector.wait(max(0, due - self._clock.monotonic()))

    def _hand_out_work(self) -> float:
        """Start what is due, and return when more will be. A busy worker wakes the loop itself."""
        track_due = self._tracker.step() if self._tracker else _NEVER
        look_due = self._look_if_due()
        copy_due = self._copy_if_due()
        self._use_idle_time()
        return min(track_due, look_due, copy_due, self._keep_up_if_due())

    def _copy_if_due(self) -> float:
        copier = next((each for each in self._copiers if not each.is_busy), None)
        if copier is None:
            return _NEVER
        now = self._clock.monotonic()
        due = self._copies.due()
        if now < due:
            return due
        copier.start(self._copies.copy_next)
        # Once it has taken its visit, another may be due beside that one.
        return now + _BURST_SECONDS

    def _look_if_due(self) -> float:
        if self._looker.is_busy:
            return _NEVER
        now = self._clock.monotonic()
        if self._has_news_for_looker:
            self._has_news_for_looker = False
            self._look_due = min(self._look_due, now + _BURST_SECONDS)
        if now < self._look_due:
            return self._look_due
        self._looker.start(self._look)
        return _NEVER

    def _keep_up_if_due(self) -> float:
        # Its first step covers every ref and writes the metrics, so it follows the first scan.
        if self._upkeeper.is_busy or self.last_scan() is None:
            return _NEVER
        now = self._clock.monotonic()
        if now < self._upkeep_due and not self._has_news_for_upkeep:
            return self._upkeep_due
        self._has_news_for_upkeep = False
        self._upkeeper.start(self._keep_up)
        return _NEVER

    def _use_idle_time(self) -> None:
        """It needs no due time of its own, because upkeep wakes the loop often enough."""
        has_kept_up = self._upkeep_due > 0
        if not has_kept_up or any(worker.is_busy for worker in self._workers):
            return
        is_idle = self._look_due > self._clock.monotonic() + _IDLE_SECONDS
        if is_idle and self._maintenance.has_idle_work():
            self._idler.start(self._maintenance.do_idle_work)

    # The methods below run on other threads.

    def _look(self) -> None:
        self._look_due = min(scheduler.step() for scheduler in self._turns)
        # The first gets the free places in the queue, so each watch is first in turn.
        self._turns.rotate()

    def _keep_up(self) -> None:
        self._upkeep_due = self._maintenance.step()
        if self._notifier.is_on:
            self._notifier.note_problems(self._problems_of_watches() | self._maintenance.troubles())

    def _on_copied(self, moved_refs: set[str]) -> None:
        if moved_refs:
            self._maintenance.note_stored(moved_refs)
            self._has_news_for_upkeep = True
        self._wake_looker()

    def _wake_looker(self) -> None:
        self._has_news_for_looker = True
        self._selector.wake()
