"""Checkpoint runs: numbered .pt files, a pointer, an inventory, and CSVs committed by prefix."""

import os
from collections.abc import Iterator
from typing import Any

from runstow.store import objects
from runstow.store.errors import DamageError, FormatError, UnsupportedError
from runstow.store.formats import detect
from runstow.store.intake import Member
from runstow.store.runs import pointers
from runstow.store.runs.pointers import FOLDER, INVENTORY, POINTER
from runstow.store.text import count
from runstow.watcher.findings import Action, Artifact, Finding, SetAside, Unit, Write
from runstow.watcher.layouts import logs, loose
from runstow.watcher.site import Site

_MARKERS = (
    "final_checkpoint_metrics.json",
    "selected_checkpoint_metrics.json",
    "run_complete.json",
)
_LAST_WRITE = "events.jsonl"


def claim(site: Site, free: set[str]) -> set[str]:
    names = site.folder.peek(FOLDER) if FOLDER in free else {}
    is_numbered = any(pointers.CHECKPOINT.match(name) for name in names)
    return (
        (free - site.folder.dirs) | {FOLDER}
        if is_numbered or INVENTORY in names or _has_pointer(site, names)
        else set()
    )


def _has_pointer(site: Site, names: dict[str, os.stat_result]) -> bool:
    return POINTER in names and pointers.SCHEMA in (
        pointers.read_pointer(site.folder.at(FOLDER)) or {}
    )


class _Run:
    def __init__(self, site: Site) -> None:
        self.site, self.folder = site, site.folder.sub(FOLDER)
        self.ref = f"{site.watch.ref(site.path)}/{FOLDER}"
        steps = {name: pointers.step_of(name) for name in self.folder.files}
        self.steps = {name: step for name, step in steps.items() if step is not None}
        self.newest_first = sorted(self.steps, key=lambda name: -self.steps[name])
        self.facts = {name: self._facts(self.folder.at(name)) for name in self.steps}
        self.pointer = (
            pointers.read_pointer(self.folder.path) if POINTER in self.folder.files else None
        )
        has_summary = any(facts.get("summary") for facts in self.facts.values())
        self.is_known = has_summary or pointers.SCHEMA in (self.pointer or {}) or INVENTORY in steps

    def _facts(self, path: str) -> dict[str, Any]:
        def read() -> dict[str, Any]:
            try:
                return {"summary": pointers.summarize(detect.check(path))}
            except FormatError as error:
                return {"damage": str(error)}
            except UnsupportedError:
                return {}

        return self.site.once("checkpoint", [path], read)

    def sha256(self, name: str) -> str:
        path = self.folder.at(name)
        return self.site.once("sha256", [path], lambda: pointers.sha256_file(path))

    def problem(self, name: str) -> str | None:
        """Why a checkpoint is not usable."""
        facts = self.facts[name]
        if not facts.get("summary"):
            return str(facts.get("damage") or "its fields can't be read")
        return pointers.commit_problem(self.site.path, facts["summary"]["artifact_commits"])

    def pointed_at(self) -> str | None:
        """The checkpoint that the pointer names, if size and hash agree."""
        name = self.pointer["checkpoint"] if self.pointer else None
        if not self.pointer or name not in self.steps:
            return None
        is_same_size = self.pointer.get("size_bytes") == self.folder.files[name].st_size
        return name if is_same_size and self.pointer.get("sha256") == self.sha256(name) else None


def look(site: Site, names: set[str]) -> list[Unit]:
    run, files = _Run(site), site.folder.files
    unit = Unit([run.folder.at(max(run.folder.files, default="")), site.path])
    for name in run.newest_first:
        if "damage" not in run.facts[name]:
            member = Member(run.folder.files[name])
            unit.artifacts.append(Artifact(run.ref, run.folder.at(name), member, run.steps[name]))
    own_logs = logs.claim(site, names)
    others = logs.look(site, own_logs) + loose.look(site, names - own_logs - {FOLDER})
    for folder in run.folder.descend():
        others += loose.units(
            site, folder, folder.files.keys() - (run.steps if folder is run.folder else ())
        )
    if not run.is_known:
        unit.findings = _damage_reports(run)
    elif _MARKERS[2] in files and _LAST_WRITE in files:
        unit.findings = _finished(run)
        for finding in (finding for other in others for finding in other.findings):
            if finding.actions:
                finding.actions, finding.blocks_resume = [], False
                finding.summary = f"the run is finished, so nothing will {finding.summary}"
    else:
        unit.findings = [*_resume_point(run), *_leftovers(run)]
    if "manifest.json" in files and not files["manifest.json"].st_size:
        unit.findings.append(loose.damaged(site, site.folder.at("manifest.json"), "it is empty"))
    return [unit, *others]


def _damage_reports(run: _Run) -> list[Finding]:
    damaged = {name: facts["damage"] for name, facts in run.facts.items() if "damage" in facts}
    return [
        loose.damaged(run.site, run.folder.at(name), why, run.ref) for name, why in damaged.items()
    ]


def _finished(run: _Run) -> list[Finding]:
    findings = _damage_reports(run)
    if run.steps and not findings and not run.pointed_at():
        summary = "does not match a checkpoint; the run is finished, so it is left"
        findings.append(Finding("pointer", run.folder.at(POINTER), summary))
    return findings


