"""Lightning: *.ckpt files, which form a series by their global_step."""

import functools
import os
from typing import TypedDict

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.repairs.file_states import existing_state_of
from runstow.store.system import disk
from runstow.store.system.source import open_file
from runstow.store.tensors.formats import detect
from runstow.watcher.layouts import lightning_metrics, loose
from runstow.watcher.layouts.findings import Artifact, Finding, Unit, Write, isolated
from runstow.watcher.layouts.view import View

_LAST = "last.ckpt"


class _Facts(TypedDict, total=False):
    """What reading a checkpoint showed: its damage, or whichever of its counters it has."""

    damage: str
    global_step: int
    epoch: int


def claim(view: View, free: set[str]) -> set[str]:
    return {name for name in free - view.folder.dirs if name.endswith(".ckpt")}


def look(view: View, names: set[str]) -> list[Unit]:
    """A unit for each file."""
    paths = [view.folder.at(name) for name in sorted(names)]
    return [isolated(path, functools.partial(_unit, view, path)) for path in paths]


def _unit(view: View, path: str) -> Unit:
    facts = _facts_of(view, path)
    series_ref = loose.series_ref(view)
    if "damage" in facts:
        unit = loose.unit_of_damaged(view, path, facts["damage"], series_ref)
        if not any(finding.actions for finding in unit.findings):
            return _replacing_last(view, path, facts["damage"]) or unit
        return unit
    step = facts.get("global_step")
    ref = view.watch.ref(path) if step is None else series_ref
    artifact = Artifact(ref, path, view.member(path), step=step)
    if "epoch" in facts:
        artifact.meta["epoch"] = facts["epoch"]
    artifact.read_metrics = functools.partial(lightning_metrics.read, path)
    artifact.is_repeat = os.path.basename(path) == _LAST
    return Unit([path], artifacts=[artifact])


def _replacing_last(view: View, path: str, problem: str) -> Unit | None:
    """A job resumes from last.ckpt alone, which it writes after the save's other file."""
    if os.path.basename(path) != _LAST or not view.has_job_died_in(path):
        return None
    others = map(view.folder.at, claim(view, set(view.folder.files)))
    steps = {other: _facts_of(view, other).get("global_step") for other in others}
    whole = [(step, other) for other, step in steps.items() if step is not None]
    if not whole:
        return None
    step, newest = max(whole)

    def copy(sink: disk.Sink) -> None:
        with open_file(newest) as source:
            sink.write_each(source.blocks())

    action = Write(path, copy, view.files[newest].st_size, existing_state_of(newest))
    summary = f"copy step {step} from {os.path.basename(newest)}, as a death tore it ({problem})"
    finding = Finding("overwritten", path, summary, actions=[action], blocks_resume=True)
    return Unit([view.run_path, path], [finding])


def _facts_of(view: View, path: str) -> _Facts:
    return view.once("lightning", [path], lambda: _read_facts(path))


def _read_facts(path: str) -> _Facts:
    try:
        fields = detect.check(path).fields
    except FormatError as error:
        return _Facts(damage=str(error))
    except UnsupportedError:
        return _Facts()
    facts = _Facts()
    for counter in ("global_step", "epoch"):
        if type(fields.get(counter)) is int:
            facts[counter] = fields[counter]
    return facts
