"""The executor: it alone changes a run's files, and only after the journal says how."""

import errno
import functools
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from runstow.store.errors import RunstowError
from runstow.store.repairs import file_states, steps
from runstow.store.repairs.file_states import BusyFileError, Checked
from runstow.store.repairs.preparation import SMALL_BYTES, Preparation
from runstow.store.repository import Begin, End, Repository, Step, meta
from runstow.store.system import disk
from runstow.watcher.layouts.findings import Finding, Write
from runstow.watcher.recovery import kept_folders
from runstow.watcher.recovery.liveness import Judge
from runstow.watcher.recovery.own_changes import OwnChanges, Times
from runstow.watcher.recovery.repair_history import Repair

# Trying again would not help with these, so the repair is given up.
_LASTING_ERRORS = (errno.EACCES, errno.EPERM, errno.ENOENT)


@dataclass
class Order:
    """A repair that has been decided on. The caller holds the gate of its directory."""

    finding: Finding
    directory: str
    pass_id: str
    unit: list[str]
    written_ns: int  # the newest mtime in the unit
    witnesses: list[tuple[str, int, int]]
    # Raises if the writer has come back while the new bytes were made ready.
    require_still_safe: Callable[[], object]
    neighbours: list[str] = field(default_factory=list)
    margin_bytes: int = 0
    despite_readers: bool = False  # edit a file even if another process has it open to read
    undoes: Repair | None = None


class Executor:
    """Prepares a repair, writes it to the journal, carries it out, and closes it there."""

    def __init__(self, repository: Repository, own_changes: OwnChanges) -> None:
        self._repository = repository
        self._content = repository.content
        self._own_changes = own_changes

    def perform(self, order: Order) -> Repair:
        writes = [action for action in order.finding.actions if isinstance(action, Write)]
        begin = functools.partial(self._begin, order, _mtimes_of(order.finding.keeps_mtime_of))
        if sum(write.size_bytes for write in writes) < SMALL_BYTES:
            repair, checked = self._repository.even_if_full(begin)
        else:
            repair, checked = begin()
        self._finish(repair, repair.steps, checked, despite_readers=order.despite_readers)
        return repair

    def _begin(self, order: Order, folder_times: dict[str, int]) -> tuple[Repair, Checked]:
        """Make all ready, and journal it. After an error, the run is as it was."""
        content, journal = self._repository.content, self._repository.journal
        journal_path = journal.path_for(order.directory)
        actions = order.finding.actions
        times_before = self._own_changes.expect_with_folders(action.path for action in actions)
        with content.batch() as batch:
            ready = Preparation(content, batch, order.neighbours, order.margin_bytes)
            try:
                for action in actions:
                    ready.add(action)
                order.require_still_safe()
                ready.require_unchanged()
                record = _record_of(order, ready, folder_times, times_before)
                with batch.committed():
                    journal.begin(journal_path, record)
            except BaseException:
                ready.drop_temps()
                _set_mtimes(folder_times)
                raise
        return Repair(record, journal_path), ready.checked

    def _finish(
        self, repair: Repair, due: list[Step], checked: Checked, *, despite_readers: bool
    ) -> None:
        try:
            steps.carry_out(self._content, due, checked, despite_readers=despite_readers)
        except (BusyFileError, FileExistsError):
            self.abandon(repair)
            raise
        steps.restore_folder_attributes(repair.steps)
        _set_mtimes(repair.record["folder_times"])
        kept_folders.keep_under_ref(self._repository, repair)
        folder = repair.record["dir"]
        signature = repair.signature(folder)
        end: End = {"op": "done", "id": repair.id, "left_as": signature, "left_in": folder}
        self._repository.journal.end(repair.journal_path, end)
        repair.state = "done"
        self._repository.refill_reserve()

    def abandon(self, repair: Repair) -> None:
        for step in repair.steps:
            steps.release_held(self._content, step)
            if "temp" in step:
                disk.remove(step["temp"])
        self._repository.journal.end(repair.journal_path, {"op": "abandoned", "id": repair.id})

    def resume(self, repair: Repair) -> bool:
        """Finish a repair whose process died. False if the job has moved on, and it is given up."""
        for step in repair.steps:
            steps.release_held(self._content, step)
        # Taken before the contents are checked, so that any change after that shows.
        checked = {step["path"]: disk.lstat(step["path"]) for step in repair.steps}
        by_progress: dict[str, list[Step]] = {"done": [], "due": [], "overtaken": []}
        for step in repair.steps:
            by_progress[file_states.progress_of(self._content, step)].append(step)
        due = by_progress["due"]
        if by_progress["overtaken"] or not self._can_go_on(repair, due):
            self.abandon(repair)
            return False
        for path, earlier in repair.record.get("times_before", {}).items():
            self._own_changes.expect(path, Times(*earlier))
        try:
            for step in by_progress["done"]:
                _complete(step)
            self._finish(repair, due, checked, despite_readers=True)
        except BusyFileError:
            return False
        except (OSError, RunstowError) as error:
            if isinstance(error, OSError) and error.errno in _LASTING_ERRORS:
                self.abandon(repair)
            raise
        return True

    def _can_go_on(self, repair: Repair, due: list[Step]) -> bool:
        """Whether the files that the steps need are still there, and the writer is still away."""
        if not due:
            return True
        needed = filter(None, (step.get("temp") or step.get("kept_in") for step in due))
        if not all(map(os.path.exists, needed)):
            return False
        judge = Judge(self._repository, self._own_changes, single_host=True)
        life = judge.life_of(repair.record["unit"])
        # A step that was cut short may have left its file with the time of that moment.
        states = filter(None, (file_states.state_of(step["path"]) for step in due))
        own_ns = max((state["mtime_ns"] for state in states), default=0)
        has_written = life.written_ns > max(own_ns, repair.record["newest_ns"] + 2 * 10**9)
        return life.state != "alive" and not has_written


