"""Checkpoint runs: numbered .pt files, a pointer, an inventory, and CSVs committed by prefix.

The repairs bring a run to where its trainer resumes from the newest usable checkpoint. A run that
is finished, or that some other program wrote, is only reported on.
"""

import functools
import os

from runstow.store.errors import DamageError, FormatError
from runstow.store.producers import commits, pointers, siblings
from runstow.store.producers.checkpoints import Checkpoints, read_metrics
from runstow.store.producers.pointers import (
    COMPLETE,
    EVENTS,
    FOLDER,
    INVENTORY,
    MANIFEST,
    POINTER,
    SCHEMA,
    Inventory,
    Summary,
)
from runstow.store.system.text import count
from runstow.watcher.layouts import log_marks, logs, loose
from runstow.watcher.layouts.findings import Action, Artifact, Finding, SetAside, Unit, Write
from runstow.watcher.layouts.view import View

# What the trainer writes as it ends, in this order, before its last write of EVENTS.
_MARKERS = ("final_checkpoint_metrics.json", "selected_checkpoint_metrics.json", COMPLETE)
_NO_CHECKPOINT = "no-checkpoint"


def claim(view: View, free: set[str]) -> set[str]:
    """A `checkpoints` folder with this trainer's names in it, and all the files beside it."""
    if FOLDER not in free or not _has_trainers_names(view):
        return set()
    return (free - view.folder.dirs) | {FOLDER}


def _has_trainers_names(view: View) -> bool:
    names = view.folder.peek(FOLDER)
    if INVENTORY in names or any(pointers.CHECKPOINT.match(name) for name in names):
        return True
    if POINTER not in names:
        return False
    pointer = pointers.read_pointer(view.folder.at(FOLDER))
    return pointer is not None and SCHEMA in pointer


