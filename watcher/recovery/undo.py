"""Taking repairs back. An undo is itself a repair, so it is journalled and destroys nothing."""

import functools
import os
from collections.abc import Iterator

from runstow.store import resuming
from runstow.store.errors import ConflictError, ExpiredError, NotFoundError
from runstow.store.repairs import file_states, steps
from runstow.store.repairs.actions import Action, Edit, Recreate, SetAside, Write
from runstow.store.repairs.file_states import Checked, is_at
from runstow.store.repository import Repository, Step
from runstow.store.system import disk, holds
from runstow.store.system.paths import upwards
from runstow.store.system.text import shell_word
from runstow.watcher import watches
from runstow.watcher.layouts.findings import Finding
from runstow.watcher.recovery import repair_history
from runstow.watcher.recovery.directory import RunDirectory
from runstow.watcher.recovery.executor import Executor, Order
from runstow.watcher.recovery.liveness import Judge, Life
from runstow.watcher.recovery.outcomes import Outcome
from runstow.watcher.recovery.own_changes import OwnChanges
from runstow.watcher.recovery.passes import Pass
from runstow.watcher.recovery.repair_history import Repair
from runstow.watcher.recovery.reports import RunReports
from runstow.watcher.settings import Mode


def undo(repository: Repository, folder: str, repair_id: str | None = None) -> Iterator[Outcome]:
    """Take back the last pass that changed `folder`, or the one repair `repair_id`."""
    folder = os.path.realpath(folder)
    undoer = _Undoer(repository.open())
    history = repair_history.within(repository, folder)
    # An undo that was killed says which pass the user meant, even if its own part is complete.
    begun = None
    if history and history[0].state == "pending":
        begun = history[0].record.get("undoes")
    yield from undoer.finish_interrupted(history)
    history = repair_history.within(repository, folder)
    if repair_id is None:
        chosen = _last_pass(history, folder, begun)
    else:
        chosen = _with_id(history, folder, repair_id, begun)
    yield from undoer.take_back(chosen, history)
    for path in {repair.record["dir"] for repair in chosen}:
        resuming.drop_undone_restore(repository, path, chosen[0].record["pass"])
        _update_status(repository, path)


def _with_id(history: list[Repair], folder: str, wanted: str, begun: str | None) -> list[Repair]:
    repairs = [repair for repair in history if not repair.is_undo]
    matches = [repair for repair in repairs if wanted and repair.id.startswith(wanted)]
    if len(matches) != 1:
        listing = f"`runstow repairs {shell_word(folder)}` lists them"
        raise NotFoundError(f"{len(matches) or 'no'} repairs have the id {wanted!r}; {listing}")
    repair = matches[0]
    if repair.state != "undone":
        return [repair]
    if repair.id != begun:
        raise ConflictError(f"repair {repair.id} is already undone")
    return []


def _last_pass(history: list[Repair], folder: str, begun: str | None) -> list[Repair]:
    standing = [repair for repair in history if not repair.is_undo and repair.state != "undone"]
    newest = next((repair for repair in history if repair.id == begun), None)
    newest = newest or next(filter(_has_changed_anything, standing), None)
    if newest is None:
        raise NotFoundError(f"no repair in {folder} is left to undo")
    return [repair for repair in standing if repair.record["pass"] == newest.record["pass"]]


def _has_changed_anything(repair: Repair) -> bool:
    if repair.state == "done":
        return True
    return any(is_at(step["path"], step["after"]) for step in repair.steps)


def _update_status(repository: Repository, path: str) -> None:
    report = RunReports(repository).read(path)
    watch = watches.around(repository, path, report["name"] if report else None)
    looking = Pass(repository, watch, Mode(repair=False, ingest=False))
    for directory in looking.directories(path, is_wanted=lambda _: False):
        if isinstance(directory, RunDirectory):
            looking.tend(directory)


