"""Reading files and folders into a batch, without reading what did not change."""

import os
import stat
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from runstow.store.core import file_names, locking, objects, trees
from runstow.store.core.batch import Batch, CollectedError
from runstow.store.core.caches import Cache
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import ConflictError, FormatError, InputError
from runstow.store.system import disk, locks, progress, threads
from runstow.store.system.paths import path_key
from runstow.store.system.source import digest_of, open_file
from runstow.store.system.text import count
from runstow.store.system.versions import FileVersion

_TICK_NS = 12_000_000  # file times follow the kernel's tick, which is 10 ms at the most
_OWN_THREAD_BYTES = 16 << 20
_T = TypeVar("_T")


class ChangedError(ConflictError):
    def __init__(self, path: str) -> None:
        super().__init__(f"{path} changed while it was read, and was not stored; try again")


class Member(NamedTuple):
    """One version of a file. With `length`, a log that may grow: only that much is taken."""

    status: os.stat_result
    length: int | None = None


# A folder's members by name, instead of whatever it holds when it is read.
Plan = Mapping[str, "Member | Plan"]


def _notes_name(path: str) -> str:
    return f"files/{path_key(path)}"


def noted(root: Root, path: str, status: os.stat_result) -> str | None:
    """The hash of `path` when it was stored with this inode, size and mtime, if it ever was."""
    for key in (path, os.path.dirname(path)):
        note = (
            (Cache[Any](root, _notes_name(key)).read() or {})
            .get("files", {})
            .get(os.path.basename(path))
        )
        if note and FileVersion(*note[:4]).equals_but_for_ctime(FileVersion.of(status)):
            return str(note[4])
    return None


class Intake:
    def __init__(self, batch: Batch) -> None:
        self._batch, self._root = batch, batch.root
        # For each cache file, by name: inode, size, mtime, ctime, hash, the blob's fingerprint.
        self._notes: list[tuple[str, dict[str, list[Any]]]] = []
        self.outward_links: list[str] = []
        self._named: list[Node] = []

    def add(self, path: str, plan: "Member | Plan | None" = None) -> Node:
        plan = Member(os.stat(path)) if plan is None and not os.path.isdir(path) else plan
        if not isinstance(plan, Member):
            return self._folder(path, plan, 0)
        name, old = os.path.basename(path), self._read_notes(path)
        notes = dict(old)
        node = self._file(path, name, plan, notes)
        if notes != old:
            self._notes.append((path, notes))
        return node

    def _read_notes(self, key: str) -> dict[str, list[Any]]:
        notes: dict[str, list[Any]] = (Cache[Any](self._root, _notes_name(key)).read() or {}).get(
            "files", {}
        )
        return notes

    def _folder(self, path: str, plan: "Plan | None", depth: int) -> Node:
        if depth > trees.MAX_DEPTH:
            raise InputError(f"{path[:200]} is nested past the limit of {trees.MAX_DEPTH} levels")
        old, nodes, present = self._read_notes(path), [], os.listdir(path)
        notes = {name: old[name] for name in present if name in old}
        large: list[tuple[str, str, Member]] = []
        for name in present if plan is None else plan:
            child = f"{path}/{name}"
            member = Member(os.lstat(child)) if plan is None else plan[name]
            if child == self._root.path:
                continue
            if not isinstance(member, Member):
                nodes.append(self._folder(child, member, depth + 1))
            elif stat.S_ISDIR(member.status.st_mode):
                nodes.append(self._folder(child, None, depth + 1))
            elif stat.S_ISLNK(member.status.st_mode):
                nodes.append(Node(name, "link", target=(target := os.readlink(child))))
                if plan is None and os.path.normpath(os.path.join("x/" * depth, target)).startswith(
                    ("/", "..")
                ):
                    self.outward_links.append(child)
            elif member.status.st_size > _OWN_THREAD_BYTES:
                large.append((child, name, member))
            else:
                nodes.append(self._file(child, name, member, notes))
        workers = min(len(large), 2 * threads.cores(), 4)
        nodes += threads.in_parallel(lambda file: self._file(*file, notes), large, workers)
        if notes != old:
            self._notes.append((path, notes))
        return self._batch.add_tree(os.path.basename(path), nodes)

    def _file(self, path: str, name: str, member: Member, notes: dict[str, list[Any]]) -> Node:
        status, length = member
        if not stat.S_ISREG(status.st_mode):
            raise InputError(
                f"{path} is not a regular file; to store a stream, use `runstow put -`"
            )
        progress.advance()
        kind = "exec" if status.st_mode & stat.S_IXUSR else "file"
        size = status.st_size if length is None else length
        version, note = FileVersion.of(status), notes.get(name)
        if note and tuple(note[:4]) == version and size == status.st_size:
            mark = objects.fingerprint(self._root, note[4])
            if (
                mark is not None
                and mark != note[5]
                and objects.is_intact(self._root, "file", note[4])
            ):
                note = notes[name] = [*version, note[4], objects.fingerprint(self._root, note[4])]
                mark = note[5]
            if mark is not None and mark == note[5]:
                self._batch.count_on("blobs", note[4])
                return Node(name, kind, note[4], size)
        try:
            digest, settled = self._read(path, member, size)
        except FormatError:
            raise ChangedError(path) from None
        if settled:
            notes[name] = [*version, digest, None]
        node = Node(name, kind, digest, size)
        if size > disk.BLOCK_BYTES:
            self._named.append(node)
        return node

    def _read(self, path: str, member: Member, size: int) -> tuple[str, bool]:
        """The file's hash, and whether any later change is sure to show in its version."""
        version = FileVersion.of(member.status)
        # A write in the same tick as the last one would not move the times: let the tick pass.
        if 0 <= (age := time.time_ns() - member.status.st_ctime_ns) < _TICK_NS:
            time.sleep((_TICK_NS - age) / 1e9)
        is_coarse = member.status.st_ctime_ns % 10**9 == 0 and age < 2 * 10**9
        with open_file(path) as source:
            if member.length is not None:
                if source.status.st_ino != member.status.st_ino:
                    raise ChangedError(path)
                digest = self._batch.add_source(source, size).hash
                return digest, size == source.size and FileVersion.of(
                    os.fstat(source.fd)
                ) == version
            # Writes through a map may not move the times at all: then read it twice.
            unsure = is_coarse or bool(locks.has_writer(source.fd))
            digest = self._batch.add_source(source, size).hash
            if FileVersion.of(os.fstat(source.fd)) != version or (
                unsure and digest_of(source) != digest
            ):
                raise ChangedError(path)
            if not size and os.pread(source.fd, 1, 0):
                raise InputError(f"{path} has no true size; to store it, use `runstow put -`")
        return digest, not unsure

    def remember(self) -> None:
        """After the commit: note what was read, so that it isn't read again."""
        for key, notes in self._notes:
            for note in notes.values():
                if note[5] is None:
                    note[5] = objects.fingerprint(self._root, note[4]) or 0
            Cache[Any](self._root, _notes_name(key)).write({"path": key, "files": notes})
        for node in self._named:
            file_names.note_name(self._root, node)


def take(
    root: Root,
    path: str,
    record: Callable[[Node], _T],
    plan: "Member | Plan | None" = None,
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
            if links := intake.outward_links:
                said = f"{count(len(links), 'symlink')}, such as {links[0]}, lead out of {path}"
                warnings.warn(f"{said}: the links are stored, not their targets", stacklevel=4)
            return result

    try:
        return attempt()
    except CollectedError:
        with locking.keeping(root):
            return attempt()
