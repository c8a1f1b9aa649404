"""A run's files as they are now, and what the layouts say of them. Paths are within the run."""

import functools
import os
import stat
from collections.abc import Iterator

from blake3 import blake3

from runstow.store.repository import Checkpoint, Member, Plan, ReadMetrics, Scope, checkpoint_names
from runstow.store.system import disk
from runstow.store.system.paths import is_within
from runstow.watcher.layouts import roles
from runstow.watcher.layouts.findings import Artifact, Unit
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.recovery import walking
from runstow.watcher.recovery.directory import Context, RunDirectory
from runstow.watcher.recovery.outcomes import Outcome
from runstow.watcher.recovery.runs import Run
from runstow.watcher.recovery.snapshots.left_out import Reason


class Walk:
    """One listing of all of a run's directories. It reads no file."""

    def __init__(self, context: Context, run: Run) -> None:
        self.run = run
        self.directories: list[RunDirectory] = []
        self.unreadable: list[Outcome] = []
        self.apart: list[str] = []  # the subfolders that have snapshots of their own
        self._runs = context.runs
        for found in walking.directories(context.thorough(), run.path, self._is_part):
            if isinstance(found, Outcome):
                self.unreadable.append(found)
            else:
                self.directories.append(found)

    @property
    def scope(self) -> Scope:
        """A directory in which a layout claims a folder is a run, whatever the names in it."""
        has_claimed_folders = any(len(each.view.folders) > 1 for each in self.directories)
        return "run" if self.run.scope == "folder" and has_claimed_folders else self.run.scope

    def _is_part(self, path: str) -> bool:
        if self.run.scope == "job" or roles.is_temp(os.path.basename(path)):
            return True
        if self.run.scope == "run":
            is_part = self._runs.around(path).path == self.run.path
        else:
            is_part = _is_empty(path)
        if not is_part:
            self.apart.append(self.relative(path))
        return is_part

    def relative(self, path: str) -> str:
        return path.removeprefix(self.run.path).lstrip("/")

    def folders(self) -> Iterator[Folder]:
        for directory in self.directories:
            yield from directory.view.folders

    @functools.cached_property
    def fingerprint(self) -> str:
        """A short text that changes with anything that a snapshot could have."""
        of_directories = [directory.fingerprint for directory in self.directories]
        skipped = [folder.skipped for folder in self.folders()]
        unreadable = [outcome.path for outcome in self.unreadable]
        facts = ascii([self.run, of_directories, skipped, unreadable])
        return blake3(facts.encode()).hexdigest(12)


