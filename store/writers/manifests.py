"""A dataset's manifests, from a writer's side: resuming, appending, merging and listing."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from runstow.store.api import PathLike
from runstow.store.errors import ConflictError, InputError
from runstow.store.producers import datasets, jsonl, rows, twins
from runstow.store.producers.datasets import MANIFEST, SHARDS, TWIN, ConflictFinder
from runstow.store.producers.rows import Key, Row
from runstow.store.repository import Member, Plan
from runstow.store.system import disk, holds
from runstow.store.writers.session import WriterSession

_MAX_CONFLICTS_SHOWN = 10


def own_name(worker: int | None) -> str:
    """The manifest that a writer appends to first: the worker's shard, or the main one."""
    return MANIFEST if worker is None else f"{SHARDS}/worker_{worker:02d}.jsonl"


class Manifests:
    """One writer's twin manifests or shard, mended after any crash and ready for appends.

    `rows` has other workers' keys too: a job that restarts with more workers must skip them.
    """

    def __init__(self, session: WriterSession, worker: int | None) -> None:
        self.rows: dict[Key, Row] = {}
        self._own_keys: set[Key] = set()
        self._session = session
        self._is_shard = worker is not None
        own_path = f"{session.folder}/{own_name(worker)}"
        other_shards = [path for path in _shards(session.folder) if path != own_path]
        if self._is_shard:
            self._paths = [own_path]
            for path in other_shards:
                self._read_other_shard(path)
            self._resume(own_path, take_rows=True)
        elif other_shards:
            raise InputError(f"{session.folder} has workers' shards; pass worker= to write one")
        else:
            twin_path = f"{session.folder}/{TWIN}"
            self._paths = [own_path, twin_path]
            self._resume_twins(own_path, twin_path)

    def _read_other_shard(self, path: str) -> None:
        for line in jsonl.read(path):
            if line.is_tail:
                continue
            for row in filter(rows.is_sharded, line.values):
                self.rows[rows.key_of(row)] = row

    def _resume_twins(self, main_path: str, twin_path: str) -> None:
        """Mend both, and complete the twin unless a person seems to have changed it."""
        main_count = self._resume(main_path, take_rows=True)
        twin_count = self._resume(twin_path, take_rows=False)
        if twin_count >= main_count:
            return
        newer_by_ns = _mtime_ns(twin_path) - _mtime_ns(main_path)
        if not twins.obstacle(_records(main_path), _records(twin_path), newer_by_ns):
            with self._session.replacing(twin_path) as sink:
                sink.write_each(twins.completed(_parts(main_path), _parts(twin_path)))

    def _resume(self, path: str, *, take_rows: bool) -> int:
        """Mend a manifest's tail and make it durable. Returns its number of records."""
        self._session.temp(path)  # This clears what a crash left under that name.
        record_count = 0
        conflicts = ConflictFinder()
        for line in _lines(path):
            record_count += len(line.values)
            for record in line.values:
                if not take_rows or not rows.is_row(record):
                    continue
                if self._is_shard and conflicts.add(record, path, line.number):
                    raise ConflictError(
                        f"line {line.number} of {path} differs from an earlier row of its key"
                    )
                self._take(record)
            if line.is_tail and line.mended is not None:
                _mend_tail(path, line)
        if os.path.exists(path):
            disk.sync_path(path)  # Its last row counts as done, so it must be durable.
        return record_count

    def _take(self, row: Row) -> None:
        key = rows.key_of(row)
        self.rows[key] = row
        self._own_keys.add(key)

    def append(self, row: Row, line: bytes) -> None:
        """Add a row durably. A failure closes the writer."""
        try:
            for path in self._paths:
                disk.make_dirs(os.path.dirname(path))
                disk.append(path, line)
        except BaseException:
            self._session.release()  # The twins may be out of step, which a new writer mends.
            raise
        self._take(row)

    def drop(self, key: Key) -> None:
        """Rewrite the manifests without a key's row."""
        if key in self.rows and key not in self._own_keys:
            raise ConflictError(f"the row of {key} is in another worker's shard; forget it there")
        # The twin goes first: after a crash it may lack a row, but must not have one too many.
        for path in reversed(self._paths):
            if os.path.exists(path):
                with self._session.replacing(path) as sink:
                    sink.write_each(_lines_without(path, key))
        self.rows.pop(key, None)
        self._own_keys.discard(key)


def _shards(folder: str) -> list[str]:
    return datasets.shard_paths(folder, disk.list_names(f"{folder}/{SHARDS}"))


