"""What `status` says of a run's job: by its record, or else by who is writing there now."""

import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Literal, TypedDict

from runstow.store.repository import Repository
from runstow.store.system import processes
from runstow.store.system.paths import is_within
from runstow.watcher.recovery.jobs import JobSummary
from runstow.watcher.recovery.repair_history import Repair

JobState = Literal["running", "finished", "died"]


class JobDetails(TypedDict):
    """A run's present or last job. Times are seconds since 1970; what is not known is None."""

    command: str | None
    pid: int | None
    started: float | None
    ended: float | None
    why: str | None  # how it died
    step: int | None  # of the run's newest stored checkpoint
    repairs: list[dict[str, str]]  # those made since it died, oldest first


def unknown() -> JobDetails:
    return JobDetails(
        command=None, pid=None, started=None, ended=None, why=None, step=None, repairs=[]
    )


def of_record(summary: JobSummary, repairs: list[Repair]) -> JobDetails:
    """`repairs` are all of the run's, newest first."""
    details = unknown()
    details["command"] = summary.command or None
    details["pid"] = summary.pid
    details["started"] = summary.started
    details["ended"] = summary.ended
    details["why"] = summary.why or None
    if summary.state == "died":
        since = summary.ended or summary.started
        for repair in reversed(repairs):
            if datetime.fromisoformat(repair.record["time"]).timestamp() >= since:
                fields = repair.to_json()
                shown = ("id", "time", "path", "rule", "summary")
                details["repairs"].append({key: fields[key] for key in shown})
    return details


def of_writer(pid: int) -> JobDetails:
    details = unknown()
    details["command"] = shlex.join(processes.command_of(pid)) or None
    details["pid"] = pid
    process = processes.process(pid)
    if process:
        details["started"] = process.started
    return details


def writers_by_run(repository: Repository, run_of: Callable[[str], str | None]) -> dict[str, int]:
    """For each run that has a file open for writing, the lowest pid that has one.

    It asks /proc and not the files, so its cost doesn't grow with the runs.
    """
    found = []
    for pid in sorted(map(int, processes.pids())):
        for _, path in processes.open_for_writing(pid):
            run_path = run_of(path) if _may_be_a_jobs(repository, path) else None
            if run_path and not processes.is_runstow(pid):
                with suppress(OSError):  # It was deleted, or is another container's.
                    found.append((run_path, pid, processes.identity_of(os.lstat(path))))
    if not found:
        return {}
    ours = processes.own_output({identity for _, _, identity in found})
    writers: dict[str, int] = {}
    for run_path, pid, identity in found:
        if identity not in ours:
            writers.setdefault(run_path, pid)
    return writers


def _may_be_a_jobs(repository: Repository, path: str) -> bool:
    """A pipe is not, nor is a hidden file: an editor's swap file must not hide a death."""
    if not path.startswith("/") or is_within(path, repository.path):
        return False
    return not os.path.basename(path).startswith(".")
