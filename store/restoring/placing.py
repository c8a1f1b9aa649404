"""Making a directory have a listing: plan, fetch, stage, move into place, and tidy up."""

import os
import stat
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from runstow.store.core import file_notes, objects
from runstow.store.core.file_notes import Note, Notes
from runstow.store.core.root import Root
from runstow.store.errors import ConflictError, NoSpaceError
from runstow.store.history.snapshots import Listing
from runstow.store.remotes.fetching import Fetcher
from runstow.store.repairs.actions import Action, Install, SetAside
from runstow.store.restoring import planning, staging
from runstow.store.restoring.planning import Directory, Plan
from runstow.store.restoring.replacing import Replacer, Subject
from runstow.store.restoring.results import Restored
from runstow.store.restoring.staging import Staging
from runstow.store.system import disk
from runstow.store.system.text import count, some_of
from runstow.store.system.versions import FileVersion

_BYTES_PER_ENTRY = 2048  # On average, a file leaves half of its last block unused.


@dataclass(frozen=True)
class Wanted:
    """What a directory is to have. A listing without "" leaves the directory itself alone."""

    listing: Listing
    force: bool
    unwanted: Collection[str]  # paths that are set aside, none inside another
    # It is given a path whose content is nowhere, and returns the error to raise.
    missing: Callable[[str], Exception]


