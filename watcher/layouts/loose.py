"""Files that belong to no producer: tensor files, and the small files that are a run's context."""

import functools
import os
from collections.abc import Iterable

from runstow.store.core.ingest import Member
from runstow.store.system.text import count
from runstow.store.tensors.formats.names import is_tensor_name
from runstow.watcher.layouts.findings import Artifact, Finding, SetAside, Unit, isolated
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.view import Site

MAX_CONTEXT_BYTES = 64 << 20
MAX_CONTEXT_FILES = 200
_SETTINGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".md", ".py", ".sh")
_GROWING = (".jsonl", ".csv", ".tsv", ".txt", ".log", ".out", ".err")


def claim(site: Site, free: set[str]) -> set[str]:
    return free - site.folder.dirs


def look(site: Site, names: set[str]) -> list[Unit]:
    return units(site, site.folder, names)


def units(site: Site, folder: Folder, names: Iterable[str]) -> list[Unit]:
    names = sorted(name for name in names if not name.startswith("."))
    tensors = [name for name in names if is_tensor_name(name) and ".tmp." not in name]
    small = [name for name in names if _is_context(name, folder.files[name])]
    # Thousands of small files are data, not context. Those that describe them have short names.
    small = (
        small
        if len(small) <= MAX_CONTEXT_FILES
        else [n for n in small if not any(map(str.isdigit, n))]
    )
    artifacts = [context(site, folder.at(name)) for name in small[:MAX_CONTEXT_FILES]]
    paths = map(folder.at, tensors)
    checked = [isolated(path, functools.partial(tensor_file, site, path)) for path in paths]
    return [*checked, Unit([], [], artifacts)]


def _is_context(name: str, status: os.stat_result) -> bool:
    is_known = name.endswith(_SETTINGS + _GROWING) or name.startswith("events.out.tfevents.")
    return is_known and 0 < status.st_size <= MAX_CONTEXT_BYTES


def context(site: Site, path: str, length: int | None = None) -> Artifact:
    status = site.files[path]
    if length is None and not path.endswith(_SETTINGS):
        length = status.st_size
    member = Member(status, length)
    return Artifact(
        site.watch.ref(path), path, member, grows=True, is_context=True, settle_seconds=1
    )


def tensor_file(site: Site, path: str) -> Unit:
    try:
        problem = site.damage(path)
    except PermissionError as error:
        return Unit([path], [Finding("unreadable", path, f"can't be read: {error.strerror}")])
    if problem:
        return Unit([path], [damaged(site, path, problem)])
    return Unit([path], [], [Artifact(site.watch.ref(path), path, Member(site.files[path]))])


def damaged(site: Site, path: str, problem: str, ref: str | None = None) -> Finding:
    command = site.get_command(path, ref)
    return Finding("damaged-file", path, f"is damaged: {problem}", command=command, transient=True)


def leftovers(temps: set[str]) -> list[Finding]:
    paths = sorted(temps)
    summary = f"set aside {count(len(paths), 'leftover temp file')}"
    return [Finding("temp-files", paths[0], summary, list(map(SetAside, paths)))] if paths else []


def series_ref(site: Site) -> str:
    """The one ref whose history is the checkpoints in this site."""
    ref = site.watch.ref(site.path)
    return ref if site.folder.name == "checkpoints" else f"{ref}/checkpoints"
