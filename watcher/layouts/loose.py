"""Files that belong to no producer: tensor files, and the small files that are a run's context.

The other layouts use these rules too, for whatever they claim and have no rule of their own for.
"""

import functools
import os
from collections.abc import Iterable
from contextlib import suppress

from runstow.store.repository import SERIES, Member, checkpoint_names
from runstow.store.system.text import count
from runstow.store.tensors import scalars
from runstow.store.tensors.formats.names import is_model_name, is_state_name, is_tensor_name
from runstow.watcher.layouts import overwrites, roles
from runstow.watcher.layouts.findings import Action, Artifact, Finding, SetAside, Unit, isolated
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.view import View

MAX_CONTEXT_BYTES = 64 << 20
MAX_CONTEXT_FILES = 200  # In one folder.
# A setting is rewritten whole, and a log is appended to.
_SETTING_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".md", ".py", ".sh")
_CONTEXT_SUFFIXES = _SETTING_SUFFIXES + roles.LOG_SUFFIXES


def claim(view: View, free: set[str]) -> set[str]:
    return free - view.folder.dirs


def look(view: View, names: set[str]) -> list[Unit]:
    return units(view, view.folder, names)


def units(view: View, folder: Folder, names: Iterable[str]) -> list[Unit]:
    """A unit for each tensor file among `names` in `folder`, and one for all of the context."""
    visible = sorted(name for name in names if not name.startswith("."))
    artifacts = [context(view, folder.at(name)) for name in _context_names(folder, visible)]
    found = []
    for name in visible:
        path = folder.at(name)
        if is_tensor_name(name) and ".tmp." not in name:
            found.append(isolated(path, functools.partial(tensor_file, view, path)))
        elif _may_hold_state(name):
            found.append(isolated(path, functools.partial(_other_file, view, path)))
    found.append(Unit(roots=[], artifacts=artifacts))
    return found


def _may_hold_state(name: str) -> bool:
    """A dataset's million files are not worth opening."""
    if roles.is_temp(name) or checkpoint_names.is_setting_or_log(name):
        return False
    return is_state_name(name) or is_model_name(name) or checkpoint_names.is_checkpoint_file(name)


def _other_file(view: View, path: str) -> Unit:
    """A file that only its bytes show to be state is checked, and left to the run's snapshots."""
    with suppress(PermissionError):  # The snapshot reports it.
        problem = view.damage(path) if view.holds_state(path) else None
        if problem:
            return unit_of_damaged(view, path, problem)
    return Unit([])


def _context_names(folder: Folder, names: list[str]) -> list[str]:
    small = [name for name in names if _is_context(name, folder.files[name])]
    if len(small) > MAX_CONTEXT_FILES:
        # So many small files are data, not context. The few that describe them are not numbered.
        small = [name for name in small if not any(map(str.isdigit, name))]
    return small[:MAX_CONTEXT_FILES]


def _is_context(name: str, status: os.stat_result) -> bool:
    is_known = name.endswith(_CONTEXT_SUFFIXES) or name.startswith(roles.TENSORBOARD_PREFIX)
    return is_known and 0 < status.st_size <= MAX_CONTEXT_BYTES


def context(view: View, path: str, length: int | None = None) -> Artifact:
    """A setting or a log, or its first `length` bytes.

    A log is taken up to the size that was listed, so that its job may go on appending meanwhile.
    """
    status = view.files[path]
    if length is None and not path.endswith(_SETTING_SUFFIXES):
        length = status.st_size
    member = Member(status, length)
    ref = view.watch.ref(path)
    return Artifact(ref, path, member, grows=True, is_context=True, settle_seconds=1)


def tensor_file(view: View, path: str) -> Unit:
    """A tensor file as an artifact under its own ref, or else the report of what is wrong."""
    try:
        problem = view.damage(path)
    except PermissionError as error:
        finding = Finding("unreadable", path, f"can't be read: {error.strerror}")
        return Unit([path], findings=[finding])
    if problem:
        return unit_of_damaged(view, path, problem)
    artifact = Artifact(view.watch.ref(path), path, view.member(path))
    # It may be a census layer that was merged from what a dead job left, and is partial.
    artifact.takes_repair_details = path.endswith(".npz")
    artifact.read_metrics = functools.partial(scalars.metrics_of_file, path)
    return Unit([path], artifacts=[artifact])


def unit_of_damaged(view: View, path: str, problem: str, ref: str | None = None) -> Unit:
    """A damaged file may be a torn checkpoint, with a whole version in `ref` or in its own ref."""
    refs = [view.watch.ref(path), ref] if ref else [view.watch.ref(path)]
    finding = overwrites.torn_file(view, path, problem, refs)
    if finding:
        return Unit([view.run_path, path], [finding])
    return Unit([path], [damaged(view, path, problem, ref)])


def damaged(view: View, path: str, problem: str, ref: str | None = None) -> Finding:
    """The report on a damaged file, with the command for a copy in `ref` or in its own ref."""
    command = view.get_command(path, ref)
    return Finding("damaged-file", path, f"is damaged: {problem}", command=command, transient=True)


def leftovers(temps: set[str]) -> list[Finding]:
    """The one repair that sets aside all of these temp files, if there are any."""
    if not temps:
        return []
    paths = sorted(temps)
    summary = f"set aside {count(len(paths), 'leftover temp file')}"
    actions: list[Action] = [SetAside(path) for path in paths]
    return [Finding("temp-files", paths[0], summary, actions=actions)]


def series_ref(view: View) -> str:
    """The one ref whose history is the checkpoints in this view."""
    ref = view.watch.ref(view.path)
    if view.folder.name == SERIES:
        return ref
    return f"{ref}/{SERIES}"
