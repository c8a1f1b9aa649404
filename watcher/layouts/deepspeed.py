"""DeepSpeed: global_stepN folders, each of which is committed when `latest` beside it names it."""

import os

from runstow.store.system.source import read_small
from runstow.watcher.layouts import saves, series
from runstow.watcher.layouts.findings import Action, Finding, SetAside, Unit, Write
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.saves import Framework, Save
from runstow.watcher.layouts.view import View

_LATEST = "latest"
_MAX_TAG_BYTES = 4096
_STATES = ("_model_states.pt", "_optim_states.pt")


def claim(view: View, free: set[str]) -> set[str]:
    return series.claim_families(view, free, lambda name: name.endswith(_STATES))


def look(view: View, names: set[str]) -> list[Unit]:
    units = series.look(view, names, _DEEPSPEED)
    # Older versions write it in place.
    if _committed_tag(view) == "" and len(units) == 1 and not units[0].findings:
        newest = series.families(view, names)[0][-1]
        path = view.folder.at(_LATEST)
        summary = f"point it at {newest}, as it is empty"
        actions = [_pointing_at(view, newest)]
        units[0].findings.append(Finding("pointer", path, summary, actions, blocks_resume=True))
    return units


def _committed_tag(view: View) -> str | None:
    """The folder that `latest` names, or None if there is no such file."""
    status = view.folder.files.get(_LATEST)
    if status is None or status.st_size > _MAX_TAG_BYTES:
        return None
    return os.fsdecode(read_small(view.folder.at(_LATEST), _MAX_TAG_BYTES)).strip("\0 \r\n")


def _lack(view: View, folder: Folder, whole: Save | None) -> str | None:
    if not any(name.endswith(_STATES) for name in folder.files):
        return "it has no model states"
    tag = _committed_tag(view)
    if tag == folder.name:
        return None
    if whole and whole.has_optimizer_state and not saves.has_optimizer_state(folder):
        return "it has no optimizer states"
    if tag is None:
        # A script may ask for no `latest`, and then only the folder before tells anything.
        return f"no {_LATEST} names it" if _is_only_one(view, folder) else None
    committed_step = series.step_of(tag)
    if committed_step is None or (series.step_of(folder.name) or 0) <= committed_step:
        return None
    written_ns = max(status.st_mtime_ns for _, status in folder.walk())
    if view.folder.files[_LATEST].st_mtime_ns > written_ns and _has_all_of(folder, whole):
        return None  # A person has moved it back.
    return f"{_LATEST} names {tag}"


def _is_only_one(view: View, folder: Folder) -> bool:
    return [folder.name] in series.families(view, view.folder.dirs)


def _has_all_of(folder: Folder, whole: Save | None) -> bool:
    return whole is None or len(folder.files) >= len(whole.folder.files)


def _on_set_aside(view: View, save: Save, whole: Save | None) -> list[Action]:
    if _committed_tag(view) != save.folder.name:
        return []
    if whole is None:
        return [SetAside(view.folder.at(_LATEST))]
    return [_pointing_at(view, whole.folder.name)]


def _pointing_at(view: View, tag: str) -> Action:
    return Write(view.folder.at(_LATEST), lambda sink: sink.write_each([os.fsencode(tag)]))


_DEEPSPEED = Framework(_lack, series.as_usual, lambda save: True, on_set_aside=_on_set_aside)
