"""Lightning: *.ckpt files, which form a series by their global_step."""

import functools
from typing import TypedDict

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.tensors.formats import detect
from runstow.watcher.layouts import loose
from runstow.watcher.layouts.findings import Artifact, Unit, isolated
from runstow.watcher.layouts.view import View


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
    facts = view.once("lightning", [path], lambda: _read_facts(path))
    series_ref = loose.series_ref(view)
    if "damage" in facts:
        return loose.unit_of_damaged(view, path, facts["damage"], series_ref)
    step = facts.get("global_step")
    ref = view.watch.ref(path) if step is None else series_ref
    artifact = Artifact(ref, path, view.member(path), step=step)
    if "epoch" in facts:
        artifact.meta["epoch"] = facts["epoch"]
    return Unit([path], artifacts=[artifact])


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
