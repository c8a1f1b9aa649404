"""Checkpoint runs: numbered .pt files, a pointer, an inventory, and CSVs committed by prefix."""

import os
from collections.abc import Iterator

from runstow.store.errors import DamageError, FormatError
from runstow.store.producers import pointers, siblings
from runstow.store.producers.checkpoints import Checkpoints, Inventory
from runstow.store.producers.pointers import EVENTS, FOLDER, INVENTORY, POINTER
from runstow.store.repository import Member
from runstow.store.system.text import count
from runstow.watcher.layouts import logs, loose
from runstow.watcher.layouts.findings import Action, Artifact, Finding, SetAside, Unit, Write
from runstow.watcher.layouts.view import View

_MARKERS = (
    "final_checkpoint_metrics.json",
    "selected_checkpoint_metrics.json",
    pointers.COMPLETE,
)


def claim(view: View, free: set[str]) -> set[str]:
    names = view.folder.peek(FOLDER) if FOLDER in free else {}
    is_numbered = any(pointers.CHECKPOINT.match(name) for name in names)
    return (
        (free - view.folder.dirs) | {FOLDER}
        if is_numbered or INVENTORY in names or _has_pointer(view, names)
        else set()
    )


def _has_pointer(view: View, names: dict[str, os.stat_result]) -> bool:
    return POINTER in names and pointers.SCHEMA in (
        pointers.read_pointer(view.folder.at(FOLDER)) or {}
    )


class _Run(Checkpoints):
    def __init__(self, view: View) -> None:
        self.view, self.listing = view, view.folder.sub(FOLDER)
        super().__init__(view.path, self.listing.files, view.once)
        self.ref = f"{view.watch.ref(view.path)}/{FOLDER}"
        facts = {name: self.facts(name) for name in self.newest_first}
        self.damaged = {name: own["damage"] for name, own in facts.items() if "damage" in own}
        has_summary = any(own.get("summary") for own in facts.values())
        has_records = pointers.SCHEMA in (self.pointer or {}) or INVENTORY in self.listing.files
        has_temp = any(
            pointers.TEMP.fullmatch(n) and pointers.CHECKPOINT.match(n) for n in self.listing.files
        )
        self.is_known = has_summary or has_records or (has_temp and not self.steps)


def look(view: View, names: set[str]) -> list[Unit]:
    run, files = _Run(view), view.folder.files
    unit = Unit([run.at(max(run.listing.files, default="")), view.path])
    for name in run.steps.keys() - run.damaged.keys():
        member = Member(run.listing.files[name])
        unit.artifacts.append(Artifact(run.ref, run.at(name), member, run.steps[name]))
    own_logs = logs.claim(view, names)
    others = logs.look(view, own_logs) + loose.look(view, names - own_logs - {FOLDER})
    for folder in run.listing.descend():
        numbered = run.steps.keys() if folder is run.listing else set()
        others += loose.units(view, folder, folder.files.keys() - numbered)
    if not run.is_known:
        unit.findings = _damage_reports(run)
    elif pointers.is_finished(view.path):
        unit.findings = _finished(run)
    elif successor := _successor(run):
        summary = (
            f"is missing or stale, and is left so: the trainer has gone on in {successor},"
            " and would refuse two runs that can both be resumed. Move one of them away"
        )
        unit.findings = [Finding("pointer-superseded", run.at(POINTER), summary, transient=True)]
    else:
        unit.findings = _resume_point(run)
        if not any(finding.rule == "no-checkpoint" for finding in unit.findings):
            unit.findings += _leftovers(run)
    if "manifest.json" in files and not files["manifest.json"].st_size:
        unit.findings.append(loose.damaged(view, view.folder.at("manifest.json"), "it is empty"))
    return [unit, *others]


def _successor(run: _Run) -> str | None:
    """The sibling that the trainer began because this run's pointer failed it."""
    if not run.steps or run.pointed_at():
        return None
    summaries = (run.facts(name).get("summary") for name in run.newest_first)
    summary = next(filter(None, summaries), None) or run.pointer or {}
    return siblings.newer_attempt(run.run, summary.get("compatibility_hash"))


def _damage_reports(run: _Run) -> list[Finding]:
    return [loose.damaged(run.view, run.at(n), why, run.ref) for n, why in run.damaged.items()]


