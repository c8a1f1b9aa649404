"""What the last attempt at each run's snapshot found, left in the store's cache for `status`."""

from typing import TypedDict

from runstow.store.repository import Cache, Repository, Scope
from runstow.store.system.paths import path_key
from runstow.watcher.recovery.outcomes import OutcomeJson
from runstow.watcher.recovery.runs import Run
from runstow.watcher.recovery.snapshots.left_out import LeftOut


class NanWeights(TypedDict):
    """The checkpoint from which on a run's weights have NaN, by its path within the run."""

    checkpoint: str
    step: int | None


class SnapshotReport(TypedDict):
    """One run, as it was last seen."""

    path: str
    name: str
    scope: Scope
    checked: float  # seconds since 1970
    fingerprint: str  # of a walk that needs no other snapshot, or ""
    left_out: LeftOut | None
    cut_short: dict[str, str]  # see `Circumstances`
    unproven: dict[str, int]  # likewise
    nan_weights: NanWeights | None
    attention: list[OutcomeJson]


class SnapshotReports:
    """The owner of these reports."""

    def __init__(self, repository: Repository) -> None:
        self._clock = repository.clock
        self._cache: Cache[SnapshotReport] = repository.cache("snapshots")

    def new(self, run: Run) -> SnapshotReport:
        return SnapshotReport(
            path=run.path,
            name=run.name,
            scope=run.scope,
            checked=0,
            fingerprint="",
            left_out=None,
            cut_short={},
            unproven={},
            nan_weights=None,
            attention=[],
        )

    def read(self, path: str) -> SnapshotReport | None:
        return self._cache.read(path_key(path))

    def update(self, report: SnapshotReport, run: Run) -> None:
        report["name"] = run.name
        report["scope"] = run.scope
        report["checked"] = self._clock.now()
        self._cache.write(report, path_key(run.path))

    def remove(self, path: str) -> None:
        self._cache.remove(path_key(path))

    def all(self) -> list[SnapshotReport]:
        return [report for _, report in self._cache.items()]
