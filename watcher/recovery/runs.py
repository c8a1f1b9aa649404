"""Which run a directory is part of. It goes by names, so it reads no file."""

import functools
import os
import time
from contextlib import suppress
from typing import NamedTuple

from runstow.store.repository import Repository, Scope, checkpoint_names
from runstow.store.system import disk, holds
from runstow.store.system.paths import is_within, upwards
from runstow.store.system.versions import FileVersion
from runstow.watcher.layouts import roles
from runstow.watcher.settings import Watch

# A sweep has thousands of numbered folders. If they are checkpoints, the highest few show it.
_NUMBERED_FOLDERS_TO_LIST = 3
_REMEMBER_SECONDS = 2
_REMEMBERED_FOLDERS = 1000
# On some filesystems, a second change within this time may leave a folder's times as they are.
_COARSEST_TIME_NS = 2 * 10**9


class Run(NamedTuple):
    """The directory that a snapshot is taken of, and its name."""

    path: str
    name: str
    scope: Scope


class Runs:
    """The runs of one watch. It remembers its answers for a moment, as siblings share them."""

    def __init__(self, repository: Repository, watch: Watch, job_folder: str) -> None:
        self._repository = repository
        self._watch = watch
        self._job_folder = job_folder
        self._scopes: dict[str, Scope] = {}
        self._forget_at = 0.0

    def around(self, folder: str) -> Run:
        """The nearest DIR of `runstow run`, or else the nearest run, or else the folder itself."""
        top = self._watch.path
        from_the_top = [path for path in upwards(folder) if is_within(path, top)][::-1]
        nearest: dict[Scope, str] = {}
        is_in_a_part = False
        for path in from_the_top:
            scope = self._scope_of(path)
            if scope == "job":
                nearest[scope] = path
            is_in_a_part = is_in_a_part or (path != top and _can_hold_no_run(path))
            is_part = path != top and roles.is_part_of_a_run(os.path.basename(path))
            if scope == "run" and not (is_in_a_part or is_part):
                nearest[scope] = path

        scope = "job" if "job" in nearest else "run" if nearest else "folder"
        path = nearest.get(scope, folder)
        return Run(path, self._watch.ref(path), scope)

    def _scope_of(self, path: str) -> Scope:
        now = self._repository.clock.monotonic()
        if now >= self._forget_at:
            self._scopes = {}
            self._forget_at = now + _REMEMBER_SECONDS
        scopes = self._scopes
        if path not in scopes:
            if self._is_a_jobs(path):
                scopes[path] = "job"
            else:
                scopes[path] = "run" if _shows_a_run(path) else "folder"
        return scopes[path]

    def _is_a_jobs(self, path: str) -> bool:
        """An agent must agree with `run` on this, or their snapshots would alternate."""
        if path == self._job_folder or holds.is_held(path, holds.SUPERVISED):
            return True
        if not self._repository.exists():
            return False
        newest = next(self._repository.open().snapshots(self._watch.ref(path)), None)
        return newest is not None and newest.scope == "job" and newest.source == path


def _can_hold_no_run(path: str) -> bool:
    name = os.path.basename(path)
    return name.startswith(".") or roles.is_temp(name) or _is_step_folder(path)


def _is_step_folder(path: str) -> bool:
    parent, name = os.path.split(path)
    if not any(map(str.isdigit, name)):
        return False
    file_names = _names_in(path)
    return checkpoint_names.step_of_folder(name, os.path.basename(parent), file_names) is not None


class _Signs(NamedTuple):
    """What the names in a directory say of whether it is a run."""

    is_run: bool
    # Else these folders in it must be looked into.
    highest_numbered: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()


def _shows_a_run(path: str) -> bool:
    """Whether a directory has checkpoints, a census or a dataset."""
    try:
        signs = _signs_in(path)
    except OSError:  # The walk meets the same error, and reports it.
        return False
    if signs.is_run:
        return True
    if any(_is_step_folder(f"{path}/{name}") for name in signs.highest_numbered):
        return True
    return any(_has_checkpoints(f"{path}/{name}") for name in signs.parts)


def _signs_in(path: str) -> _Signs:
    """A folder of 5,000 runs is asked about for each of them, so it is listed once per version."""
    version = FileVersion.of(os.stat(path))
    # The kernel dates changes by the system's own clock.
    if time.time_ns() - version.ctime_ns < _COARSEST_TIME_NS:
        return _read_signs(path)
    return _signs_of_version(path, version)


@functools.lru_cache(_REMEMBERED_FOLDERS)
def _signs_of_version(path: str, _version: FileVersion) -> _Signs:
    return _read_signs(path)


def _read_signs(path: str) -> _Signs:
    files, folders = _files_and_folders(path)
    if roles.has_census_or_dataset([*files, *folders]):
        return _Signs(is_run=True)
    if any(map(checkpoint_names.is_surely_checkpoint_file, files)):
        return _Signs(is_run=True)
    own_name = os.path.basename(path)
    if any(checkpoint_names.step_of_folder(name, own_name, ()) is not None for name in folders):
        return _Signs(is_run=True)
    numbered = [name for name in folders if name[-1].isdigit()]
    numbered.sort(key=lambda name: (len(name), name))
    return _Signs(
        is_run=False,
        highest_numbered=tuple(numbered[-_NUMBERED_FOLDERS_TO_LIST:]),
        parts=tuple(filter(roles.is_part_of_a_run, folders)),
    )


def _has_checkpoints(part: str) -> bool:
    try:
        files, _ = _files_and_folders(part)
    except OSError:
        return False
    return any(map(checkpoint_names.is_checkpoint_file, files)) or _shows_a_run(part)


def _files_and_folders(path: str) -> tuple[list[str], list[str]]:
    files: list[str] = []
    folders: list[str] = []
    with os.scandir(path) as entries:
        for entry in entries:
            names = folders if entry.is_dir(follow_symlinks=False) else files
            names.append(entry.name)
    return files, folders


def _names_in(path: str) -> list[str]:
    with suppress(OSError):
        return disk.list_names(path)
    return []