class _Undoer:
    """Takes back repairs, as one pass."""

    def __init__(self, repository: Repository) -> None:
        self._content = repository.content
        self._own_changes = OwnChanges(repository)
        self._executor = Executor(repository, self._own_changes)
        self._judge = Judge(repository, self._own_changes, single_host=True)
        self._pass_id = disk.random_id()[:12]
        # For each file that has the content of discarded ones, the repair that discarded them.
        self._discards: dict[str, Repair] = {}

    def finish_interrupted(self, history: list[Repair]) -> Iterator[Outcome]:
        for repair in history:
            if repair.state != "pending" or not os.path.isdir(repair.record["dir"]):
                continue
            with holds.gate(repair.record["dir"]), self._own_changes.noting():
                if not repair.is_undo:
                    # A file on its way into the store would seem to be in neither place.
                    for step in repair.steps:
                        steps.release_held(self._content, step)
                elif self._executor.resume(repair):
                    yield _outcome_of(repair)

    def take_back(self, chosen: list[Repair], history: list[Repair]) -> Iterator[Outcome]:
        """All are checked before any is undone. Both lists are newest first."""
        for repair in history:
            for step in repair.steps:
                if step["op"] == "discard":
                    self._discards[step["kept_in"]] = repair
        changed_later: set[str] = set()
        for repair in chosen:
            for step in self._reversible(repair):
                if step["path"] not in changed_later:
                    self._require_possible(repair, step)
            changed_later.update(step["path"] for step in repair.steps)
        for repair in chosen:
            # A repair may have set its whole directory aside.
            folder = next(filter(os.path.isdir, upwards(repair.record["dir"])))
            with holds.gate(folder), self._own_changes.noting():
                undoing = self._take_back_one(repair)
            sole_copies = [step for step in repair.steps if self._is_sole_copy(repair, step)]
            if len(sole_copies) < len(repair.steps):
                yield _outcome_of(undoing)
            yield from map(_note_that_it_stays, sole_copies)

    def _is_sole_copy(self, repair: Repair, step: Step) -> bool:
        """Whether a step wrote a file whose sources were discarded since."""
        discarding = self._discards.get(step["path"])
        if discarding is None or step["op"] != "write":
            return False
        return discarding.record["time"] >= repair.record["time"]

    def _reversible(self, repair: Repair) -> Iterator[Step]:
        """The steps to take back, last first."""
        for step in reversed(repair.steps):
            if step["op"] == "discard" or self._is_sole_copy(repair, step):
                continue
            # If the job came back and the repair gave way, what it wrote since is its own.
            if repair.state != "abandoned" or not self._is_overtaken(step):
                yield step

    def _is_overtaken(self, step: Step) -> bool:
        return file_states.progress_of(self._content, step) == "overtaken"

    def _require_possible(self, repair: Repair, step: Step) -> None:
        path, before = step["path"], step["before"]
        old_bytes = step.get("cut")
        if not old_bytes and before:
            old_bytes = before.get("hash")
        if self._is_overtaken(step):
            text = f"{path} changed after repair {repair.id}; nothing was undone"
            if old_bytes:
                text += f"; `runstow cat {old_bytes[:16]}` prints the bytes that it took out"
            raise ConflictError(text)
        if old_bytes and not is_at(path, before) and not self._content.kind_of(old_bytes):
            raise ExpiredError(f"the old bytes of {path} are no longer kept; nothing was undone")

    def _take_back_one(self, repair: Repair) -> Repair:
        record = repair.record
        checked: Checked = {}

        def require_no_writer() -> Life:
            life = self._judge.life_of(record["unit"])
            if life.state == "alive":
                raise ConflictError(f"{life.why}; stop the job before undoing {repair.id}")
            for path, status in checked.items():
                file_states.require_version(path, status)
            return life

        life = require_no_writer()
        if repair.state == "pending":
            self._executor.abandon(repair)
        finding = Finding("undo", record["path"], f"took back: {record['summary']}")
        finding.keeps_mtime_of = list(record["folder_times"])
        for step in self._reversible(repair):
            checked[step["path"]] = disk.lstat(step["path"])
            self._require_possible(repair, step)
            if not is_at(step["path"], step["before"]):
                finding.actions.append(self._inverse(step))
        order = Order(
            finding,
            directory=record["dir"],
            pass_id=self._pass_id,
            unit=record["unit"],
            written_ns=life.written_ns,
            witnesses=record.get("witnesses", []),
            require_still_safe=require_no_writer,
            despite_readers=True,
            undoes=repair,
        )
        return self._executor.perform(order)

    def _inverse(self, step: Step) -> Action:
        path, before = step["path"], step["before"]
        if step["op"] == "edit":
            return Edit(path, step["offset"], functools.partial(self._content.read, step["cut"]))
        if before is None:
            return SetAside(path)
        if before["type"] != "file":
            return Recreate(path, before)

        def produce(sink: disk.Sink) -> None:
            sink.write_each(self._content.read(before["hash"]))

        return Write(path, produce, before["size"], like=before)


def _outcome_of(undoing: Repair) -> Outcome:
    record = undoing.record
    return Outcome("repaired", record["path"], record["summary"], "undo", record["undoes"])


def _note_that_it_stays(step: Step) -> Outcome:
    command = ""
    if step["before"]:
        command = f"runstow get {step['before']['hash'][:16]} {shell_word(step['path'])}.old"
    text = "stays, because it is now the only copy of the files that it was made from"
    return Outcome("note", step["path"], text, command=command)
