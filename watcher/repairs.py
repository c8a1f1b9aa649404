"""The executor: it alone changes a run's files, and only after the journal says how."""

import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from blake3 import blake3

from runstow.store import disk, journal, meta, names
from runstow.store.batch import Batch
from runstow.store.errors import RunstowError
from runstow.store.records import Record
from runstow.store.root import Root
from runstow.watcher import liveness, steps
from runstow.watcher.findings import Finding
from runstow.watcher.steps import BusyFileError, Preparation, Step

_ROTATED = re.compile(r"checkpoint-[0-9]+")
_LASTING = (errno.ENOTEMPTY, errno.EACCES, errno.EPERM, errno.ENOENT)


@dataclass
class Repair:
    record: Record
    state: str = "pending"  # or done, abandoned, undone
    # For an undone repair, the state in which the undo left its files.
    left_as: str = ""

    @property
    def id(self) -> str:
        return str(self.record["id"])

    @property
    def steps(self) -> list[Step]:
        return list(self.record["steps"])

    def to_json(self) -> dict[str, Any]:
        shown = ("id", "pass", "time", "dir", "path", "rule", "summary", "details", "undoes")
        files = [
            {key: step[key] for key in ("op", "path", "before", "after")} for step in self.steps
        ]
        return {key: self.record.get(key) for key in shown} | {"state": self.state, "steps": files}


def read(path: str) -> Iterator[Repair]:
    """The repairs in one journal, newest first."""
    ends: dict[str, Record] = {}
    undone: dict[str, str] = {}
    for record in journal.read(path):
        if not isinstance(record, dict):
            continue
        if record["op"] != "begin":
            ends[record["id"]] = record
            continue
        end = ends.pop(record["id"], {})
        repair = Repair(record, end.get("op", "pending"))
        if repair.id in undone:
            repair.state, repair.left_as = "undone", undone[repair.id]
        if record.get("undoes") and repair.state == "done":
            undone[record["undoes"]] = end["left_as"]
        yield repair


def of_site(root: Root, folder: str) -> list[Repair]:
    return list(read(journal.path_for(root, folder)))


def within(root: Root, folder: str) -> list[Repair]:
    """All repairs in or below `folder`, newest first."""
    every = (repair for path in journal.paths(root) for repair in read(path))
    found = [r for r in every if any(names.is_within(s["path"], folder) for s in r.steps)]
    return sorted(found, key=lambda repair: repair.record["time"], reverse=True)


def publication(history: list[Repair], path: str, status: os.stat_result) -> Repair | None:
    """The repair that published this very version of a census layer."""
    for repair in history:
        for step in repair.steps if repair.record["rule"] == "census-publish" else ():
            made = (step["path"], step["after"]["size"], step["after"]["mtime_ns"])
            if made == (path, status.st_size, status.st_mtime_ns):
                return repair
    return None


def signature(paths: list[str]) -> str:
    """Stands for the size and mtime of every file in `paths`, wherever they are copied."""
    states, todo = [], list(set(paths))
    while todo:
        path = todo.pop()
        if os.path.isdir(path) and not os.path.islink(path):
            todo += [f"{path}/{name}" for name in disk.list_names(path)]
        elif status := disk.lstat(path):
            states.append((path, status.st_size, status.st_mtime_ns))
    return blake3(ascii(sorted(set(states))).encode()).hexdigest(16)


def files_of(record: Record) -> list[str]:
    return list(record.get("files") or [record["path"], *(s["path"] for s in record["steps"])])


def stays_undone(history: list[Repair], finding: Finding) -> Repair | None:
    for repair in history:
        is_same = repair.record["path"] == finding.path and repair.state == "undone"
        if is_same and repair.left_as == signature(files_of(repair.record)):
            return repair
    return None


