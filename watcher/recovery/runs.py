"""Which run a directory is part of. It goes by names, so it reads no file."""

import os
from contextlib import suppress
from typing import NamedTuple

from runstow.store.repository import Repository, Scope, checkpoint_names
from runstow.store.system import disk, holds
from runstow.store.system.paths import is_within, upwards
from runstow.watcher.layouts import roles
from runstow.watcher.settings import Watch

# A sweep has thousands of numbered folders. If they are checkpoints, the highest few show it.
_NUMBERED_FOLDERS_TO_LIST = 3
_REMEMBER_SECONDS = 2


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


def _shows_a_run(path: str) -> bool:
    """Whether a directory has checkpoints, a census or a dataset."""
    files, folders = _files_and_folders(path)
    if roles.has_census_or_dataset([*files, *folders]):
        return True
    if any(map(checkpoint_names.is_surely_checkpoint_file, files)):
        return True
    if _has_step_folders(path, folders):
        return True
    parts = [name for name in folders if roles.is_part_of_a_run(name)]
    return any(_has_checkpoints(f"{path}/{name}") for name in parts)


def _has_checkpoints(part: str) -> bool:
    files, _ = _files_and_folders(part)
    return any(map(checkpoint_names.is_checkpoint_file, files)) or _shows_a_run(part)


def _has_step_folders(path: str, folders: list[str]) -> bool:
    parent_name = os.path.basename(path)
    if any(checkpoint_names.step_of_folder(name, parent_name, ()) is not None for name in folders):
        return True
    numbered = [name for name in folders if name[-1].isdigit()]
    numbered.sort(key=lambda name: (len(name), name))
    highest = numbered[-_NUMBERED_FOLDERS_TO_LIST:]
    return any(_is_step_folder(f"{path}/{name}") for name in highest)


def _files_and_folders(path: str) -> tuple[list[str], list[str]]:
    files: list[str] = []
    folders: list[str] = []
    # The walk meets the same error, and reports it.
    with suppress(OSError), os.scandir(path) as entries:
        for entry in entries:
            names = folders if entry.is_dir(follow_symlinks=False) else files
            names.append(entry.name)
    return files, folders


def _names_in(path: str) -> list[str]:
    with suppress(OSError):
        return disk.list_names(path)
    return []
