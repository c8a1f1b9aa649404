"""What a layout is given: one directory, and what is known of its files. It can change nothing."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from runstow.store.errors import RunstowError, UnsupportedError
from runstow.store.repository import Member, Move, Plan, Repository, Snapshot
from runstow.store.system import disk
from runstow.store.system.text import shell_word
from runstow.store.system.versions import digest_of_versions
from runstow.store.tensors.formats import detect
from runstow.store.tensors.formats.names import is_shard_name, is_state_name
from runstow.store.tensors.formats.tensor import Contents
from runstow.watcher.layouts.findings import Write
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.memo import Memo
from runstow.watcher.layouts.past import Death as Death
from runstow.watcher.layouts.past import Past
from runstow.watcher.settings import Mode, Watch

_T = TypeVar("_T")
# Raise this whenever a check would judge the same bytes differently: it ends remembered verdicts.
RULES_VERSION = 2


class EarlierRepair(NamedTuple):
    """A repair that was made, with the rule, path and details of its finding."""

    id: str
    rule: str
    path: str
    details: dict[str, Any]


class View:
    """A directory with the folders that layouts have claimed in it, as they were listed.

    `folder` is the directory itself, `folders` has the claimed ones too, and `files` has the
    regular files of them all, by path. `watch` has the settings, and gives ref names.

    If `may_postpone`, nothing is repaired and no snapshot is taken by this look alone. A layout may
    then put off costly checks of files that keep growing, if it offers none of them as an artifact.
    """

    def __init__(
        self,
        folder: Folder,
        watch: Watch,
        mode: Mode,
        memo: Memo,
        repository: Repository,
        repair_that_wrote: Callable[[str, os.stat_result], EarlierRepair | None],
        death_in: Callable[[str], Death | None],
        run_around: Callable[[str], str],
        has_job_died: Callable[[str, float], bool],
        may_postpone: bool,
    ) -> None:
        self.path = folder.path
        self.folder = folder
        self.folders: list[Folder] = []
        self.files: dict[str, os.stat_result] = {}
        self.watch = watch
        self.memo = memo
        self.is_unattended = mode.unattended  # nobody has asked for this look
        self.job_folder = mode.job_folder  # under `run`, its DIR
        self.job_succeeded = mode.job_succeeded  # `run` has just seen the job exit with 0
        self.booted_at = mode.booted_at
        self.may_postpone = may_postpone
        self.postponed_until: float | None = None
        self.unlisted: set[str] = set()  # the claimed folders that `folders` lacks for now
        self.now = repository.clock.now()
        self._repository = repository
        self._repair_that_wrote = repair_that_wrote
        self.death_in = death_in
        self._run_around = run_around
        self._has_job_died = has_job_died
        self._included: set[str] = set()
        self._add(folder)

    @functools.cached_property
    def run_path(self) -> str:
        """The run's whole directory. As a unit's root, it lets an open log show a live job."""
        return self._run_around(self.path)

    @functools.cached_property
    def past(self) -> Past:
        """The versions of the run's files that were stored earlier."""
        return Past(self._repository, self.run_path, self.watch.ref(self.run_path), self.death_in)

    def postpone(self, until: float) -> None:
        """Ask for another look at this time, in seconds since 1970, though nothing may change."""
        self.postponed_until = min(until, self.postponed_until or until)

    def leave_unlisted(self, names: set[str], until: float) -> None:
        """In a claim: put off the listing of the folders among `names`, and all that needs it."""
        self.unlisted |= names & self.folder.dirs
        self.memo.keep_unused()
        self.postpone(until)

    def include(self, names: set[str]) -> None:
        """Take in the folders among `names`. The engine calls this after each claim."""
        for name in sorted((names & self.folder.dirs) - self._included - self.unlisted):
            self._included.add(name)
            # The layout that claims it meets the same error, and reports it.
            with suppress(OSError, RunstowError):
                for folder in self.folder.sub(name).descend():
                    self._add(folder)

    def _add(self, folder: Folder) -> None:
        self.folders.append(folder)
        for name, status in folder.files.items():
            self.files[f"{folder.path}/{name}"] = status

    def version_of(self, paths: Iterable[str]) -> str:
        """A short text that changes with any of these files."""
        statuses = ((path, self.files.get(path) or disk.lstat(path)) for path in paths)
        return digest_of_versions(statuses)

    def once(self, what: str, paths: list[str], work: Callable[[], _T]) -> _T:
        """The JSON result of `work`, which is run again only when one of `paths` has changed."""
        version = f"{RULES_VERSION}:{self.version_of(paths)}"
        return self._remembered(what, paths[0], version, work)

    def _remembered(self, what: str, path: str, version: str, work: Callable[[], _T]) -> _T:
        key = self._memo_key(what, path)
        if not self.memo.has(key, version):
            self.memo.remember(key, version, work())
        value: _T = self.memo.recall(key, version)
        return value

    def _memo_key(self, what: str, path: str) -> str:
        return f"{what}:{path.removeprefix(self.path)}"

    def holds_state(self, path: str) -> bool:
        """Whether a file holds weights or a job's other state, or by its name should."""
        if is_state_name(os.path.basename(path)):
            return True
        try:
            return self.once("holds state", [path], lambda: detect.holds_state(path))
        except PermissionError:
            return False

    def damage(self, path: str) -> str | None:
        """What the format check holds against a file of any name."""
        return self.once("damage", [path], lambda: detect.damage(path))

    def has_holes(self, path: str) -> bool:
        """Whether part of a file was never written. Ask before reading it: XFS then forgets."""
        # So this answer is kept when the rules change.
        return self._remembered("holes", path, self.version_of([path]), lambda: _has_holes(path))

    def forget_checks(self, path: str) -> None:
        """Drop the answers of `damage` and `has_holes`, for a layout that keeps its own record."""
        for what in ("damage", "holes"):
            self.memo.forget(self._memo_key(what, path))

    def member(self, path: str) -> Member:
        """For an artifact: a file, in the version that was listed."""
        return Member(self.files[path])

    def plan(self, folder: Folder, names: set[str] | None = None) -> Plan:
        """For an artifact: `names` in `folder`, or all of it, as it was listed."""
        if names is None:
            links = {name for name in folder.others if os.path.islink(folder.at(name))}
            names = folder.dirs | folder.files.keys() | links
        plan: dict[str, Member | Plan] = {}
        for name in names:
            if name in folder.dirs:
                plan[name] = self.plan(folder.sub(name))
            else:
                plan[name] = Member(folder.files.get(name) or folder.others[name])
        return plan

    def repair_that_wrote(self, path: str) -> EarlierRepair | None:
        """The repair that made this very version of a file, if one did."""
        return self._repair_that_wrote(path, self.files[path])

    def has_job_died_in(self, path: str) -> bool:
        """Whether the run's last job was seen to die as it wrote this file or folder."""
        return self.death_in(path) is not None

    def has_job_died_since(self, moment: float) -> bool:
        """Whether any job that wrote in this directory was seen to die after that time."""
        return self._has_job_died(self.path, moment)

    def entries(self, ref: str) -> Iterator[Move]:
        """A ref's history, newest first, without a run's snapshots under the same name."""
        if self._repository.exists():
            moves = self._repository.open().ref(ref).moves()
            yield from (move for move in moves if not Snapshot.of(move))

    def stored(self, ref: str, name: str | None = None) -> Iterator[str]:
        """The hashes that `ref` holds or held, under the file name `name`, newest first."""
        for entry in self.entries(ref):
            is_named = name is None or name == entry.name
            if entry.hash and is_named and self._repository.content.kind_of(entry.hash):
                yield entry.hash

    def read_stored(self, digest: str) -> Iterator[bytes]:
        return self._repository.content.read(digest)

    def stored_contents(self, digest: str) -> Contents | None:
        """What the headers of a stored file list, if it is a sound tensor file."""
        with self._repository.content.open(digest) as source:
            return detect.read_if_sound(source)

    def is_stored_whole(self, digest: str, name: str = "") -> bool:
        """Whether the store has a file, and its headers don't show it to be torn."""
        if self._repository.content.kind_of(digest) != "file":
            return False
        if is_shard_name(name):
            return True
        try:
            with self._repository.content.open(digest) as source:
                detect.read(source)
                return source.size > 0
        except UnsupportedError:
            return True
        except RunstowError:
            return False

    def get_command(self, path: str, ref: str | None = None) -> str:
        """How to fetch a stored copy that can't be shown to be the damaged file's own version."""
        copies = self.stored(ref or self.watch.ref(path), os.path.basename(path))
        digest = next(copies, None)
        if digest is None:
            return ""
        if self._repository.content.kind_of(digest) == "tree":
            return f"runstow get {digest[:16]} {shell_word(f'{path}.stored')}"
        return f"runstow get {digest[:16]} {shell_word(path)} --force"

    def restore(self, path: str, digest: str | None = None) -> Write | None:
        """An action that puts back the blob `digest`, or else the copy of this very version."""
        if path not in self.files or not self._repository.exists():
            return None
        content = self._repository.open().content
        digest = digest or content.hash_when_stored(path, self.files[path])
        try:
            node = content.intact_file(digest) if digest else None
        except RunstowError:
            return None
        if node is None:
            return None
        return Write(path, lambda sink: sink.write_each(content.read(node.hash)), node.size)


def _has_holes(path: str) -> bool:
    fd, status = disk.open_regular(path)
    try:
        return bool(status.st_size) and os.lseek(fd, 0, os.SEEK_HOLE) < status.st_size
    finally:
        os.close(fd)
