"""Reading files and folders into a batch, without reading what did not change."""

import os
import stat
import time
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from runstow.store.core import file_names, file_notes, locking, objects, trees
from runstow.store.core.batch import Batch, CollectedError
from runstow.store.core.file_notes import Note, Notes
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import ConflictError, FormatError, InputError
from runstow.store.system import disk, locks, progress, threads
from runstow.store.system.source import digest_of, open_file
from runstow.store.system.text import count
from runstow.store.system.versions import FileVersion

_SECOND_NS = 10**9
_TICK_NS = 12_000_000  # File times follow the kernel's tick, which is 10 ms at the most.
_OWN_THREAD_BYTES = 16 << 20
_MAX_THREADS = 4
# From this size on, a second look-up in the notes costs less than a second reading.
_WORTH_LOOKING_UP_BYTES = 1 << 20
_T = TypeVar("_T")


class ChangedError(ConflictError):
    """A file was written to while it was being stored."""

    def __init__(self, path: str) -> None:
        super().__init__(f"{path} changed while it was read, and was not stored; try again")


class Member(NamedTuple):
    """One version of a file. With `length`, a log that may grow: only that much is taken."""

    status: os.stat_result
    length: int | None = None
    real_path: str = ""  # where it is read, if its own path is a symlink


# A folder's members by name, instead of whatever it holds when it is read.
Plan = Mapping[str, "Member | Plan"]


class Intake:
    """One reading of files into a batch, and what it has learnt about them."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._root = batch.root
        self._changed_notes: dict[str, Notes] = {}
        self._worth_naming: list[Node] = []
        self.outward_links: list[str] = []

    def add(self, path: str, plan: Member | Plan | None = None) -> Node:
        """Add the file or folder at `path` to the batch: all of it, or its parts in `plan`."""
        if plan is None and not os.path.isdir(path):
            plan = Member(os.stat(path))
        if not isinstance(plan, Member):
            return self._add_folder(path, plan, depth=0)
        old_notes = file_notes.read(self._root, path)
        notes = dict(old_notes)
        folder, name = os.path.split(path)
        self._borrow_note(notes, name, plan, noted_under=folder)
        node = self._add_file(path, name, plan, notes)
        if notes != old_notes:
            self._changed_notes[path] = notes
        return node

    def add_unchanged_files(self, folder: str, members: Mapping[str, Member]) -> dict[str, Node]:
        """Add files of one folder, but for those that have changed or gone, or can't be read.

        A later call does not read them again.
        """
        old_notes = self._changed_notes.get(folder) or file_notes.read(self._root, folder)
        notes = {name: old_notes[name] for name in disk.list_names(folder) if name in old_notes}

        def add(name: str) -> Node | None:
            path = f"{folder}/{name}"
            self._borrow_note(notes, name, members[name], noted_under=path)
            try:
                return self._add_file(path, name, members[name], notes)
            except (ChangedError, FileNotFoundError, PermissionError):
                return None

        large = {name for name in members if members[name].status.st_size > _OWN_THREAD_BYTES}
        nodes = [add(name) for name in members if name not in large]
        nodes += threads.in_parallel(add, large, _workers_for(len(large)))
        if notes != old_notes:
            self._changed_notes[folder] = notes
        return {node.name: node for node in nodes if node}

    def _borrow_note(self, notes: Notes, name: str, member: Member, noted_under: str) -> None:
        """A file may have been read by itself and now with its folder, or the other way round."""
        status = member.status
        if status.st_size < _WORTH_LOOKING_UP_BYTES:
            return
        if name in notes and notes[name].describes(status):
            return
        note = file_notes.read_one(self._root, noted_under, name)
        if note and note.describes(status):
            notes[name] = note

    def _add_folder(self, path: str, plan: Plan | None, depth: int) -> Node:
        trees.check_depth(path, depth)
        old_notes = file_notes.read(self._root, path)
        present = os.listdir(path)
        notes = {name: old_notes[name] for name in present if name in old_notes}
        nodes: list[Node] = []
        large: dict[str, Member] = {}
        names = present if plan is None else plan
        for name in names:
            child = f"{path}/{name}"
            member = Member(os.lstat(child)) if plan is None else plan[name]
            if child == self._root.path:
                continue
            if not isinstance(member, Member):
                nodes.append(self._add_folder(child, member, depth + 1))
            elif stat.S_ISDIR(member.status.st_mode):
                nodes.append(self._add_folder(child, None, depth + 1))
            elif stat.S_ISLNK(member.status.st_mode):
                target = os.readlink(child)
                nodes.append(Node(name, "link", target=target))
                if plan is None and _leads_out(target, depth):
                    self.outward_links.append(child)
            elif member.status.st_size > _OWN_THREAD_BYTES:
                large[name] = member
            else:
                nodes.append(self._add_file(child, name, member, notes))
        nodes += self._add_large_files(path, large, notes)
        if notes != old_notes:
            self._changed_notes[path] = notes
        return self._batch.add_tree(os.path.basename(path), nodes)

    def _add_large_files(self, folder: str, members: dict[str, Member], notes: Notes) -> list[Node]:
        def add(name: str) -> Node:
            return self._add_file(f"{folder}/{name}", name, members[name], notes)

        return list(threads.in_parallel(add, members, _workers_for(len(members))))

    def _add_file(self, path: str, name: str, member: Member, notes: Notes) -> Node:
        """Add one file, and bring its note in `notes` up to date."""
        status, length, real_path = member
        path = real_path or path
        if not stat.S_ISREG(status.st_mode):
            raise not_a_regular_file(path)
        progress.advance()
        kind = "exec" if status.st_mode & stat.S_IXUSR else "file"
        size = status.st_size if length is None else length
        note = notes.get(name)
        if note and size == status.st_size and note.describes(status):
            if note.fingerprint is None:  # This batch has it already.
                return Node(name, kind, note.hash, size)
            confirmed = self._confirm_blob(note)
            if confirmed:
                notes[name] = confirmed
                self._batch.count_on("blobs", note.hash)
                return Node(name, kind, note.hash, size)
        version = FileVersion.of(status)
        try:
            if length is None:
                digest, can_note = self._read_whole(path, version)
            else:
                digest, can_note = self._read_start(path, version, length)
        except FormatError:
            raise ChangedError(path) from None
        if can_note:
            notes[name] = Note(*version, digest, None)
        node = Node(name, kind, digest, size)
        if size > disk.BLOCK_BYTES:
            self._worth_naming.append(node)
        return node

    def _confirm_blob(self, note: Note) -> Note | None:
        """The note with its blob's present fingerprint, or None if the blob is gone or damaged."""
        fingerprint = objects.fingerprint(self._root, note.hash)
        if fingerprint is None:
            return None
        if fingerprint == note.fingerprint:
            return note
        if not objects.is_intact(self._root, "file", note.hash):
            return None
        # The check may have sealed the blob again, which changes its fingerprint.
        fingerprint = objects.fingerprint(self._root, note.hash)
        return None if fingerprint is None else note.with_fingerprint(fingerprint)

    def _read_whole(self, path: str, version: FileVersion) -> tuple[str, bool]:
        """The file's hash, and whether any later change is sure to show in its version."""
        age_ns = _wait_out_tick(version.ctime_ns)
        has_coarse_times = version.ctime_ns % _SECOND_NS == 0 and age_ns < 2 * _SECOND_NS
        with open_file(path) as source:
            # Writes through a map may not move the times at all, so such a file is read twice.
            may_change_unseen = has_coarse_times or bool(locks.has_writer(source.fd))
            digest = self._batch.add_source(source, version.size_bytes).hash
            if FileVersion.of(os.fstat(source.fd)) != version:
                raise ChangedError(path)
            if may_change_unseen and digest_of(source) != digest:
                raise ChangedError(path)
            if not version.size_bytes and os.pread(source.fd, 1, 0):
                raise InputError(
                    f"{path} does not report its true size; to store it, use `runstow put -`"
                )
        return digest, not may_change_unseen

    def _read_start(self, path: str, version: FileVersion, length: int) -> tuple[str, bool]:
        """The hash of a log's first bytes, and whether they are all of that version."""
        _wait_out_tick(version.ctime_ns)
        with open_file(path) as source:
            if source.status.st_ino != version.inode:
                raise ChangedError(path)
            digest = self._batch.add_source(source, length).hash
            is_all = length == source.size and FileVersion.of(os.fstat(source.fd)) == version
        return digest, is_all

    def remember(self) -> None:
        """After the commit, note what was read, so that it isn't read again."""
        for path, notes in self._changed_notes.items():
            for name, note in notes.items():
                if note.fingerprint is None:
                    fingerprint = objects.fingerprint(self._root, note.hash) or 0
                    notes[name] = note.with_fingerprint(fingerprint)
            file_notes.write(self._root, path, notes)
        for node in self._worth_naming:
            file_names.note_name(self._root, node)