def _resume_point(run: _Run) -> list[Finding]:
    folder = run.folder
    if odd := {POINTER, INVENTORY} & (folder.others.keys() | folder.dirs):
        return [Finding("pointer", folder.at(min(odd)), "is not a regular file, and is left alone")]
    try:
        inventory = pointers.read_inventory(folder.path)
    except FormatError as error:
        return [
            Finding("inventory", folder.at(INVENTORY), f"is damaged: {error}", blocks_resume=True)
        ]
    damaged = [name for name in run.newest_first if "damage" in run.facts[name]]
    if restores := [finding for name in damaged for finding in _restoring(run, name, inventory)]:
        return restores  # the next look sees them whole
    if not run.steps and not run.pointer:
        return []
    pointed = run.pointed_at()
    if pointed and not any(run.facts[pointed].values()):
        return _damage_reports(run)  # it is past a limit, and as its writer left it
    target = _choose(run, pointed, inventory)
    if target is None:
        newest = next(iter(run.newest_first), None)
        why = f"{newest}: {run.problem(newest)}" if newest else "the pointer's file is missing"
        name = newest or (run.pointer or {}).get("checkpoint", "")
        command = run.site.get_command(folder.at(os.path.basename(name)), run.ref)
        summary = f"has no usable checkpoint ({why})"
        return [Finding("no-checkpoint", folder.path, summary, command=command, blocks_resume=True)]
    findings = list(_pointing(run, target, pointed, inventory))
    for name in damaged:
        summary, path = (
            f"set it aside, as it is damaged: {run.facts[name]['damage']}",
            folder.at(name),
        )
        findings.append(Finding("checkpoint-damaged", path, summary, [SetAside(path)]))
    for path in pointers.born_after(
        run.site.path, run.facts[target]["summary"]["artifact_commits"]
    ):
        summary = f"set it aside, as it was begun after {target} and would stop the resume"
        findings.append(Finding("late-csv", path, summary, [SetAside(path)], blocks_resume=True))
    return findings


def _choose(run: _Run, pointed: str | None, inventory: dict[str, dict[str, str]]) -> str | None:
    is_pointer_good = pointed and not run.problem(pointed)
    for name in run.newest_first:
        if is_pointer_good and name == pointed:
            return name
        # A newer checkpoint that the inventory has was rolled back by hand.
        is_listed = name in inventory and inventory[name]["sha256"] == run.sha256(name)
        if not (is_pointer_good and is_listed) and not run.problem(name):
            return name
    return None


def _pointing(
    run: _Run, target: str, pointed: str | None, inventory: dict[str, dict[str, str]]
) -> Iterator[Finding]:
    folder, actions = run.folder, list[Action]()
    record = pointers.record(folder.at(target), run.facts[target]["summary"], run.sha256(target))
    if target == pointed:
        record |= run.pointer or {}
    else:
        known = inventory.get(target) or run.pointer or {}
        record["compatibility_hash"] = record["compatibility_hash"] or known.get(
            "compatibility_hash", ""
        )
        actions.append(_writing(folder.at(POINTER), pointers.pointer_bytes(record)))
    if inventory.get(target, {}).get("sha256") != record["sha256"]:
        data = pointers.inventory_with(folder.path, record)
        actions.append(_writing(folder.at(INVENTORY), data))
    if target != pointed:
        was = f"it named {run.pointer['checkpoint']}" if run.pointer else "it was missing or torn"
        was += " with a stale hash" if run.pointer and run.pointer["checkpoint"] == target else ""
        summary = f"point at {target} ({was})"
        yield Finding("pointer", folder.at(POINTER), summary, actions, blocks_resume=True)
    elif actions:
        yield Finding("inventory", folder.at(INVENTORY), f"add the row of {target}", actions)


def _writing(path: str, data: bytes) -> Write:
    return Write(path, lambda sink: sink.write_each([data]), len(data))


def _restoring(run: _Run, name: str, inventory: dict[str, dict[str, str]]) -> list[Finding]:
    site, path = run.site, run.folder.at(name)
    is_pointed = run.pointer and run.pointer["checkpoint"] == name
    recorded = ((run.pointer if is_pointed else inventory.get(name)) or {}).get("sha256")

    def has_recorded_hash(digest: str) -> bool:
        try:
            return bool(pointers.sha256(objects.read_blob(site.root, digest)) == recorded)
        except DamageError:
            return False

    copies = filter(has_recorded_hash, site.stored(run.ref, name)) if recorded else iter(())
    restore = site.restore(path, next(copies, None))
    summary = f"restore it from the store, as it is damaged: {run.facts[name]['damage']}"
    return [Finding("restore", path, summary, [restore], blocks_resume=True)] if restore else []


def _leftovers(run: _Run) -> Iterator[Finding]:
    top = run.site.folder
    markers = [top.at(name) for name in reversed(_MARKERS) if name in top.files]
    if markers and not os.path.lexists(top.at(_LAST_WRITE)):
        summary = (
            f"set aside {count(len(markers), 'completion marker')}, as {_LAST_WRITE} never followed"
        )
        yield Finding(
            "markers", markers[0], summary, list(map(SetAside, markers)), blocks_resume=True
        )
    folders = (top, run.folder)
    yield from loose.leftovers(
        {f.at(n) for f in folders for n in f.files if pointers.TEMP.fullmatch(n)}
    )