class _Run(Checkpoints):
    """A run's checkpoints as a view lists them, with what is known of each."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.listing = view.folder.sub(FOLDER)
        hash_start = functools.partial(log_marks.sha256_of_start, view)
        super().__init__(view.path, self.listing.files, view.once, hash_start)
        self.ref = f"{view.watch.ref(view.path)}/{FOLDER}"
        # Both are by file name, newest first.
        self.damage: dict[str, str] = {}
        self.summaries: dict[str, Summary] = {}
        for name in self.newest_first:
            facts = self.facts(name)
            summary = facts.get("summary")
            if summary:
                self.summaries[name] = summary
            elif "damage" in facts:
                self.damage[name] = facts["damage"]

    def is_this_trainers(self) -> bool:
        """Whether more than the file names speaks for it. Other programs use those too."""
        names = self.listing.files
        if self.summaries or INVENTORY in names:
            return True
        if self.pointer and SCHEMA in self.pointer:
            return True
        if self.steps:
            return False
        # A first save that died leaves nothing but its temp.
        return any(
            pointers.CHECKPOINT.match(name) for name in names if pointers.TEMP.fullmatch(name)
        )

    def is_unchecked(self, name: str) -> bool:
        """Whether a checkpoint is neither damaged nor readable, as when it is past a limit."""
        return name not in self.summaries and name not in self.damage


def look(view: View, names: set[str]) -> list[Unit]:
    """The run as one unit, and then those of its logs and other files."""
    run = _Run(view)
    last_file = max(run.listing.files, default="")
    unit = Unit([run.at(last_file), view.path], artifacts=_artifacts(run))
    others = _other_units(run, names)
    unit.findings = _findings(run)
    manifest = view.folder.files.get(MANIFEST)
    if manifest and not manifest.st_size:
        unit.findings.append(loose.damaged(view, view.folder.at(MANIFEST), "it is empty"))
    return [unit, *others]


def _artifacts(run: _Run) -> list[Artifact]:
    artifacts = []
    for name, step in run.steps.items():
        if name in run.damage:
            continue
        artifact = Artifact(run.ref, run.at(name), run.view.member(run.listing.at(name)), step=step)
        artifact.read_metrics = functools.partial(read_metrics, run.at(name))
        artifacts.append(artifact)
    return artifacts


def _other_units(run: _Run, names: set[str]) -> list[Unit]:
    """The units of all that was claimed but the numbered checkpoints."""
    view = run.view
    log_names = logs.claim(view, names)
    units = logs.look(view, log_names) + loose.look(view, names - log_names - {FOLDER})
    for folder in run.listing.descend():
        other_names = set(folder.files)
        if folder is run.listing:
            other_names -= run.steps.keys()
        units += loose.units(view, folder, other_names)
    return units


def _findings(run: _Run) -> list[Finding]:
    if not run.is_this_trainers():
        return _damage_reports(run)
    if pointers.is_finished(run.run_folder):
        return _reports_on_finished(run)
    successor = _successor(run)
    if successor:
        summary = (
            f"is missing or stale, and is not repaired: the trainer has gone on in {successor},"
            " and would refuse two runs that can both be resumed. Move one of them away"
        )
        return [Finding("pointer-superseded", run.at(POINTER), summary, transient=True)]
    findings = _resume_findings(run)
    if any(finding.rule == _NO_CHECKPOINT for finding in findings):
        return findings  # A run that can't be resumed is left just as it is.
    return findings + _early_markers(run) + _leftover_temps(run)


def _damage_reports(run: _Run) -> list[Finding]:
    return [
        loose.damaged(run.view, run.at(name), problem, run.ref)
        for name, problem in run.damage.items()
    ]


def _reports_on_finished(run: _Run) -> list[Finding]:
    if run.damage:
        return _damage_reports(run)
    if not run.steps:
        return []
    not_repaired = "the run is finished, so it is left as it is"
    pointed = run.pointed_at()
    if not pointed:
        return [Finding("pointer", run.at(POINTER), f"does not match a checkpoint; {not_repaired}")]
    if run.is_unchecked(pointed):
        return []
    problem = run.problem(pointed)
    if problem:
        return [Finding("commit", run.at(pointed), f"{problem}; {not_repaired}")]
    return []


def _successor(run: _Run) -> str | None:
    """The sibling that the trainer began because it could not resume from this run's pointer."""
    if not run.steps or run.pointed_at():
        return None
    newest_record = next(iter(run.summaries.values()), run.pointer)
    compatibility_hash = newest_record.get("compatibility_hash") if newest_record else None
    return siblings.newer_attempt(run.run_folder, compatibility_hash)


def _resume_findings(run: _Run) -> list[Finding]:
    """What stands between the run and a resume from its newest usable checkpoint."""
    for name in (INVENTORY, POINTER):
        if name in run.listing.others or name in run.listing.dirs:
            return [Finding("pointer", run.at(name), "is not a regular file, and is left alone")]
    try:
        inventory = pointers.read_inventory(run.folder)
    except FormatError as error:
        return [Finding("inventory", run.at(INVENTORY), f"is damaged: {error}", blocks_resume=True)]
    restores = _restores(run, inventory)
    if restores:
        return restores  # The next look sees those files whole, and goes on from there.
    if not run.steps and not run.pointer:
        return []
    pointed = run.pointed_at()
    if pointed and run.is_unchecked(pointed):
        return _damage_reports(run)  # Its hash shows that it is as its writer left it.
    target = run.choose(inventory)
    if target is None:
        return [_no_checkpoint(run)]
    return (
        _record_repairs(run, target, inventory) + _set_damaged_aside(run) + _late_csvs(run, target)
    )


def _restores(run: _Run, inventory: Inventory) -> list[Finding]:
    """The repairs of those damaged checkpoints whose own bytes the store has."""
    findings = []
    for name, problem in run.damage.items():
        path = run.at(name)
        restore = run.view.restore(path, _copy_with_recorded_hash(run, name, inventory))
        if restore:
            summary = f"restore it from the store, as it is damaged: {problem}"
            findings.append(
                Finding("restore", path, summary, actions=[restore], blocks_resume=True)
            )
    return findings