def _record_of(
    order: Order, ready: Preparation, folder_times: dict[str, int], times_before: dict[str, Times]
) -> Begin:
    finding = order.finding
    details = finding.details | ready.details | kept_folders.details_for(finding)
    remark = details.pop("remark", "")
    # Only what outlasts the repair has times that matter.
    lasting = {os.path.dirname(action.path) for action in finding.actions}
    lasting.update(step["path"] for step in ready.steps if step["after"])
    record: Begin = {
        "id": disk.random_id()[:12],
        "pass": order.pass_id,
        "dir": order.directory,
        "dir_identity": disk.identity_of(order.directory),
        "witnesses": order.witnesses,
        "unit": order.unit,
        "newest_ns": order.written_ns,
        "rule": finding.rule,
        "path": finding.path,
        "summary": finding.summary + remark,
        "details": meta.to_json(details),
        "steps": ready.steps,
        "holds": sorted(ready.holds),
        "folder_times": folder_times,
        "times_before": {path: times for path, times in times_before.items() if path in lasting},
    }
    if order.undoes:
        record["undoes"] = order.undoes.id
        record["files"] = order.undoes.files
    return record


def _mtimes_of(folders: list[str]) -> dict[str, int]:
    statuses = {folder: disk.lstat(folder) for folder in folders}
    return {folder: status.st_mtime_ns for folder, status in statuses.items() if status}


def _set_mtimes(times: dict[str, int]) -> None:
    for path, mtime_ns in times.items():
        with suppress(OSError):
            os.utime(path, ns=(mtime_ns, mtime_ns), follow_symlinks=False)


def _complete(step: Step) -> None:
    """Finish a step whose process may have died before the fsync, the utime or the unlink."""
    if step["op"] == "edit" and step["after"]:
        _set_mtimes({step["path"]: step["after"]["mtime_ns"]})
        disk.sync_path(step["path"])
    if "temp" in step:
        disk.remove(step["temp"])
    folder = os.path.dirname(step["path"])
    if os.path.isdir(folder):
        disk.sync_path(folder)
