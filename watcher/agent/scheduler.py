"""One watch under an agent: which sites to look at, and when."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from runstow.store.repository import Repository
from runstow.store.system.paths import is_within
from runstow.watcher.agent.events import Hints
from runstow.watcher.recovery.directory import RunDirectory
from runstow.watcher.recovery.outcomes import Outcome
from runstow.watcher.recovery.passes import Pass
from runstow.watcher.recovery.quiet import QuietTimer
from runstow.watcher.settings import Mode, Watch

log = logging.getLogger("runstow")
# Looking may take this share of one core: at a busy site, and for scans that find nothing.
_BUSY_SHARE, _IDLE_SHARE = 0.02, 0.005
_LEAST_PAUSE_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 900


@dataclass(slots=True)
class _Known:
    fingerprint: str = ""
    due: float | None = None
    is_hinted: bool = False
    not_before: float = 0
    failures: int = 0
    said: frozenset[tuple[str, str, str]] = field(default_factory=frozenset)


class Scheduler:
    def __init__(
        self,
        root: Repository,
        watch: Watch,
        mode: Mode,
        scan_every: float,
        wake: Callable[[], None],
    ) -> None:
        self.root, self.watch, self.mode, self._wake = root, watch, mode, wake
        self._scan_every = min(scan_every, max(1, watch.stall_after))
        self._hints = Hints(watch.path, root.path, wake)
        self._known: dict[str, _Known] = {}
        self._timer = QuietTimer(root.clock)
        self._next_scan = self._scan_not_before = 0.0
        self._said = ""
        self.last_scan: float | None = None
        self.stored: set[str] = set()  # refs, until the agent has applied its retention

    def stop(self) -> None:
        self._hints.stop()

    @property
    def problem(self) -> str:
        if not os.path.isdir(self.watch.path):
            return "it is missing"
        return (
            self._hints.problem
            and f"events are incomplete, so it is only scanned: {self._hints.problem}"
        )

    def step(self) -> float:
        """Do what is due. Returns when the next thing will be, by time.monotonic."""
        if time.monotonic() >= self._scan_not_before and self._hints.needs_restart:
            self._hints.stop()
            self._hints = Hints(self.watch.path, self.root.path, self._wake)
            self._hints.lost = True
        if self._hints.lost:
            self._hints.lost, self._next_scan = False, min(self._next_scan, self._scan_not_before)
        if self.problem != self._said:
            self._said = self.problem
            log.warning("%s: %s", self.watch.path, self._said or "it is watched again")
        for folder in self._hints.take():
            while folder not in self._known and is_within(os.path.dirname(folder), self.watch.path):
                folder = os.path.dirname(folder)
            if known := self._known.get(folder):
                known.is_hinted = True
        if time.monotonic() >= self._next_scan:
            self._scan()
        for path in [
            path for path, known in self._known.items() if _turn(known) <= time.monotonic()
        ]:
            self._visit_from(path)
        return min([self._next_scan, *map(_turn, self._known.values())])

    def _scan(self) -> None:
        started, seen = time.thread_time(), set[str]()
        tending = self._visit(self.watch.path, lambda _: True, seen)
        self._known = {path: known for path, known in self._known.items() if path in seen}
        cost = time.thread_time() - started - tending
        self.last_scan = time.time()
        self._next_scan = time.monotonic() + max(self._scan_every, cost / _IDLE_SHARE)
        self._scan_not_before = time.monotonic() + max(1, cost / _BUSY_SHARE)

    def _visit_from(self, path: str) -> None:
        """A site, and the directories below it that are new."""
        seen: set[str] = set()
        if path in self._known and os.path.isdir(path) and os.path.realpath(path) == path:
            self._visit(path, lambda inner: inner not in self._known, seen)
        if path not in seen:
            self._known.pop(path, None)

    def _visit(self, start: str, wanted: Callable[[str], bool], seen: set[str]) -> float:
        """Returns the processor time spent on sites that had changed."""
        recovery = Pass(self.root, self.watch, self.mode, timer=self._timer)
        tending = 0.0
        started = time.thread_time()
        for site in recovery.directories(start, wanted):
            seen.add(site.path)
            is_new = site.path not in self._known
            known = self._known.setdefault(site.path, _Known())
            listed, known.is_hinted = time.thread_time(), False
            if isinstance(site, Outcome):
                self._take_note(site.path, known, [site])
            elif site.fingerprint != known.fingerprint or (known.due or 9e99) <= time.monotonic():
                self._tend(recovery, site, known)
            # What a new directory holds may make it part of its parent's run.
            if (
                is_new
                and site.path != start
                and (parent := self._known.get(os.path.dirname(site.path)))
            ):
                parent.is_hinted |= self.last_scan is not None
            tending += time.thread_time() - listed
            cost = (listed - started) * 3  # a look costs a few listings; storing is not counted
            known.not_before = time.monotonic() + max(_LEAST_PAUSE_SECONDS, cost / _BUSY_SHARE)
            started = time.thread_time()
        return tending

    def _tend(self, recovery: Pass, site: RunDirectory, known: _Known) -> None:
        outcomes = recovery.tend(site)
        known.fingerprint = site.fingerprint
        self.stored |= {outcome.ref for outcome in outcomes if outcome.ref}
        for inner in site.view.folders[1:]:
            self._known.pop(inner.path, None)
        self._take_note(site.path, known, outcomes)

    def _take_note(self, path: str, known: _Known, outcomes: list[Outcome]) -> None:
        """A line for each thing done; a lasting trouble is logged when it starts and ends."""
        dues = [time.monotonic() + o.look_again_in for o in outcomes if o.look_again_in is not None]
        known.failures = known.failures + 1 if any(outcome.failed for outcome in outcomes) else 0
        if known.failures:
            dues.append(
                time.monotonic() + min(2 ** min(known.failures, 10), _LONGEST_BACKOFF_SECONDS)
            )
        known.due = min(dues, default=None)
        troubles = {(o.state, o.rule, o.path): o for o in outcomes if o.state == "attention"}
        for key, outcome in troubles.items():
            if key not in known.said:
                log.warning("%s", outcome.for_log())
        if known.said and not troubles:
            log.info("%s: no longer needs attention", path)
        known.said = frozenset(troubles)
        for outcome in outcomes:
            if outcome.state in ("repaired", "stored"):
                log.log(
                    logging.DEBUG if outcome.rule == "context" else logging.INFO,
                    "%s",
                    outcome.for_log(),
                )


def _turn(known: _Known) -> float:
    return max(known.not_before, 0 if known.is_hinted else known.due or 9e99)
