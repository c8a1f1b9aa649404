"""The executor: it alone changes a run's files, and only after the journal says how."""

import errno
import os
import re
from collections.abc import Callable
from contextlib import suppress

from runstow.store.core.batch import Batch
from runstow.store.core.checksums import Record
from runstow.store.errors import RunstowError
from runstow.store.history import meta
from runstow.store.repository import End, Repository
from runstow.store.system import disk
from runstow.watcher.layouts.findings import Finding
from runstow.watcher.recovery import execution, models, repair_history, steps
from runstow.watcher.recovery.liveness import Judge
from runstow.watcher.recovery.own_changes import OwnChanges, Times
from runstow.watcher.recovery.repair_history import Repair
from runstow.watcher.recovery.steps import BusyFileError, Checked, Preparation, Step

_ROTATED = re.compile(r"checkpoint-[0-9]+")
_LASTING = (errno.EACCES, errno.EPERM, errno.ENOENT)


def perform(
    root: Repository,
    own_changes: OwnChanges,
    finding: Finding,
    header: Record,
    still_safe: Callable[[], object],
    neighbours: list[str],
    margin_bytes: int = 0,
    despite_readers: bool = False,
) -> Repair:
    """Carry out a finding's actions. The caller holds the gate of `header["dir"]`.

    `still_safe` raises if the writer has come back while the new bytes were made ready. A new file
    gets the owner and mode of its `neighbours`.
    """
    log = root.journal.path_for(header["dir"])
    folders = {os.path.dirname(action.path) for action in finding.actions}
    rotated = {f: disk.lstat(f) for f in folders if _ROTATED.fullmatch(os.path.basename(f))}
    times = {folder: status.st_mtime_ns for folder, status in rotated.items() if status}
    times_before = own_changes.expect_with_folders(action.path for action in finding.actions)

    def begin() -> tuple[Record, Checked]:
        with Batch(root) as batch:
            ready = Preparation(batch, neighbours, margin_bytes)
            try:
                for action in finding.actions:
                    ready.add(action)
                still_safe()
                ready.require_unchanged()
                lasting = folders | {step["path"] for step in ready.steps if step["after"]}
                record = header | {
                    "op": "begin",
                    "id": disk.random_id()[:12],
                    "dir_identity": repair_history.identity_of(header["dir"]),
                    "rule": finding.rule,
                    "path": finding.path,
                    "summary": finding.summary + ready.details.pop("remark", ""),
                    "details": meta.to_json(finding.details | ready.details),
                    "steps": ready.steps,
                    "holds": sorted(ready.holds),
                    "folder_times": times,
                    "times_before": {p: t for p, t in times_before.items() if p in lasting},
                }
                with batch.committed():
                    root.journal.begin(log, record)  # type: ignore[arg-type]
            except BaseException:
                ready.drop_temps()
                _keep_times(times)
                raise
        return record, ready.checked

    is_small = sum(getattr(action, "size_bytes", 0) for action in finding.actions) < 64 << 10
    record, checked = root.even_if_full(begin) if is_small else begin()
    repair = Repair(record, log)
    _finish(root, repair, repair.steps, checked, despite_readers)
    return repair


def _finish(
    root: Repository, repair: Repair, due: list[Step], checked: Checked, despite_readers: bool
) -> None:
    try:
        execution.carry_out(root, due, checked, despite_readers)
    except (BusyFileError, FileExistsError):
        abandon(root, repair)
        raise
    execution.restore_folder_attributes(repair.steps)
    _keep_times(repair.record["folder_times"])
    models.keep_under_ref(root, repair)
    folder = repair.record["dir"]
    end: End = {
        "op": "done",
        "id": repair.id,
        "left_as": repair.signature(folder),
        "left_in": folder,
    }
    root.journal.end(repair.journal_path, end)
    repair.state = "done"
    root.refill_reserve()


def _keep_times(times: dict[str, int]) -> None:
    for folder, mtime_ns in times.items():
        with suppress(OSError):
            os.utime(folder, ns=(mtime_ns, mtime_ns), follow_symlinks=False)


def abandon(root: Repository, repair: Repair) -> None:
    for step in repair.steps:
        execution.release_held(root, step)
        if "temp" in step:
            disk.remove(step["temp"])
    root.journal.end(repair.journal_path, {"op": "abandoned", "id": repair.id})


def resume(root: Repository, own_changes: OwnChanges, repair: Repair) -> bool:
    """Finish a repair whose process died, or give it up if the job has moved on since."""
    for step in repair.steps:
        execution.release_held(root, step)
    # Taken before the contents are checked, so that any change after that shows.
    checked = {step["path"]: disk.lstat(step["path"]) for step in repair.steps}
    states = [(step, steps.progress(root, step)) for step in repair.steps]
    due = [step for step, state in states if state == "due"]
    needed = filter(None, (step.get("temp") or step.get("kept_in") for step in due))
    is_possible = all(state for _, state in states) and all(map(os.path.exists, needed))
    if not is_possible or (due and _is_writer_back(root, own_changes, repair, due)):
        abandon(root, repair)
        return False
    for path, earlier in repair.record.get("times_before", {}).items():
        own_changes.expect(path, Times(*earlier))
    try:
        for step, progress in states:
            if progress == "done":
                _complete(step)
        _finish(root, repair, due, checked, despite_readers=True)
    except BusyFileError:
        return False
    except (OSError, RunstowError) as error:
        if getattr(error, "errno", None) in _LASTING:
            abandon(root, repair)
        raise
    return True


def _is_writer_back(
    root: Repository, own_changes: OwnChanges, repair: Repair, due: list[Step]
) -> bool:
    life = Judge(root.path, own_changes, single_host=True).life_of(repair.record["unit"])
    states = filter(None, (steps.state_of(step["path"]) for step in due))
    # A step that was cut short may have left its file with the time of that moment.
    own_ns = max((state["mtime_ns"] for state in states), default=0)
    is_newer = life.written_ns > max(own_ns, repair.record["newest_ns"] + 2 * 10**9)
    return life.state == "alive" or is_newer


def _complete(step: Step) -> None:
    """Finish a step whose process may have died before the fsync, the utime or the unlink."""
    if step["op"] == "edit":
        _keep_times({step["path"]: step["after"]["mtime_ns"]})
        disk.sync_path(step["path"])
    if "temp" in step:
        disk.remove(step["temp"])
    folder = os.path.dirname(step["path"])
    if os.path.isdir(folder):
        disk.sync_path(folder)
