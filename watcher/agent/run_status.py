"""The runs that `status` lists: those that were seen here, and those that only the store has."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, cast

from runstow.store.errors import RunstowError
from runstow.store.repository import Move, Repository, StoredRun, checkpoint_names
from runstow.store.system import disk, holds
from runstow.store.system.paths import upwards
from runstow.store.tensors.formats.names import is_tensor_name
from runstow.watcher.agent import job_status
from runstow.watcher.agent.job_status import JobDetails, JobState
from runstow.watcher.recovery.dismissals import Dismissals, Subject
from runstow.watcher.recovery.jobs import JobRecords
from runstow.watcher.recovery.outcomes import Wait
from runstow.watcher.recovery.repair_history import Repair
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
    job: JobState | None
    job_details: JobDetails | None
    newest: dict[str, Any] | None  # `ref`, `hash`, `time` and `meta` of its newest result
    repairs: int
    attention: list[dict[str, Any]]  # each with `path`, `text` and `command`
    waiting: list[dict[str, Any]]  # these also have `quiet_since` and `due`
    dismissed: list[dict[str, Any]]
    snapshot: dict[str, Any] | None  # like `newest`, for its newest snapshot
    left_out: LeftOut | None
    nan_weights: NanWeights | None
    gone: bool  # its directory is not on this node
    stored: bool  # the store has anything of it
    partial: list[dict[str, Any]]  # its short layers: `ref`, `rows` and `rows_expected`


@dataclass
class _Reports:
    """All that passes and jobs have left of one run."""

    name: str
    snapshot: SnapshotReport | None = None
    directories: list[RunReport] = field(default_factory=list)
    job_seen: float = 0  # when its last job began or ended
    is_held: bool = False  # by a job, which may also hold a folder above it

    @property
    def folders(self) -> set[str]:
        return {directory["path"] for directory in self.directories}


def telling_heads(heads: list[Move]) -> list[Move]:
    """Of some heads of one run, those that give it the same status as all of them would."""
    telling = [max(heads, key=lambda head: head.time), *filter(_is_partial, heads)]
    results = [head for head in heads if _is_result(head)]
    if results:
        telling.append(results[0])  # It tells where the run was.
        telling.append(max(results, key=_recency))
    return telling


def runs_in(
    repository: Repository,
    stored_runs: list[StoredRun],
    directories: list[RunReport],
    repairs: list[Repair],
) -> list[RunStatus]:
    """`stored_runs` need only their `telling_heads`. `repairs` are the standing, newest first."""
    reports = _reports_by_run(repository, directories)
    _note_holds(reports)
    runs = [_seen_run(repository, path, each) for path, each in reports.items()]
    identities = {disk.identity_of(run["path"]) for run in runs} - {""}
    runs += _gone_runs(repository, stored_runs, identities)
    _add_heads(runs, stored_runs)

    repairs_by_run: dict[str, list[Repair]] = {run["path"]: [] for run in runs}
    for repair in repairs:
        nearest = next(filter(repairs_by_run.__contains__, upwards(repair.record["dir"])), None)
        if nearest:
            repairs_by_run[nearest].append(repair)
    writers = job_status.writers_by_run(repository, lambda path: _run_of_file(path, reports))
    for run in runs:
        path = run["path"]
        run["repairs"] = len(repairs_by_run[path])
        if not run["gone"]:
            _add_job(repository, run, reports[path], writers.get(path), repairs_by_run[path])
    return sorted(runs, key=lambda run: run["name"])


def _reports_by_run(repository: Repository, directories: list[RunReport]) -> dict[str, _Reports]:
    reports = SnapshotReports(repository).all()
    by_path = {report["path"]: report for report in reports if os.path.isdir(report["path"])}
    run_paths = [_run_around(directory["path"], by_path) for directory in directories]
    with_directories = set(run_paths)
    by_run: dict[str, _Reports] = {}
    for path, report in by_path.items():
        is_eventful = report["scope"] != "folder" or report["attention"] or report["left_out"]
        if _run_around(path, by_path) != path:
            continue
        if is_eventful or path in with_directories or _is_a_run(repository, report["name"]):
            by_run[path] = _Reports(report["name"], report)
    for directory, path in zip(directories, run_paths, strict=True):
        snapshot = by_path.get(path)
        name = snapshot["name"] if snapshot else directory["name"]
        by_run.setdefault(path, _Reports(name, snapshot)).directories.append(directory)

    records = JobRecords(repository)
    for record in records.all():
        path = record["path"]
        if not os.path.isdir(path) or _run_around(path, by_path) != path:
            continue
        # Each program that writes in a folder has a record. A finished `cp` makes no run of it.
        summary = records.summary_of(path)
        if summary and summary.state in ("running", "died"):
            found = by_run.setdefault(path, _Reports(record["name"], by_path.get(path)))
            found.job_seen = summary.ended or summary.started
    return by_run


def _run_of_file(path: str, reports: dict[str, _Reports]) -> str | None:
    """A mere folder has only its own files: a run below it may not be listed yet."""
    folder = os.path.dirname(path)
    nearest = next(filter(reports.__contains__, upwards(folder)), None)
    snapshot = reports[nearest].snapshot if nearest else None
    is_a_mere_folder = snapshot is not None and snapshot["scope"] == "folder"
    return None if is_a_mere_folder and nearest != folder else nearest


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
    run = _new_run(reports.name, path, max(times, default=reports.job_seen))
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
    elif is_written or reports.is_held:
        run["state"] = "running"
    elif run["waiting"]:
        run["state"] = "waiting"
    return run


def _note_holds(by_run: dict[str, _Reports]) -> None:
    """Runs share the folders above them, which are asked about only once."""
    is_held = functools.cache(holds.is_held)
    for path, reports in by_run.items():
        around = {above for folder in (path, *reports.folders) for above in upwards(folder)}
        reports.is_held = any(map(is_held, around))


def _add_job(
    repository: Repository,
    run: RunStatus,
    reports: _Reports,
    writer: int | None,
    repairs: list[Repair],
) -> None:
    """A writer that no record has is a later job than the recorded ones."""
    summary = JobRecords(repository).summary_of(run["path"], run["written"])
    is_recorded_as_running = summary is not None and summary.state == "running"
    if not is_recorded_as_running and (writer or reports.is_held):
        run["job"] = "running"
        details = job_status.of_writer(writer) if writer else job_status.unknown()
    elif summary:
        run["job"] = summary.state
        details = job_status.of_record(summary, repairs)
    else:
        return
    for entry in (run["snapshot"], run["newest"]):
        if entry and "step" in entry["meta"]:
            details["step"] = entry["meta"]["step"]
    run["job_details"] = details


def _add_heads(runs: list[RunStatus], stored_runs: list[StoredRun]) -> None:
    """Add what the heads of all of a run's refs tell."""
    heads = {stored.name: stored.heads for stored in stored_runs}
    for run in runs:
        own = heads.get(run["name"], [])
        run["stored"] = bool(own or run["newest"])
        for head in own:
            if _is_partial(head):
                rows = {key: head.meta.get(key) for key in ("rows", "rows_expected")}
                run["partial"].append({"ref": head.ref, **rows})


def _is_partial(head: Move) -> bool:
    meta = head.record["meta"]
    return meta.get("partial") is True and isinstance(meta.get("rows"), int)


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


def _gone_runs(
    repository: Repository, stored_runs: list[StoredRun], present: set[str]
) -> Iterator[RunStatus]:
    """`present` has the identities of the directories that are listed. Those were only renamed."""
    for stored in stored_runs:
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
        job=None,
        job_details=None,
        newest=None,
        repairs=0,
        attention=[],
        waiting=[],
        dismissed=[],
        snapshot=None,
        left_out=None,
        nan_weights=None,
        gone=False,
        stored=False,
        partial=[],
    )


def _set_entries(run: RunStatus, snapshot: Move | None, results: list[Move]) -> None:
    """The newest result is the last checkpoint, else the last artifact, else the snapshot."""
    newest = max(results, key=_recency, default=snapshot)
    run["newest"] = _summary_of(newest)
    run["snapshot"] = _summary_of(snapshot)


def _recency(result: Move) -> tuple[bool, str]:
    return "step" in result.record["meta"], result.record["time"]


def _summary_of(entry: Move | None) -> dict[str, Any] | None:
    return {key: entry.record[key] for key in ("ref", "hash", "time", "meta")} if entry else None