def perform(
    root: Root,
    finding: Finding,
    header: Record,
    still_safe: Callable[[], object],
    neighbour: str = "",
    margin_bytes: int = 0,
    despite_readers: bool = False,
) -> Repair:
    """Carry out a finding's actions. The caller holds the gate of `header["dir"]`.

    `still_safe` raises if the writer has come back while the new bytes were made ready.
    """
    log = journal.path_for(root, header["dir"])
    folders = {os.path.dirname(action.path) for action in finding.actions}
    rotated = {f: disk.lstat(f) for f in folders if _ROTATED.fullmatch(os.path.basename(f))}
    times = {folder: status.st_mtime_ns for folder, status in rotated.items() if status}

    def begin() -> Record:
        with Batch(root) as batch:
            ready = Preparation(batch, neighbour, margin_bytes)
            try:
                for action in finding.actions:
                    ready.add(action)
                still_safe()
                ready.require_unchanged()
                record = header | {
                    "op": "begin",
                    "id": disk.random_id()[:12],
                    "rule": finding.rule,
                    "path": finding.path,
                    "summary": finding.summary + ready.details.pop("remark", ""),
                    "details": meta.to_json(finding.details | ready.details),
                    "steps": ready.steps,
                    "holds": sorted(ready.holds),
                    "folder_times": times,
                }
                with batch.committed():
                    journal.append(root, log, record)
            except BaseException:
                ready.drop_temps()
                _keep_times(times)
                raise
        return record

    is_small = sum(getattr(action, "size_bytes", 0) for action in finding.actions) < 64 << 10
    record = root.even_if_full(begin) if is_small else begin()
    _finish(root, record, record["steps"], despite_readers)
    return Repair(record, "done")


def _finish(root: Root, record: Record, due: list[Step], despite_readers: bool) -> None:
    try:
        steps.carry_out(root, due, despite_readers)
    except (BusyFileError, FileExistsError):
        abandon(root, record)
        raise
    steps.dress_folders(record["steps"])
    _keep_times(record["folder_times"])
    end = {"op": "done", "id": record["id"], "left_as": signature(files_of(record))}
    journal.append(root, journal.path_for(root, record["dir"]), end)
    root.refill_reserve()


def _keep_times(times: dict[str, int]) -> None:
    for folder, mtime_ns in times.items():
        with suppress(OSError):
            os.utime(folder, ns=(mtime_ns, mtime_ns), follow_symlinks=False)


def abandon(root: Root, record: Record) -> None:
    for step in record["steps"]:
        if "temp" in step:
            disk.remove(step["temp"])
    end = {"op": "abandoned", "id": record["id"]}
    journal.append(root, journal.path_for(root, record["dir"]), end)


def resume(root: Root, repair: Repair) -> bool:
    """Finish a repair whose process died, or give it up if the job has moved on since."""
    record = repair.record
    states = [(step, steps.progress(root, step)) for step in repair.steps]
    due = [step for step, state in states if state == "due"]
    needed = [step.get("temp") or step.get("kept_in") for step in due]
    is_possible = all(state for _, state in states) and all(
        map(os.path.exists, filter(None, needed))
    )
    if is_possible and due:
        life = liveness.judge(record["unit"], root.path, single_host=True)
        own = max(
            (state["mtime_ns"] for s in due if (state := steps.state_of(s["path"]))), default=0
        )
        is_newer = life.newest_ns > max(own, record["newest_ns"] + 2 * 10**9)
        is_possible = life.state != "alive" and not is_newer
    if not is_possible:
        abandon(root, record)
        return False
    try:
        for step, progress in states:
            if progress == "done":  # its process may have died before the fsync, or the utime
                _settle(step)
        _finish(root, record, due, despite_readers=True)
    except (OSError, RunstowError) as error:
        if getattr(error, "errno", None) in _LASTING:
            abandon(root, record)
        raise
    return True


def _settle(step: Step) -> None:
    if step["op"] == "edit":
        _keep_times({step["path"]: step["after"]["mtime_ns"]})
        disk.sync_path(step["path"])
    if os.path.isdir(folder := os.path.dirname(step["path"])):
        disk.sync_path(folder)