def _workers_for(large_files: int) -> int:
    return min(large_files, 2 * threads.cores(), _MAX_THREADS)


def not_a_regular_file(path: object) -> InputError:
    return InputError(f"{path} is not a regular file; to store a stream, use `runstow put -`")


def _leads_out(target: str, depth: int) -> bool:
    """Whether a symlink that lies `depth` folders down in a tree points outside that tree."""
    from_top = os.path.normpath(os.path.join("folder/" * depth, target))
    return from_top == ".." or from_top.startswith(("/", "../"))


def _wait_out_tick(ctime_ns: int) -> int:
    """Wait until a write would move a file's times. Returns the file's age before the wait.

    A write in the same tick as the last one leaves the times as they are. This reads the system's
    own clock, because that is the one by which the kernel dates files.
    """
    age_ns = time.time_ns() - ctime_ns
    if 0 <= age_ns < _TICK_NS:
        time.sleep((_TICK_NS - age_ns) / _SECOND_NS)
    return age_ns


def take(
    root: Root,
    path: str,
    record: Callable[[Node], _T],
    plan: Member | Plan | None = None,
    guard: Callable[[int], None] | None = None,
) -> _T:
    """Store what is at the real path `path`, and call `record` while gc can't take any of it."""

    def attempt() -> _T:
        with Batch(root, guard) as batch:
            intake = Intake(batch)
            node = intake.add(path, plan)
            with batch.committed():
                result = record(node)
            intake.remember()
            if intake.outward_links:
                _warn_of_outward_links(path, intake.outward_links)
            return result

    try:
        return attempt()
    except CollectedError:
        # The second attempt keeps gc away from the start, so it can't fail in the same way.
        with locking.keeping(root):
            return attempt()


def _warn_of_outward_links(path: str, links: list[str]) -> None:
    warnings.warn(
        f"{count(len(links), 'symlink')}, such as {links[0]}, lead out of {path}:"
        " the links are stored, not their targets; `put --follow-links` (follow_links=True) stores"
        " the targets",
        stacklevel=7,  # the caller of `Store.put`
    )