class Placer:
    """One restore into a directory that exists, and whose gate the caller holds."""

    def __init__(
        self, root: Root, remote: Fetcher | None, top: str, wanted: Wanted, result: Restored
    ) -> None:
        self._root = root
        self._remote = remote
        self._directory = Directory(root, top)
        self._wanted = wanted
        self._listing = wanted.listing
        self._result = result
        self._staging = Staging(root, top, remote)
        self._replacer = Replacer(root, top)
        self._pass_id = disk.random_id()[:12]
        self._keeps_mark = False  # the mark is that of another restore, which was killed

    def run(self, when_whole: Callable[[], object]) -> None:
        """`when_whole` is called before the directory stops counting as half restored."""
        was_interrupted = self._staging.exists()
        begun = self._staging.begun()
        if was_interrupted:
            self._replacer.give_up_interrupted()
        plan = planning.plan(self._directory, self._listing)
        if plan.in_the_way and not self._wanted.force:
            raise self._refusal(plan.in_the_way)
        if not (plan.to_write or self._wanted.unwanted or self._wanted.force or was_interrupted):
            when_whole()
            return

        is_ours = begun is not None and begun[0] == self._result.name
        # One `undo` takes back a killed restore together with the one that finished it.
        self._pass_id = begun[1] if begun and is_ours else self._pass_id
        # One file does not make up for the rest of a restore that was killed.
        self._keeps_mark = begun is not None and not is_ours and "" not in self._listing
        try:
            self._stage(plan)
            self._move(plan, is_repair=self._wanted.force and begun is not None)
        except BaseException:
            with suppress(OSError):
                self._end(keep_mark=self._staging.begun() is not None)
            raise
        self._set_attributes(plan, of_all=self._wanted.force or begun is not None)
        self._note_hashes(plan.to_write)
        when_whole()
        self._end(keep_mark=self._keeps_mark)
        if "" in self._listing:
            with suppress(PermissionError):
                staging.set_mtime(self._directory.top, self._listing[""])
            disk.sync_path(self._directory.top)

    def _mark_as_begun(self) -> None:
        """Until this, an error leaves the directory as it was."""
        if not self._keeps_mark:
            self._staging.begin(self._result.name, self._pass_id)

    def _end(self, *, keep_mark: bool) -> None:
        if keep_mark:
            self._staging.drop_copies()
        else:
            self._staging.remove()

    def _refusal(self, paths: list[str]) -> ConflictError:
        verb = "differs" if len(paths) == 1 else "differ"
        return ConflictError(
            f"nothing was restored, because {count(len(paths), 'file')} in {self._directory.top}"
            f" {verb} ({some_of(paths)}); name another DEST, or add --force, which `runstow undo`"
            " takes back"
        )

    def _stage(self, plan: Plan) -> None:
        nodes = {path: self._listing[path].node for path in plan.to_write}
        files = {path: node for path, node in nodes.items() if node.kind == "file"}
        absent = {path: node for path, node in files.items() if not self._is_stored(node.hash)}
        if absent and self._remote is None:
            raise self._wanted.missing(next(iter(absent)))

        self._staging.open()
        self._require_space(
            copied_bytes=sum(node.size for node in files.values()),
            fetched_bytes=sum({node.hash: node.size for node in absent.values()}.values()),
            entries=len(nodes),
        )
        if absent and self._remote:
            failed = self._remote.fetch_all(absent.values())
            for path, node in absent.items():
                if node.hash in failed:
                    raise self._wanted.missing(path)
        self._staging.write(self._listing, plan.to_write)

    def _is_stored(self, digest: str) -> bool:
        return objects.kind_of(self._root, digest) == "file"

    def _require_space(self, *, copied_bytes: int, fetched_bytes: int, entries: int) -> None:
        top = self._directory.top
        if fetched_bytes:
            disk.require_space(self._root.path, fetched_bytes)
        needed_bytes = entries * _BYTES_PER_ENTRY
        if os.stat(top).st_dev == os.stat(self._root.path).st_dev:
            needed_bytes += fetched_bytes
        try:
            disk.require_space(top, needed_bytes + copied_bytes)
        except NoSpaceError:
            if not self._staging.can_share_blocks():
                raise
            disk.require_space(top, needed_bytes)

    def _move(self, plan: Plan, *, is_repair: bool) -> None:
        """A new folder moves as a whole, so no job or agent sees half of a checkpoint."""
        result = self._result
        result.written = sum(self._listing[path].node.type != "tree" for path in plan.to_write)
        if plan.in_the_way or self._wanted.unwanted or (is_repair and plan.to_move):
            self._move_as_repair(plan)
            return
        self._mark_as_begun()
        with disk.opened(self._directory.top) as anchor:
            for path in self._in_order(plan.to_move):
                disk.rename_new(self._staging.at(path), self._directory.at(path))
            folders = {os.path.dirname(self._directory.at(path)) for path in plan.to_move}
            disk.sync_many(sorted(folders), anchor)

    def _in_order(self, paths: list[str]) -> list[str]:
        """Pointers such as `latest` are files or symlinks, and follow the folders they name."""
        kinds = ["tree", "file", "link"]
        return sorted(paths, key=lambda path: kinds.index(self._listing[path].node.kind))

    def _move_as_repair(self, plan: Plan) -> None:
        at = self._directory.at
        result = self._result
        result.replaced = len(plan.in_the_way)
        result.removed = sum(_files_in(at(path)) for path in self._wanted.unwanted)
        summary = _summary_of(result)
        subject = Subject(str(result.path), self._pass_id, self._mark_as_begun)

        # A step has one path, so a folder can't take a file's place in one, nor the reverse.
        clearing: list[Action] = [
            SetAside(at(path))
            for path in plan.in_the_way
            if self._listing[path].node.type == "tree" or _is_folder(at(path))
        ]
        self._replacer.repair(clearing, subject, f"make way to {summary}")
        actions: list[Action] = [
            Install(at(path), self._staging.at(path), self._listing[path].node.hash)
            for path in self._in_order(plan.to_move)
        ]
        actions += [SetAside(at(path)) for path in sorted(self._wanted.unwanted)]
        result.repair = self._replacer.repair(actions, subject, summary)

    def _set_attributes(self, plan: Plan, *, of_all: bool) -> None:
        """Folders come last, because filling one moves its mtime."""
        filled = {os.path.dirname(path) for path in plan.to_move}
        changed = [path for path in plan.to_write if self._listing[path].node.type == "tree"]
        with disk.opened(self._directory.top) as anchor:
            for path in changed:
                self._set_attributes_of(path, with_mode=True)
            for path in plan.same:
                if (of_all or path in filled) and self._set_attributes_of(path, with_mode=of_all):
                    changed.append(path)
            disk.sync_many(map(self._directory.at, changed), anchor)

    def _set_attributes_of(self, path: str, *, with_mode: bool) -> bool:
        """Returns whether there is anything to sync."""
        item = self._listing[path]
        real_path = self._directory.at(path)
        status = os.lstat(real_path)
        if stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink > 1):
            return False  # The change would show under another name.
        has_changed = False
        with suppress(PermissionError):  # It is another user's.
            if item.mtime_ns not in (None, status.st_mtime_ns):
                staging.set_mtime(real_path, item)
                has_changed = True
            if with_mode and item.mode is not None and item.mode != status.st_mode & 0o777:
                os.chmod(real_path, item.mode | status.st_mode & stat.S_ISGID)
                has_changed = True
        return has_changed

    def _note_hashes(self, paths: list[str]) -> None:
        """Spare the next snapshot, and the refs of large files, a reading of what was written."""
        by_folder: dict[str, Notes] = {}
        for path in paths:
            item = self._listing[path]
            real_path = self._directory.at(path)
            status = os.lstat(real_path)
            is_as_written = (status.st_size, status.st_mtime_ns) == (item.node.size, item.mtime_ns)
            if item.node.kind != "file" or not is_as_written:
                continue
            fingerprint = objects.fingerprint(self._root, item.node.hash) or 0
            note = Note(*FileVersion.of(status), item.node.hash, fingerprint)
            folder, name = os.path.split(real_path)
            by_folder.setdefault(folder, {})[name] = note
            if item.node.size > disk.BLOCK_BYTES:
                file_notes.write(self._root, real_path, {name: note})
        for folder, notes in by_folder.items():
            file_notes.write(self._root, folder, file_notes.read(self._root, folder) | notes)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _files_in(path: str) -> int:
    if not _is_folder(path):
        return 1
    return sum(_files_in(f"{path}/{name}") for name in os.listdir(path))


def _summary_of(result: Restored) -> str:
    parts = [f"replace {count(result.replaced, 'file')}"]
    if result.written > result.replaced:
        parts.append(f"add {result.written - result.replaced:,}")
    if result.removed:
        parts.append(f"set aside {result.removed:,}")
    return f"restore {result.name}: {', '.join(parts)}"
