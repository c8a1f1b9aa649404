"""One pass over a watch: find each run directory, repair it, store its artifacts, and report.

`recover`, `finalize`, `run` and the agent all work through this.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from runstow.store.errors import InputError
from runstow.store.repository import Repository
from runstow.store.system import disk, locks
from runstow.store.system.paths import is_within
from runstow.watcher import watches
from runstow.watcher.layouts import protocol, registry
from runstow.watcher.layouts.findings import Artifact, unchecked
from runstow.watcher.layouts.protocol import Layout
from runstow.watcher.recovery import repair_history, walking
from runstow.watcher.recovery.directory import Context, RunDirectory
from runstow.watcher.recovery.disabled_layouts import DisabledLayouts
from runstow.watcher.recovery.dismissals import Dismissals
from runstow.watcher.recovery.outcomes import SNAPSHOT, Outcome
from runstow.watcher.recovery.pacing import Pacing
from runstow.watcher.recovery.quiet import QuietTimer
from runstow.watcher.recovery.repairer import Repairer
from runstow.watcher.recovery.reports import RunReports
from runstow.watcher.recovery.runs import Run, Runs
from runstow.watcher.recovery.snapshots.taking import Taker
from runstow.watcher.recovery.snapshots.timer import SnapshotTimer
from runstow.watcher.recovery.storing import Storer
from runstow.watcher.settings import Mode, Watch


@dataclass
class Visit:
    """One directory's turn in a pass."""

    directory: RunDirectory  # as it was last listed
    artifacts: list[Artifact] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)


class Unstored(NamedTuple):
    """What a visit has to store."""

    run_path: str  # of the run that may get a snapshot
    size_bytes: int  # of its new artifacts; the snapshot may copy more