class Inventory:
    """What a snapshot could have of a walk. FileNotFoundError means that the walk is outdated.

    A layout *vouches* for the files of its artifacts. Whatever else it has a finding on is
    `flagged`: a torn file, a half-written folder, or scratch.
    """

    def __init__(self, walk: Walk, *, is_last_try: bool) -> None:
        self.walk = walk
        self.top = walk.run.path
        self.files: dict[str, os.stat_result] = {}
        self.links: dict[str, os.stat_result] = {}
        self.folders: dict[str, os.stat_result] = {}
        self.vouched: dict[str, Member] = {}
        self.flagged: set[str] = set()
        self.whole_folders: dict[str, Artifact] = {}  # the artifacts that are folders
        self.metric_readers: dict[str, ReadMetrics] = {}  # by the artifact's path
        self.excluded: dict[str, tuple[Reason, int]] = {}  # with the size of each
        self.unlisted: list[str] = []  # what `ignore` covers, environments and other stores
        self.is_name_taken = False  # by an artifact, so that snapshots need the spare name

        for directory in walk.directories:
            for found in directory.look(is_last_try=is_last_try):
                self._add_unit(directory, found.unit)
        listed = {folder.path for folder in walk.folders()}
        listed.update(outcome.path for outcome in walk.unreadable)
        listed.update(map(self.path_of, walk.apart))
        for folder in walk.folders():
            self._add_folder(folder, listed)
        self.checkpoints = self._find_checkpoints()
        self._exclude_hidden()

    def path_of(self, relative: str) -> str:
        return f"{self.top}/{relative}" if relative else self.top

    def is_log(self, relative: str) -> bool:
        """Whether a file is taken up to some length, so that its job may go on appending."""
        if roles.is_pointer(os.path.basename(relative)):
            return False
        member = self.vouched.get(relative)
        if member and member.length is not None:
            return True
        return roles.is_log(os.path.basename(relative))

    @functools.cached_property
    def resume_points(self) -> set[str]:
        """The files of its checkpoints, and the pointers to them."""
        pointers = {path for path in self.files if roles.is_pointer(os.path.basename(path))}
        return pointers | {path for path in self.checkpoints if not self.is_log(path)}

    def _add_unit(self, directory: RunDirectory, unit: Unit) -> None:
        for artifact in unit.artifacts:
            path = self.walk.relative(artifact.path)
            self.vouched.update(_members(path, artifact.plan))
            if not isinstance(artifact.plan, Member):
                self.whole_folders[path] = artifact
            if artifact.read_metrics:
                self.metric_readers[path] = artifact.read_metrics
            if artifact.ref == self.walk.run.name:
                self.is_name_taken = True

        problems = [finding for finding in unit.findings if not finding.is_note]
        if not problems:
            return
        paths = {root for root in unit.roots if root != directory.path}
        for finding in problems:
            paths.update(action.path for action in finding.actions)
            if finding.path != directory.path or directory.path in unit.roots:
                paths.add(finding.path)
            if finding.path == self.top and unit.roots:
                self.is_name_taken = True  # It will be an artifact once it is whole.
        inside = [path for path in paths if is_within(path, directory.path)]
        self.flagged.update(map(self.walk.relative, inside))

    def _add_folder(self, folder: Folder, listed: set[str]) -> None:
        relative = self.walk.relative(folder.path)
        is_in_temp = any(map(roles.is_temp, relative.split("/")))
        if not is_in_temp:
            self.folders[relative] = os.lstat(folder.path)
        for name, status in (folder.files | folder.others).items():
            path = f"{relative}/{name}" if relative else name
            if is_in_temp or roles.is_temp(name):
                self.excluded[path] = ("temporary", status.st_size)
            elif stat.S_ISREG(status.st_mode):
                self.files[path] = status
            elif stat.S_ISLNK(status.st_mode):
                self.links[path] = status
            else:
                self.excluded[path] = ("special", 0)

        store = self.walk.directories[0].context.repository.path
        passed_over = [folder.at(name) for name in folder.dirs if folder.at(name) not in listed]
        for path in [*folder.skipped, *passed_over]:
            if path != store:
                self.unlisted.append(self.walk.relative(path))

    def _find_checkpoints(self) -> dict[str, Checkpoint]:
        """A dataset's folders may be named like checkpoints, but its layout knows better."""
        datasets = [path for path, whole in self.whole_folders.items() if _is_dataset(whole)]
        found = checkpoint_names.checkpoints_among(self.files)
        return {
            path: checkpoint
            for path, checkpoint in found.items()
            if not (path in self.vouched and any(is_within(path, top) for top in datasets))
        }

    def _exclude_hidden(self) -> None:
        """Leave out hidden files, unless they are in an artifact or in a checkpoint's folder."""
        watch = self.walk.directories[0].context.watch
        is_all_hidden = self.walk.run.scope == "folder" and _is_hidden(watch.relative(self.top))
        for listed in (self.files, self.links):
            for path in [path for path in listed if is_all_hidden or _is_hidden(path)]:
                checkpoint = self.checkpoints.get(path)
                is_in_checkpoint = checkpoint is not None and not _is_hidden(checkpoint.path)
                if path not in self.vouched and (is_all_hidden or not is_in_checkpoint):
                    self.excluded[path] = ("hidden", listed.pop(path).st_size)
                    self.checkpoints.pop(path, None)

        hidden_folders = set(filter(_is_hidden, self.folders))
        if hidden_folders:
            in_use = {above for path in [*self.files, *self.links] for above in folders_above(path)}
            for folder in hidden_folders - in_use:
                del self.folders[folder]


def folders_above(path: str) -> Iterator[str]:
    """The folders around a path within a run, nearest first. The last is the run, which is ""."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def _members(path: str, plan: Member | Plan) -> Iterator[tuple[str, Member]]:
    if isinstance(plan, Member):
        yield path, plan
    else:
        for name, inner in plan.items():
            yield from _members(f"{path}/{name}" if path else name, inner)


def _is_dataset(artifact: Artifact) -> bool:
    """Whether a folder's layout describes it, and not by a step."""
    return bool(artifact.meta) and artifact.step is None and "step" not in artifact.meta


def _is_hidden(path: str) -> bool:
    might_be = path.startswith(".") or "/." in path
    return might_be and any(map(roles.is_hidden, path.split("/")))


def _is_empty(folder: str) -> bool:
    try:
        return not disk.list_names(folder)
    except OSError:
        return False
