"""Taking repairs back. An undo is itself a repair, so it is journalled and destroys nothing."""

import functools
import os
from collections.abc import Iterator

from runstow.store.core import objects
from runstow.store.errors import ConflictError, ExpiredError, NotFoundError
from runstow.store.producers import holds
from runstow.store.repository import Repository
from runstow.store.system import disk
from runstow.store.system.paths import path_key
from runstow.store.system.text import shell_word
from runstow.watcher import watches
from runstow.watcher.layouts.findings import (
    Action,
    Edit,
    Finding,
    Outcome,
    Recreate,
    SetAside,
    Write,
)
from runstow.watcher.layouts.view import Site
from runstow.watcher.recovery import repair_history, repairs, steps
from runstow.watcher.recovery.liveness import Judge, Life
from runstow.watcher.recovery.own_changes import OwnChanges
from runstow.watcher.recovery.passes import Pass
from runstow.watcher.recovery.repair_history import Repair
from runstow.watcher.recovery.steps import Step
from runstow.watcher.settings import Mode


def undo(root: Repository, folder: str, repair_id: str | None = None) -> Iterator[Outcome]:
    folder = os.path.realpath(folder)
    own_changes = OwnChanges(root)
    history = repair_history.within(root.open(), folder)
    # An undo that was killed says which pass the user meant, even if its own part is complete.
    last = history[0].record if history and history[0].state == "pending" else {}
    for repair in history:
        if repair.state == "pending" and repair.record.get("undoes"):
            with holds.gate(repair.record["dir"]), own_changes.noting():
                if repairs.resume(root, own_changes, repair):
                    yield _outcome(repair)
    history = repair_history.within(root, folder)
    chosen = _choose(history, folder, repair_id, last.get("undoes"))
    # Chunks that were deleted live on in their .npz, which therefore has to stay.
    kept_in = {s["kept_in"]: r for r in history for s in r.steps if s["op"] == "discard"}
    checked: set[str] = set()
    for repair in chosen:
        for step in _reversible(root, repair, kept_in):
            if step["path"] not in checked:
                _require_unchanged(root, repair, step)
        checked |= {step["path"] for step in repair.steps}
    pass_id = disk.random_id()[:12]
    for repair in chosen:
        with holds.gate(repair.record["dir"]), own_changes.noting():
            yield from _undo_one(root, own_changes, repair, pass_id, kept_in)
    for path in {repair.record["dir"] for repair in chosen}:  # so that `status` knows
        looking = Pass(
            root,
            watches.around(
                root, path, (root.cache(f"runs/{path_key(path)}").read() or {}).get("name")
            ),
            Mode(repair=False, ingest=False),
        )
        for site in looking.sites(path, lambda _: False):
            if isinstance(site, Site):
                looking.tend(site)


def _choose(
    history: list[Repair], folder: str, wanted: str | None, begun: str | None
) -> list[Repair]:
    own = [repair for repair in history if not repair.record.get("undoes")]
    standing = [repair for repair in own if repair.state != "undone"]
    if wanted is not None:
        matches = [repair for repair in own if wanted and repair.id.startswith(wanted)]
        if len(matches) != 1:
            listing = f"`runstow repairs {shell_word(folder)}` lists them"
            raise NotFoundError(f"{len(matches) or 'no'} repairs have the id {wanted!r}; {listing}")
        if matches[0].state == "undone" and matches[0].id != begun:
            raise ConflictError(f"repair {matches[0].id} is already undone")
        return [repair for repair in matches if repair in standing]
    newest = [r for r in own if r.id == begun] or [r for r in standing if _has_effect(r)]
    if not newest:
        raise NotFoundError(f"no repair in {folder} is left to undo")
    return [repair for repair in standing if repair.record["pass"] == newest[0].record["pass"]]


def _has_effect(repair: Repair) -> bool:
    return repair.state == "done" or any(steps.is_at(s["path"], s["after"]) for s in repair.steps)


def _is_sole_copy(repair: Repair, step: Step, kept_in: dict[str, Repair]) -> bool:
    later = kept_in.get(step["path"])
    return bool(later and step["op"] == "write" and later.record["time"] >= repair.record["time"])


def _reversible(root: Repository, repair: Repair, kept_in: dict[str, Repair]) -> list[Step]:
    undoable = [step for step in reversed(repair.steps) if step["op"] != "discard"]
    if repair.state == "abandoned":  # the job came back, and what it wrote since is its own
        undoable = [step for step in undoable if steps.progress(root, step)]
    return [step for step in undoable if not _is_sole_copy(repair, step, kept_in)]


def _require_unchanged(root: Repository, repair: Repair, step: Step) -> None:
    held = step.get("cut") or (step["before"] or {}).get("hash")
    if not steps.progress(root, step):
        old = f"; the bytes that it took out are `runstow cat {held[:16]}`" if held else ""
        raise ConflictError(
            f"{step['path']} changed after repair {repair.id}; nothing was undone{old}"
        )
    if held and not steps.is_at(step["path"], step["before"]) and not objects.kind_of(root, held):
        raise ExpiredError(
            f"the old bytes of {step['path']} are no longer kept; nothing was undone"
        )


def _undo_one(
    root: Repository,
    own_changes: OwnChanges,
    repair: Repair,
    pass_id: str,
    kept_in: dict[str, Repair],
) -> Iterator[Outcome]:
    record = repair.record
    checked: steps.Checked = {}

    def require_no_writer() -> Life:
        life = Judge(root.path, own_changes, single_host=True).life_of(record["unit"])
        if life.state == "alive":
            raise ConflictError(f"{life.why}; stop the job before undoing {repair.id}")
        for path, status in checked.items():
            steps.require_version(path, status)
        return life

    life, actions = require_no_writer(), []
    if repair.state == "pending":
        repairs.abandon(root, repair)
    for step in _reversible(root, repair, kept_in):
        checked[step["path"]] = disk.lstat(step["path"])
        _require_unchanged(root, repair, step)
        if not steps.is_at(step["path"], step["before"]):
            actions.append(_inverse(root, step))
    finding = Finding("undo", record["path"], f"took back: {record['summary']}", actions)
    header = {"dir": record["dir"], "pass": pass_id, "unit": record["unit"], "undoes": repair.id}
    header |= {"newest_ns": life.written_ns, "files": repair.files}
    header["witnesses"] = record.get("witnesses", [])
    done = repairs.perform(
        root, own_changes, finding, header, require_no_writer, neighbours=[], despite_readers=True
    )
    stays = [step for step in repair.steps if _is_sole_copy(repair, step, kept_in)]
    if len(stays) < len(repair.steps):
        yield _outcome(done)
    for step in stays:
        old = (
            step["before"]
            and f"runstow get {step['before']['hash'][:16]} {shell_word(step['path'])}.old"
        )
        text = "stays, because it is now the only copy of its chunks' rows"
        yield Outcome("note", step["path"], text, command=old or "")


def _outcome(undoing: Repair) -> Outcome:
    record = undoing.record
    return Outcome("repaired", record["path"], record["summary"], "undo", record["undoes"])


def _inverse(root: Repository, step: Step) -> Action:
    path, before = step["path"], step["before"]
    if step["op"] == "edit":
        return Edit(path, step["offset"], functools.partial(objects.read_blob, root, step["cut"]))
    if before is None:
        return SetAside(path)
    if before["type"] != "file":
        return Recreate(path, before)
    digest = before["hash"]
    return Write(
        path, lambda sink: sink.write_each(objects.read_blob(root, digest)), before["size"], before
    )