def _lines(path: str) -> Iterator[jsonl.Line]:
    """The lines of a manifest that may not exist yet. Raises at one that can't be mended."""
    if not os.path.exists(path):
        return
    for line in jsonl.read(path):
        if line.problem:
            raise InputError(f"line {line.number} of {path} is damaged: {line.problem}")
        yield line


def _parts(path: str) -> twins.Lines:
    """Each record of a manifest with its line, and the blank lines too."""
    for line in _lines(path):
        yield from line.parts()


def _records(path: str) -> twins.Lines:
    for line in _lines(path):
        yield from line.records()


def _lines_without(path: str, key: Key) -> Iterator[bytes]:
    for record, text in _parts(path):
        if not rows.is_row(record) or rows.key_of(record) != key:
            yield text


def _mtime_ns(path: str) -> int:
    status = disk.lstat(path)
    return status.st_mtime_ns if status else 0


def _mend_tail(path: str, line: jsonl.Line) -> None:
    offset, rest = line.tail_edit()
    status = os.stat(path)
    os.truncate(path, offset)
    disk.append(path, rest)
    # Keep the old mtime, because a twin that is much newer counts as changed by a person.
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


class Snapshot(NamedTuple):
    """A dataset as it is at one moment."""

    plan: Plan
    key_count: int


def snapshot(folder: str) -> Snapshot:
    """All manifests up to their last whole line, with the files that they name."""
    members: dict[str, Member] = {}
    keys: set[Key] = set()
    manifests = datasets.manifest_paths(
        folder, at_top=disk.list_names(folder), in_shards=disk.list_names(f"{folder}/{SHARDS}")
    )
    for manifest in filter(os.path.exists, manifests):
        status = os.stat(manifest)
        whole_bytes = 0
        for line in _lines(manifest):
            if line.is_tail:
                continue
            whole_bytes = line.offset + len(line.raw)
            for row in filter(rows.is_row, line.values):
                keys.add(rows.key_of(row))
                for _, path in datasets.named_files(folder, row):
                    if path:
                        members[path] = Member(os.lstat(path))
        members[manifest] = Member(status, whole_bytes)
    return Snapshot(_nested(folder, members), len(keys))


def _nested(folder: str, members: dict[str, Member]) -> Plan:
    """The plan of `folder`, given its members by their paths."""
    plan: dict[str, Any] = {}
    for path, member in members.items():
        *parents, name = path.removeprefix(folder + "/").split("/")
        level = plan
        for parent in parents:
            level = level.setdefault(parent, {})
        level[name] = member
    return plan


def merge_shards(folder: PathLike) -> int:
    """Write `manifest.jsonl` from the workers' shards, in key order. Returns its number of rows.

    If a key has differing rows, nothing is written, and the error names them.
    """
    folder = os.path.realpath(folder)
    output = f"{folder}/{MANIFEST}"
    temp = f"{folder}/{disk.TEMP_PREFIX}merge"
    with holds.gate(folder):
        lines = _shard_lines_by_key(folder)
        if not lines:
            raise InputError(f"{folder}/{SHARDS} has no rows")
        for record, _ in _parts(output):
            is_in_a_shard = rows.is_row(record) and rows.key_of(record) in lines
            if record and not is_in_a_shard:
                raise ConflictError(
                    f"{output} has rows that no shard has; if that is meant, delete it"
                )
        disk.remove(temp)
        with disk.replacing(output, temp=temp) as sink:
            sink.write_each(lines[key] for key in sorted(lines, key=_numeric_order))
    return len(lines)


def _shard_lines_by_key(folder: str) -> dict[Key, bytes]:
    """The first line of each key in the shards. Raises if a key has differing rows."""
    lines: dict[Key, bytes] = {}
    finder = ConflictFinder()
    conflicts = []
    for path in _shards(folder):
        for line in _lines(path):
            place = f"{os.path.basename(path)}:{line.number}"
            for row, text in line.records():
                if not rows.is_sharded(row):
                    raise InputError(f"{place} is not a row of a worker's shard")
                key = rows.key_of(row)
                lines.setdefault(key, text.strip() + b"\n")
                first = finder.add(row, path, line.number)
                if first:
                    case, chunk = key
                    conflicts.append(
                        f"case {case}, chunk {chunk} at {first.file_name}:{first.line} and {place}"
                    )
    if conflicts:
        shown = "; ".join(conflicts[:_MAX_CONFLICTS_SHOWN])
        raise ConflictError(f"{len(conflicts)} keys have differing rows: {shown}")
    return lines


def _numeric_order(key: Key) -> list[tuple[int, str]]:
    """A sort key that puts "9" before "10", and takes parts that are not numbers too."""
    return [(len(part), part) for part in key]