def _finished(run: _Run) -> list[Finding]:
    findings = _damage_reports(run)
    if run.steps and not findings and not run.pointed_at():
        summary = "does not match a checkpoint; the run is finished, so it is left"
        findings.append(Finding("pointer", run.at(POINTER), summary))
    elif (
        not findings
        and (name := run.pointed_at())
        and any(run.facts(name).values())
        and (why := run.problem(name))
    ):
        findings.append(
            Finding("commit", run.at(name), f"{why}; the run is finished, so it is left")
        )
    return findings


def _resume_point(run: _Run) -> list[Finding]:
    if odd := {POINTER, INVENTORY} & (run.listing.others.keys() | run.listing.dirs):
        return [Finding("pointer", run.at(min(odd)), "is not a regular file, and is left alone")]
    try:
        inventory = pointers.read_inventory(run.folder)
    except FormatError as error:
        return [Finding("inventory", run.at(INVENTORY), f"is damaged: {error}", blocks_resume=True)]
    if restores := [
        finding for name in run.damaged for finding in _restoring(run, name, inventory)
    ]:
        return restores  # the next look sees them whole
    if not run.steps and not run.pointer:
        return []
    if (pointed := run.pointed_at()) and not any(run.facts(pointed).values()):
        return _damage_reports(run)  # it is past a limit, and as its writer left it
    if (target := run.choose(inventory)) is None:
        name = next(iter(run.newest_first), None) or (run.pointer or {}).get("checkpoint", "")
        command = run.view.get_command(run.at(os.path.basename(name)), run.ref)
        summary = f"has no usable checkpoint ({run.why_none()})"
        return [Finding("no-checkpoint", run.folder, summary, command=command, blocks_resume=True)]
    findings = list(_pointing(run, target, inventory))
    for name, why in run.damaged.items():
        summary, path = f"set it aside, as it is damaged: {why}", run.at(name)
        findings.append(Finding("checkpoint-damaged", path, summary, [SetAside(path)]))
    for path in pointers.born_after(run.run, run.facts(target)["summary"]["artifact_commits"]):
        summary = f"set it aside, as it was begun after {target} and would stop the resume"
        findings.append(Finding("late-csv", path, summary, [SetAside(path)], blocks_resume=True))
    return findings


def _pointing(run: _Run, target: str, inventory: Inventory) -> Iterator[Finding]:
    updates = run.updates(target, inventory)
    actions: list[Action] = [_writing(run.at(name), data) for name, data in updates.items()]
    if POINTER in updates:
        was = f"it named {run.pointer['checkpoint']}" if run.pointer else "it was missing or torn"
        was += " with a stale hash" if run.pointer and run.pointer["checkpoint"] == target else ""
        summary = f"point at {target} ({was})"
        yield Finding("pointer", run.at(POINTER), summary, actions, blocks_resume=True)
    elif updates:
        yield Finding("inventory", run.at(INVENTORY), f"add the row of {target}", actions)


def _writing(path: str, data: bytes) -> Write:
    return Write(path, lambda sink: sink.write_each([data]), len(data))


def _restoring(run: _Run, name: str, inventory: Inventory) -> list[Finding]:
    view, path = run.view, run.at(name)
    is_pointed = run.pointer and run.pointer["checkpoint"] == name
    recorded = ((run.pointer if is_pointed else inventory.get(name)) or {}).get("sha256")

    def has_recorded_hash(digest: str) -> bool:
        try:
            return bool(pointers.sha256(view.read_stored(digest)) == recorded)
        except DamageError:
            return False

    copies = filter(has_recorded_hash, view.stored(run.ref, name)) if recorded else iter(())
    restore = view.restore(path, next(copies, None))
    summary = f"restore it from the store, as it is damaged: {run.damaged[name]}"
    return [Finding("restore", path, summary, [restore], blocks_resume=True)] if restore else []


def _leftovers(run: _Run) -> Iterator[Finding]:
    top = run.view.folder
    markers = [top.at(name) for name in reversed(_MARKERS) if name in top.files]
    if markers and not os.path.lexists(top.at(EVENTS)):
        summary = (
            f"set aside {count(len(markers), 'completion marker')}, as {EVENTS} never followed"
        )
        yield Finding(
            "markers", markers[0], summary, list(map(SetAside, markers)), blocks_resume=True
        )
    folders = (top, run.listing)
    yield from loose.leftovers(
        {f.at(n) for f in folders for n in f.files if pointers.TEMP.fullmatch(n)}
    )