class Pass:
    """Recovers directories of one watch. `undo` takes back the repairs of a pass together.

    `gated` is a directory whose gate the caller holds already. The agent's passes share a `timer`,
    and take snapshots as `snapshot_timer` says. Any other pass takes them at its end.
    """

    def __init__(
        self,
        repository: Repository,
        watch: Watch,
        mode: Mode,
        *,
        layouts: Sequence[Layout] | None = None,
        gated: str = "",
        timer: QuietTimer | None = None,
        snapshot_timer: SnapshotTimer | None = None,
        pass_id: str = "",
    ) -> None:
        self._repository = repository
        self._watch = watch
        self._mode = mode
        self._id = pass_id or disk.random_id()[:12]
        layouts = layouts or registry.all_layouts()
        runs = Runs(repository, watch, mode.job_folder)
        journals = repair_history.Index(repository)
        self._context = Context(repository, watch, mode, layouts, journals, runs)
        self._snapshot_timer = snapshot_timer
        self._is_storing = mode.ingest and not mode.dry_run
        self._has_all_layouts = all(layout in layouts for layout in registry.all_layouts())
        timer = timer or QuietTimer(repository.clock)
        self._repairer = Repairer(self._context, self._id, timer, gated)
        self._reports = RunReports(repository)
        self._dismissals = Dismissals(repository)
        self._storer: Storer | None = None

    def run(self, start: str) -> Iterator[Outcome]:
        """Do all there is to do in `start` and below it, and tell of it."""
        self._require_whole_run(start)
        # A watch below `start` keeps its own name and settings.
        inner_watches = {}
        for watch in watches.recorded(self._repository):
            if watch.path != start and is_within(watch.path, start):
                inner_watches[watch.path] = watch
        folders = []
        for found in self.directories(start, lambda path: path not in inner_watches):
            if isinstance(found, RunDirectory):
                folders.append(found.path)
            outcomes = [found] if isinstance(found, Outcome) else self.tend(found)
            yield from (outcome for outcome in outcomes if outcome.state != "deferred")
        yield from self._take_snapshots(folders)
        if self._is_storing:  # The snapshot may have been what created the store.
            DisabledLayouts(self._repository).update(directory="")
        layouts = self._context.layouts
        for watch in inner_watches.values():
            if os.path.isdir(watch.path):
                inner = Pass(self._repository, watch, self._mode, layouts=layouts, pass_id=self._id)
                yield from inner.run(watch.path)

    def _take_snapshots(self, folders: list[str]) -> Iterator[Outcome]:
        """These come last, so that each has all of its run's repairs."""
        if self._mode.unattended or not (self._is_storing and self._has_all_layouts):
            return
        runs: dict[Run, None] = dict.fromkeys(map(self._context.runs.around, folders))
        # The inner runs first, so that a restore as of an outer snapshot has them as well.
        for run in sorted(runs, key=lambda run: run.path.count("/"), reverse=True):
            attempt = Taker(self._context, run).take("anything")
            yield from map(self._dismissals.applied_to, attempt.outcomes)

    def tend(self, directory: RunDirectory) -> list[Outcome]:
        """Repair, store and report. A failure is an outcome, and never stops the pass."""
        visit = self.repair(directory)
        self.store(visit)
        self.report(visit)
        return visit.outcomes

    def repair(self, directory: RunDirectory) -> Visit:
        """Look at a directory, and make the repairs that are due."""
        visit = Visit(directory)
        try:
            visit.directory, units = self._repairer.repair(directory, visit.outcomes)
            visit.artifacts = [artifact for _, unit in units for artifact in unit.artifacts]
        except Exception as error:
            visit.outcomes.append(_outcome_of_error(directory.path, error))
        postponed_until = visit.directory.view.postponed_until
        if postponed_until is not None:
            seconds = max(0, postponed_until - self._repository.clock.now())
            visit.outcomes.append(Outcome.deferred(directory.path, seconds))
        self._apply_dismissals(visit)
        return visit

    def _apply_dismissals(self, visit: Visit) -> None:
        visit.outcomes = [self._dismissals.applied_to(outcome) for outcome in visit.outcomes]

    def unstored_of(self, visit: Visit) -> Unstored | None:
        """None if `store` has nothing to do. This reads no artifact, so it is quick."""
        if not self._is_storing:
            return None
        directory = visit.directory
        try:
            sizes = Storer(directory).new_sizes(visit.artifacts)
            timer = self._snapshot_timer
            if not (sizes or (timer and timer.is_pending(directory))):
                return None
            return Unstored(self._context.runs.around(directory.path).path, sum(sizes))
        except Exception:  # `store` meets the same error, and makes an outcome of it.
            return Unstored(directory.path, 0)

    def store(self, visit: Visit) -> None:
        """Copy the new artifacts into the store. This can take long, and may be on any thread."""
        if not self._is_storing:
            return
        storer = Storer(visit.directory)
        self._storer = storer
        try:
            self._snapshot_and_store(visit, storer)
        except Exception as error:
            visit.outcomes.append(_outcome_of_error(visit.directory.path, error))
        self._apply_dismissals(visit)
        self._storer = None

    def _snapshot_and_store(self, visit: Visit, storer: Storer) -> None:
        """The snapshot is first, so that no push has a checkpoint that can't be restored."""
        until_lull = Pacing(visit.directory).until_lull()
        if self._snapshot_timer:
            visit.outcomes += self._snapshot_timer.take_if_due(visit.directory, until_lull)
            if self._snapshot_timer.is_checkpoint_paused(visit.directory):
                return
        for outcome in storer.store_all(visit.artifacts, until_lull):
            visit.outcomes.append(outcome)

    @property
    def unstored(self) -> list[str]:
        """While `store` runs, and after it was stopped: the artifacts that it has not got to."""
        storer = self._storer
        return sorted(storer.unstored) if storer else []

    def report(self, visit: Visit) -> None:
        """Leave what was learnt for the next look, and what was seen for `status`."""
        if self._mode.dry_run:
            return
        if self._has_all_layouts:
            visit.directory.memo.save()
            DisabledLayouts(self._repository).update(visit.directory.path)
            # A snapshot is of a whole run, and has a report of its own.
            outcomes = [outcome for outcome in visit.outcomes if outcome.rule != SNAPSHOT]
            self._reports.write(visit.directory, visit.artifacts, outcomes)
        else:  # what the other layouts have found stands
            names = {protocol.name_of(layout) for layout in self._context.layouts}
            self._reports.replace_findings(visit.directory.path, names, visit.outcomes)

    def directories(
        self, start: str, is_wanted: Callable[[str], bool] = lambda _: True
    ) -> Iterator[RunDirectory | Outcome]:
        """`start` and each wanted folder below it that no layout claims, or its error."""
        for found in walking.directories(self._context, start, is_wanted):
            if isinstance(found, RunDirectory):
                yield found
                continue
            if not self._mode.dry_run:
                self._reports.write_unreadable(self._watch, found)
            yield self._dismissals.applied_to(found)

    def _require_whole_run(self, start: str) -> None:
        parent, name = os.path.split(start)
        if not registry.is_meaningless_alone(name):
            return
        with suppress(OSError):
            if (
                name
                in RunDirectory(self._context, walking.list_folder(self._context, parent)).claimed
            ):
                raise InputError(f"{start} is only a part of the run in {parent}; name that")


def _outcome_of_error(path: str, error: Exception) -> Outcome:
    if isinstance(error, FileNotFoundError):  # the job deleted something during the look
        return Outcome.deferred(path, 1)
    if isinstance(error, locks.BusyError):
        return Outcome.deferred(path, 5)
    return Outcome.of("attention", unchecked(path, error))
