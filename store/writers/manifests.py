"""A dataset's manifests, from a writer's side: resuming, appending, merging and listing."""

import os
from collections.abc import Iterator
from typing import Any

from runstow.store.api import PathLike
from runstow.store.core.ingest import Member, Plan
from runstow.store.errors import ConflictError, InputError
from runstow.store.producers import holds, jsonl, rows, twins
from runstow.store.producers.rows import MANIFEST, SHARDS, TWIN
from runstow.store.system import disk
from runstow.store.writers.session import WriterSession

Row = dict[str, Any]
Key = tuple[str, ...]


def own_names(worker: int | None) -> list[str]:
    return [MANIFEST, TWIN] if worker is None else [f"{SHARDS}/worker_{worker:02d}.jsonl"]


class Manifests:
    """`rows` has other workers' keys too: a job that restarts with more workers must skip them."""

    def __init__(self, session: WriterSession, worker: int | None) -> None:
        self._session, self._paths = (
            session,
            [f"{session.folder}/{name}" for name in own_names(worker)],
        )
        self.rows: dict[Key, Row] = {}
        self._own: set[Key] = set()
        others = [path for path in _shards(session.folder) if path not in self._paths]
        if worker is None and others:
            raise InputError(f"{session.folder} has workers' shards; pass worker=")
        for path in others:
            whole = (row for line in jsonl.read(path) if not line.is_tail for row in line.values)
            self.rows |= {rows.key_of(row): row for row in whole if rows.is_sharded(row)}
        identities = [self._resume(path, is_shard=worker is not None) for path in self._paths]
        if worker is None and identities[0] != identities[1]:
            main_ns, twin_ns = (s.st_mtime_ns if (s := disk.lstat(p)) else 0 for p in self._paths)
            if not twins.obstacle(identities[0], identities[1], twin_ns - main_ns):
                with session.replacing(self._paths[1]) as sink:
                    sink.write_each(twins.completed(*map(_parts, self._paths)))

    def _resume(self, path: str, is_shard: bool) -> list[bytes]:
        self._session.temp(path)  # clears what a crash left under that name
        identities = []
        for line in _lines(path):
            identities += list(map(rows.identity, line.values))
            for row in filter(rows.is_row, line.values) if path == self._paths[0] else ():
                key = rows.key_of(row)
                if (
                    is_shard
                    and key in self._own
                    and rows.identity(self.rows[key]) != rows.identity(row)
                ):
                    raise ConflictError(f"line {line.number} of {path} differs from an earlier row")
                self.rows[key] = row
                self._own.add(key)
            if line.is_tail and line.mended is not None:
                _mend_tail(path, line)
        if os.path.exists(path):
            disk.sync_path(path)  # its last row counts as done, so it must be durable
        return identities

    def append(self, row: Row, line: bytes) -> None:
        try:
            for path in self._paths:
                disk.make_dirs(os.path.dirname(path))
                disk.append(path, line)
        except BaseException:
            self._session.release()  # the twins may be out of step, which a new writer mends
            raise
        self.rows[rows.key_of(row)] = row
        self._own.add(rows.key_of(row))

    def drop(self, key: Key) -> None:
        if key in self.rows and key not in self._own:
            raise ConflictError(f"the row of {key} is in another worker's shard; forget it there")
        for path in filter(os.path.exists, reversed(self._paths)):
            with self._session.replacing(path) as sink:
                sink.write_each(
                    t for row, t in _parts(path) if not rows.is_row(row) or rows.key_of(row) != key
                )
        self.rows.pop(key, None)
        self._own.discard(key)


def _lines(path: str) -> Iterator[jsonl.Line]:
    for line in jsonl.read(path) if os.path.exists(path) else ():
        if line.problem:
            raise InputError(f"line {line.number} of {path} is damaged: {line.problem}")
        yield line


def _parts(path: str) -> twins.Lines:
    return (pair for line in _lines(path) for pair in line.parts())


def _mend_tail(path: str, line: jsonl.Line) -> None:
    offset, rest = line.tail_edit()
    status = os.stat(path)
    os.truncate(path, offset)
    disk.append(path, rest)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # twins are judged by their mtimes


def _shards(folder: str) -> list[str]:
    names = sorted(
        name for name in disk.list_names(f"{folder}/{SHARDS}") if name.endswith(".jsonl")
    )
    return [f"{folder}/{SHARDS}/{name}" for name in names]


def snapshot(folder: str) -> tuple[Plan, int]:
    """All manifests up to their last whole line, with the files that they name; how many keys."""
    members, keys = {}, set()
    for path in filter(
        os.path.exists, [f"{folder}/{MANIFEST}", f"{folder}/{TWIN}", *_shards(folder)]
    ):
        status, length = os.stat(path), 0
        for line in (line for line in _lines(path) if not line.is_tail):
            length = line.offset + len(line.raw)
            for row in filter(rows.is_row, line.values):
                keys.add(rows.key_of(row))
                for file in filter(
                    None, (rows.locate(folder, name) for name in rows.files_of(row))
                ):
                    members[file] = Member(os.lstat(file))
        members[path] = Member(status, length)
    plan: dict[str, Any] = {}
    for file, member in members.items():
        *parents, name = file.removeprefix(folder + "/").split("/")
        level = plan
        for parent in parents:
            level = level.setdefault(parent, {})
        level[name] = member
    return plan, len(keys)


def merge_shards(folder: PathLike) -> int:
    """Write `manifest.jsonl` from the workers' shards, in key order. Returns its number of rows.

    If a key has differing rows, nothing is written, and the error names them.
    """
    folder = os.path.realpath(folder)
    merged: dict[Key, tuple[bytes, bytes, str]] = {}
    conflicts = []
    with holds.gate(folder):
        for path in _shards(folder):
            for line in _lines(path):
                place = f"{os.path.basename(path)}:{line.number}"
                for row, text in line.records():
                    if not rows.is_sharded(row):
                        raise InputError(f"{place} is no row of a worker")
                    key, identity = rows.key_of(row), rows.identity(row)
                    first = merged.setdefault(key, (identity, text.strip() + b"\n", place))
                    if first[0] != identity:
                        conflicts.append(f"case {key[0]}, chunk {key[1]} at {first[2]} and {place}")
        if conflicts:
            raise ConflictError(
                f"{len(conflicts)} keys have differing rows: {'; '.join(conflicts[:10])}"
            )
        if not merged:
            raise InputError(f"{folder}/{SHARDS} has no rows")
        output, temp = f"{folder}/{MANIFEST}", f"{folder}/{disk.TEMP_PREFIX}merge"
        if any(
            row and not (rows.is_row(row) and rows.key_of(row) in merged)
            for row, _ in _parts(output)
        ):
            raise ConflictError(f"{output} has rows that no shard has; if that is meant, delete it")
        disk.remove(temp)
        with disk.replacing(output, temp=temp) as sink:
            order = sorted(merged, key=lambda key: [(len(part), part) for part in key])
            sink.write_each(merged[key][1] for key in order)
    return len(merged)
