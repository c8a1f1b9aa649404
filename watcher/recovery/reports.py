"""What the last pass saw in each run directory, left in the store's cache for `status`."""

import os
from typing import TYPE_CHECKING, NotRequired, TypedDict, cast

from runstow.store.repository import Cache, Repository
from runstow.store.system.paths import path_key
from runstow.watcher.layouts.findings import Artifact
from runstow.watcher.recovery import candidates
from runstow.watcher.recovery.outcomes import Outcome, OutcomeJson
from runstow.watcher.settings import Watch

if TYPE_CHECKING:
    from runstow.watcher.recovery.directory import RunDirectory

_MAX_LEFT = 10_000


class Left(OutcomeJson):
    """Something that is still wrong."""

    wait: NotRequired[tuple[str, float, float]]  # the fields of its `Wait`


class RunReport(TypedDict):
    """One run directory, as it was last seen. Times are seconds since 1970."""

    path: str
    name: str
    checked: float
    left: list[Left]
    layouts: NotRequired[list[str]]  # for each of those, the layout that found it
    written: NotRequired[float]  # the newest mtime of its files
    ref: NotRequired[str]  # of its newest result


class RunReports:
    """The owner of these reports."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._cache: Cache[RunReport] = repository.cache("runs")

    def read(self, path: str) -> RunReport | None:
        return self._cache.read(path_key(path))

    def of_existing_runs(self) -> list[RunReport]:
        reports = [report for _, report in self._cache.items() if os.path.isdir(report["path"])]
        return sorted(reports, key=lambda report: report["name"])

    def write(
        self, directory: "RunDirectory", artifacts: list[Artifact], outcomes: list[Outcome]
    ) -> None:
        """A directory gets a report once it has had a result, a repair or a finding."""
        if not self._repository.exists():
            return
        self._repository.open()
        view = directory.view
        for name in directory.claimed & view.folder.dirs:  # it may have had a report of its own
            self._cache.remove(path_key(view.folder.at(name)))
        earlier = self.read(view.path)
        newest = _newest_result(artifacts)
        is_eventful = any(outcome.stands or outcome.state == "repaired" for outcome in outcomes)
        if not (earlier or newest or is_eventful):
            return
        report = self._updated(earlier, view.watch, view.path, outcomes)
        report["written"] = max((status.st_mtime for status in view.files.values()), default=0)
        if newest:
            report["ref"] = newest.ref
        self._cache.write(report, path_key(view.path))

    def write_unreadable(self, watch: Watch, outcome: Outcome) -> None:
        if self._repository.exists():
            self._repository.open()
            report = self._updated(self.read(outcome.path), watch, outcome.path, [outcome])
            self._cache.write(report, path_key(outcome.path))

    def _updated(
        self, earlier: RunReport | None, watch: Watch, path: str, outcomes: list[Outcome]
    ) -> RunReport:
        left = [outcome for outcome in outcomes if outcome.stands][:_MAX_LEFT]
        report: RunReport = {
            "path": path,
            "name": watch.ref(path),
            "checked": self._repository.clock.now(),
            "left": [_left(outcome) for outcome in left],
            "layouts": [outcome.layout for outcome in left],
        }
        return earlier | report if earlier else report

    def replace_findings(self, path: str, layouts: set[str], outcomes: list[Outcome]) -> None:
        """After a pass with only these layouts. The rest of the report stands."""
        report = self.read(path)
        if report is None:
            return
        # Reports of version 0.1 name no layouts, but a rule's name may start with its layout's.
        found_by = report.get("layouts") or [item["rule"].split("-")[0] for item in report["left"]]
        kept = [
            pair for pair in zip(found_by, report["left"], strict=True) if pair[0] not in layouts
        ]
        kept += [(outcome.layout, _left(outcome)) for outcome in outcomes if outcome.stands]
        report["layouts"] = [layout for layout, _ in kept]
        report["left"] = [item for _, item in kept]
        self._cache.write(report, path_key(path))


def _left(outcome: Outcome) -> Left:
    item = cast(Left, outcome.to_json())
    if outcome.state == "dismissed":  # `status` asks anew, as the user may have taken it back
        item["state"] = "waiting" if outcome.wait else "attention"
    if outcome.wait:
        item["wait"] = outcome.wait
    return item


def _newest_result(artifacts: list[Artifact]) -> Artifact | None:
    """The last checkpoint if there is one, else the last finished artifact."""

    def rank(artifact: Artifact) -> tuple[bool, int]:
        files = candidates.files_of(artifact.path, artifact.plan)
        finished_ns = max((status.st_mtime_ns for _, status in files), default=0)
        return artifact.step is not None, finished_ns

    results = [artifact for artifact in artifacts if not artifact.is_context]
    return max(results, key=rank, default=None)
