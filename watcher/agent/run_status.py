"""The runs that `status` lists: those that were seen here, and those that only the store has."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, cast

from runstow.store.errors import RunstowError
from runstow.store.repository import Move, Repository, StoredRun, checkpoint_names
from runstow.store.system import disk
from runstow.store.system.paths import upwards
from runstow.store.tensors.formats.names import is_tensor_name
from runstow.watcher.recovery import liveness
from runstow.watcher.recovery.dismissals import Dismissals, Subject
from runstow.watcher.recovery.outcomes import Wait
from runstow.watcher.recovery.reports import Left, RunReport
from runstow.watcher.recovery.snapshots.left_out import LeftOut
from runstow.watcher.recovery.snapshots.reports import NanWeights, SnapshotReport, SnapshotReports

RunState = Literal["ok", "running", "waiting", "attention"]
RUN_STATES: tuple[RunState, ...] = ("ok", "running", "waiting", "attention")


class RunStatus(TypedDict):
    """One run in `status --json`. Times are seconds since 1970."""

    name: str
    path: str
    checked: float
    written: float | None
    state: RunState
    newest: dict[str, Any] | None  # `ref`, `hash`, `time` and `meta` of its newest result
    repairs: int
    attention: list[dict[str, Any]]  # each with `path`, `text` and `command`
    waiting: list[dict[str, Any]]  # these also have `quiet_since` and `due`
    dismissed: list[dict[str, Any]]
    snapshot: dict[str, Any] | None  # like `newest`, for its newest snapshot
    left_out: LeftOut | None
    nan_weights: NanWeights | None
    gone: bool  # its directory is not on this node


@dataclass
class _Reports:
    """All that passes have left of one run."""

    snapshot: SnapshotReport | None = None
    directories: list[RunReport] = field(default_factory=list)


def runs_in(
    repository: Repository, directories: list[RunReport], repairs: Counter[str]
) -> list[RunStatus]:
    """`repairs` counts them by directory."""
    reports = SnapshotReports(repository).all()
    by_path = {report["path"]: report for report in reports if os.path.isdir(report["path"])}
    by_run: dict[str, _Reports] = {}
    for path, report in by_path.items():
        is_eventful = report["scope"] != "folder" or report["attention"] or report["left_out"]
        if _run_around(path, by_path) != path:
            continue
        if is_eventful or _is_a_run(repository, report["name"]):
            by_run[path] = _Reports(report)
    for directory in directories:
        path = _run_around(directory["path"], by_path)
        by_run.setdefault(path, _Reports(by_path.get(path))).directories.append(directory)

    runs = [_seen_run(repository, path, each) for path, each in by_run.items()]
    identities = {disk.identity_of(run["path"]) for run in runs} - {""}
    runs += _gone_runs(repository, identities)
    runs_by_path = {run["path"]: run for run in runs}
    for folder, number in repairs.items():
        nearest = next(filter(runs_by_path.__contains__, upwards(folder)), None)
        if nearest:
            runs_by_path[nearest]["repairs"] += number
    return sorted(runs, key=lambda run: run["name"])


def _run_around(folder: str, by_path: dict[str, SnapshotReport]) -> str:
    """As `Runs.around` has decided it."""
    around = [by_path[path] for path in upwards(folder) if path in by_path]
    for scope in ("job", "run"):
        for report in around:
            if report["scope"] == scope:
                return report["path"]
    return folder


def _seen_run(repository: Repository, path: str, reports: _Reports) -> RunStatus:
    snapshot = reports.snapshot
    directories = reports.directories
    left = [item for each in directories for item in each["left"]]
    times = [directory["checked"] for directory in directories]
    if snapshot:
        left += cast(list[Left], snapshot["attention"])
        times.append(snapshot["checked"])
    run = _new_run(snapshot["name"] if snapshot else directories[0]["name"], path, max(times))
    written = [each["written"] for each in directories if "written" in each]
    run["written"] = max(written, default=None)
    _add_findings(repository, run, left)
    if snapshot:
        run["left_out"] = snapshot["left_out"]
        run["nan_weights"] = snapshot["nan_weights"]
    try:
        _add_entries(repository, run, directories)
    except RunstowError as error:
        run["attention"].append({"path": path, "text": str(error), "command": "runstow verify"})

    is_written = any(outcome["state"] == "running" for outcome in left)
    if run["attention"]:
        run["state"] = "attention"
    elif is_written or any(map(liveness.is_held, {path, *(each["path"] for each in directories)})):
        run["state"] = "running"
    elif run["waiting"]:
        run["state"] = "waiting"
    return run


def _add_findings(repository: Repository, run: RunStatus, left: list[Left]) -> None:
    dismissals = Dismissals(repository)
    for item in left:
        if item["state"] == "running":
            continue
        wait = Wait(*item["wait"]) if "wait" in item else None
        text = wait.text if wait else item["text"]
        fields = {key: value for key, value in item.items() if key != "wait"}
        if dismissals.covers(Subject(item["path"], item["rule"], text)):
            run["dismissed"].append(fields | {"state": "dismissed", "text": text})
        elif item["state"] == "attention":
            run["attention"].append(fields)
        else:
            run["waiting"].append(fields | _times_of(wait, repository.clock.now()))


def _times_of(wait: Wait | None, now: float) -> dict[str, Any]:
    """With the quiet time as it is now, not as it was when the report was written."""
    if wait is None:
        return {"quiet_since": None, "due": None}
    due = wait.quiet_since + wait.seconds
    return {"text": wait.describe(now), "quiet_since": wait.quiet_since, "due": due}


def _add_entries(repository: Repository, run: RunStatus, directories: list[RunReport]) -> None:
    snapshots = repository.snapshots(run["name"])
    own = next((each.move for each in snapshots if each.source == run["path"]), None)
    heads = [repository.ref(each["ref"]).head() for each in directories if "ref" in each]
    _set_entries(run, own, [head for head in heads if head and head.hash])


def _gone_runs(repository: Repository, present: set[str]) -> Iterator[RunStatus]:
    """`present` has the identities of the directories that are listed. Those were only renamed."""
    for stored in repository.stored_runs():
        results = [head for head in stored.heads if _is_result(head)]
        snapshot = stored.snapshot
        path = _path_of(stored, results)
        if not path or os.path.isdir(path) or (snapshot and snapshot.directory in present):
            continue
        if results or _is_a_run(repository, stored.name):
            run = _new_run(stored.name, path, max(head.time.timestamp() for head in stored.heads))
            run["gone"] = True
            _set_entries(run, snapshot.move if snapshot else None, results)
            yield run


def _is_a_run(repository: Repository, name: str) -> bool:
    """Going by its last snapshot. A tag of a snapshot is no run, nor is a folder of settings."""
    try:
        taken = (each for each in repository.snapshots(name) if each.move.op == "agent")
        snapshot = next(taken, None)
        if snapshot is None or snapshot.scope != "folder":
            return snapshot is not None
        listing = repository.listing(snapshot)
    except RunstowError:  # It was never fetched, or `verify` names the damage.
        return False
    files = (path for path, item in listing.items() if item.node.kind == "file")
    return not all(map(checkpoint_names.is_setting_or_log, files))


def _is_result(head: Move) -> bool:
    """Whether the agent stored it, and not as a snapshot, a setting or a log."""
    if head.op != "agent" or head.expired or "snapshot" in head.record:
        return False
    return head.kind == "tree" or is_tensor_name(head.name or "")


def _path_of(stored: StoredRun, results: list[Move]) -> str:
    """Where a run was, or "" if no entry tells."""
    if stored.snapshot:
        return stored.snapshot.source
    for head in results:
        source = str(head.record.get("source", ""))
        within_run = head.ref.removeprefix(stored.name)
        # A series has its ref beside its checkpoints, or above them.
        for path in (source, os.path.dirname(source)):
            if path.endswith(within_run):
                return path.removesuffix(within_run)
        return os.path.dirname(source)
    return ""


def _new_run(name: str, path: str, checked: float) -> RunStatus:
    return RunStatus(
        name=name,
        path=path,
        checked=checked,
        written=None,
        state="ok",
        newest=None,
        repairs=0,
        attention=[],
        waiting=[],
        dismissed=[],
        snapshot=None,
        left_out=None,
        nan_weights=None,
        gone=False,
    )


def _set_entries(run: RunStatus, snapshot: Move | None, results: list[Move]) -> None:
    """The newest result is the last checkpoint, else the last artifact, else the snapshot."""
    newest = max(results, key=lambda head: ("step" in head.meta, head.time), default=snapshot)
    run["newest"] = _summary_of(newest)
    run["snapshot"] = _summary_of(snapshot)


def _summary_of(entry: Move | None) -> dict[str, Any] | None:
    return {key: entry.record[key] for key in ("ref", "hash", "time", "meta")} if entry else None
