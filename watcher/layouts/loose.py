"""Files that belong to no producer: tensor files, and the small files that are a run's context."""

import functools
import os
from collections.abc import Iterable

from runstow.store.repository import Member
from runstow.store.system.text import count
from runstow.store.tensors.formats.names import is_tensor_name
from runstow.watcher.layouts.findings import Artifact, Finding, SetAside, Unit, isolated
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.view import View

MAX_CONTEXT_BYTES = 64 << 20
MAX_CONTEXT_FILES = 200
_SETTINGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".md", ".py", ".sh")
_GROWING = (".jsonl", ".csv", ".tsv", ".txt", ".log", ".out", ".err")


def claim(view: View, free: set[str]) -> set[str]:
    return free - view.folder.dirs


def look(view: View, names: set[str]) -> list[Unit]:
    return units(view, view.folder, names)


def units(view: View, folder: Folder, names: Iterable[str]) -> list[Unit]:
    names = sorted(name for name in names if not name.startswith("."))
    tensors = [name for name in names if is_tensor_name(name) and ".tmp." not in name]
    small = [name for name in names if _is_context(name, folder.files[name])]
    # Thousands of small files are data, not context. Those that describe them have short names.
    small = (
        small
        if len(small) <= MAX_CONTEXT_FILES
        else [n for n in small if not any(map(str.isdigit, n))]
    )
    artifacts = [context(view, folder.at(name)) for name in small[:MAX_CONTEXT_FILES]]
    paths = map(folder.at, tensors)
    checked = [isolated(path, functools.partial(tensor_file, view, path)) for path in paths]
    return [*checked, Unit([], [], artifacts)]


def _is_context(name: str, status: os.stat_result) -> bool:
    is_known = name.endswith(_SETTINGS + _GROWING) or name.startswith("events.out.tfevents.")
    return is_known and 0 < status.st_size <= MAX_CONTEXT_BYTES


def context(view: View, path: str, length: int | None = None) -> Artifact:
    status = view.files[path]
    if length is None and not path.endswith(_SETTINGS):
        length = status.st_size
    member = Member(status, length)
    return Artifact(
        view.watch.ref(path), path, member, grows=True, is_context=True, settle_seconds=1
    )


def tensor_file(view: View, path: str) -> Unit:
    try:
        problem = view.damage(path)
    except PermissionError as error:
        return Unit([path], [Finding("unreadable", path, f"can't be read: {error.strerror}")])
    if problem:
        return Unit([path], [damaged(view, path, problem)])
    return Unit([path], [], [Artifact(view.watch.ref(path), path, Member(view.files[path]))])


def damaged(view: View, path: str, problem: str, ref: str | None = None) -> Finding:
    command = view.get_command(path, ref)
    return Finding("damaged-file", path, f"is damaged: {problem}", command=command, transient=True)


def leftovers(temps: set[str]) -> list[Finding]:
    paths = sorted(temps)
    summary = f"set aside {count(len(paths), 'leftover temp file')}"
    return [Finding("temp-files", paths[0], summary, list(map(SetAside, paths)))] if paths else []


def series_ref(view: View) -> str:
    """The one ref whose history is the checkpoints in this view."""
    ref = view.watch.ref(view.path)
    return ref if view.folder.name == "checkpoints" else f"{ref}/checkpoints"