def _copy_with_recorded_hash(run: _Run, name: str, inventory: Inventory) -> str | None:
    """A stored copy of a checkpoint that has the SHA-256 in the pointer or the inventory."""
    if run.pointer and run.pointer["checkpoint"] == name:
        recorded = run.pointer.get("sha256")
    else:
        recorded = inventory.get(name, {}).get("sha256")
    if not recorded:
        return None
    for digest in run.view.stored(run.ref, name):
        try:
            if pointers.sha256(run.view.read_stored(digest)) == recorded:
                return digest
        except DamageError:
            continue
    return None


def _no_checkpoint(run: _Run) -> Finding:
    """The report on a run that can't be resumed, with the command that fetches a stored copy."""
    name = ""
    if run.newest_first:
        name = run.newest_first[0]
    elif run.pointer:
        name = os.path.basename(run.pointer["checkpoint"])
    command = run.view.get_command(run.at(name), run.ref)
    summary = f"has no usable checkpoint ({run.why_none()})"
    return Finding(_NO_CHECKPOINT, run.folder, summary, command=command, blocks_resume=True)


def _record_repairs(run: _Run, target: str, inventory: Inventory) -> list[Finding]:
    """The repair that makes the pointer and the inventory name `target`, if they need one."""
    updates = run.updates(target, inventory)
    actions: list[Action] = [_write(run.at(name), data) for name, data in updates.items()]
    if POINTER in updates:
        summary = f"point at {target} ({_old_pointer(run, target)})"
        return [Finding("pointer", run.at(POINTER), summary, actions=actions, blocks_resume=True)]
    if INVENTORY in updates:
        summary = f"add the row of {target}"
        return [Finding("inventory", run.at(INVENTORY), summary, actions=actions)]
    return []


def _old_pointer(run: _Run, target: str) -> str:
    """What was wrong with the pointer, for the summary of its repair."""
    if not run.pointer:
        return "it was missing or torn"
    named = run.pointer["checkpoint"]
    if named == target:
        return f"it named {named} with a stale hash"
    return f"it named {named}"


def _write(path: str, data: bytes) -> Write:
    return Write(path, lambda sink: sink.write_each([data]), size_bytes=len(data))


def _set_damaged_aside(run: _Run) -> list[Finding]:
    findings = []
    for name, problem in run.damage.items():
        path = run.at(name)
        summary = f"set it aside, as it is damaged: {problem}"
        findings.append(Finding("checkpoint-damaged", path, summary, actions=[SetAside(path)]))
    return findings


def _late_csvs(run: _Run, target: str) -> list[Finding]:
    """The trainer refuses a CSV that its checkpoint says did not exist, even an empty one."""
    summary = f"set it aside, as it was begun after {target} and would stop the resume"
    paths = commits.logs_begun_later(run.run_folder, run.summaries[target]["artifact_commits"])
    return [
        Finding("late-csv", path, summary, actions=[SetAside(path)], blocks_resume=True)
        for path in paths
    ]


def _early_markers(run: _Run) -> list[Finding]:
    """Markers of an end that never came make the trainer fail, or skip the run as done."""
    top = run.view.folder
    markers = [top.at(name) for name in reversed(_MARKERS) if name in top.files]
    if not markers or os.path.lexists(top.at(EVENTS)):
        return []
    summary = f"set aside {count(len(markers), 'completion marker')}, as {EVENTS} never followed"
    actions: list[Action] = [SetAside(path) for path in markers]
    return [Finding("markers", markers[0], summary, actions=actions, blocks_resume=True)]


def _leftover_temps(run: _Run) -> list[Finding]:
    temps: set[str] = set()
    for folder in (run.view.folder, run.listing):
        temps.update(folder.at(name) for name in folder.files if pointers.TEMP.fullmatch(name))
    return loose.leftovers(temps)
