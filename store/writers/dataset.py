"""A predictor dataset: safetensors files, and one manifest row for each key."""

import fnmatch
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from blake3 import blake3

from runstow.store import disk, locks
from runstow.store.api import PathLike, Store
from runstow.store.errors import ConflictError, InputError
from runstow.store.formats import detect
from runstow.store.intake import Member
from runstow.store.runs import jsonl, rows, twins
from runstow.store.runs.rows import HASHES, MANIFEST, SHARDS, TWIN
from runstow.store.source import hash_file
from runstow.store.writers import arrays
from runstow.store.writers.arrays import Array
from runstow.store.writers.tenancy import Tenancy

Row = dict[str, Any]


class DatasetWriter:
    """Twin manifests, or with `worker`, that worker's shard.

    Floats are stored as `dtype`; `dtypes` maps globs of tensor names to exceptions. `validate` gets
    "case", "chunk" or "block" and that file's tensors as numpy arrays, and raises to refuse them.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        worker: int | None = None,
        dtype: Any = "bfloat16",
        dtypes: Mapping[str, Any] | None = None,
        validate: Callable[[str, dict[str, np.ndarray]], object] | None = None,
        ref: str | None = None,
        store: Store | None = None,
        made_from: Iterable[str] = (),
    ) -> None:
        self._is_sharded, self._validate = worker is not None, validate
        usual = {"*_timestep": "int64"} if self._is_sharded else {"*timestep*": "float32"}
        self._dtypes = {
            glob: arrays.dtype_name(d) for glob, d in (usual if dtypes is None else dtypes).items()
        }
        self._dtype = None if dtype is None else arrays.dtype_name(dtype)
        names = [MANIFEST, TWIN] if worker is None else [f"{SHARDS}/worker_{worker:02d}.jsonl"]
        self._home = Tenancy(folder, names[0], ref, store, made_from)
        self._manifests = [self._at(name) for name in names]
        self._rows: dict[tuple[str, ...], Row] = {}
        self._case_hashes: dict[str, str] = {}
        try:
            self._resume()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._home.release()

    def _at(self, name: str) -> str:
        return f"{self._home.folder}/{name}"

    def _resume(self) -> None:
        identities: list[list[bytes]] = []
        for path in self._manifests:
            self._home.temp(path)
            identities.append([])
            for line in _lines(path):
                identities[-1] += map(rows.identity, line.values)
                for row in filter(rows.is_row, line.values) if path == self._manifests[0] else ():
                    known = self._rows.setdefault(rows.key_of(row), row)
                    if self._is_sharded and rows.identity(known) != rows.identity(row):
                        raise ConflictError(
                            f"line {line.number} of {path} differs from an earlier row with its key"
                        )
                    self._rows[rows.key_of(row)] = row
                if line.is_tail and line.mended is not None:
                    _mend_tail(path, line)
            if os.path.exists(path):
                disk.sync_path(path)  # its last row counts as done, so it must be durable
        if not self._is_sharded and identities[0] != identities[1]:
            main_ns, twin_ns = (
                s.st_mtime_ns if (s := disk.lstat(p)) else 0 for p in self._manifests
            )
            if not twins.obstacle(identities[0], identities[1], twin_ns - main_ns):
                with self._home.replacing(self._manifests[1]) as sink:
                    sink.write_each(twins.completed(*map(_records, self._manifests)))

    def _case_file(self, case_id: int) -> str:
        return f"cases/case_{case_id:0{6 if self._is_sharded else 2}d}.safetensors"

    def _key(self, case_id: int, chunk_id: int, seed: int | None) -> Row:
        if (seed is None) != self._is_sharded:
            raise InputError(
                "a row of twin manifests has a seed, and a row of a worker's shard has none"
            )
        return {"case_id": int(case_id), "chunk_id": int(chunk_id)} | (
            {} if seed is None else {"seed": int(seed)}
        )

    def _known(self, key: Row) -> Row | None:
        return self._rows.get(
            tuple(str(key[name]) for name in ("case_id", "seed", "chunk_id") if name in key)
        )

    def _is_sound(self, named: str) -> bool:
        path = rows.locate(self._home.folder, named)
        return bool(path and os.path.isfile(path) and not detect.damage(os.path.realpath(path)))

    def is_done(self, case_id: int, chunk_id: int, *, seed: int | None = None) -> bool:
        """Whether the key has a row, and each file that it names passes its format check."""
        row = self._known(self._key(case_id, chunk_id, seed))
        return row is not None and all(map(self._is_sound, rows.files_of(row)))

    def _converted(self, kind: str, tensors: Mapping[str, Any]) -> dict[str, Array]:
        converted = {}
        for name, value in tensors.items():
            array = arrays.on_host(name, value)
            exceptions = (d for glob, d in self._dtypes.items() if fnmatch.fnmatchcase(name, glob))
            dtype = next(exceptions, self._dtype if array.is_float else None)
            converted[name] = array.cast(dtype or array.dtype)
        if self._validate:
            self._validate(kind, {name: array.numpy() for name, array in converted.items()})
        return converted

    def _write(self, named: str, tensors: Mapping[str, Array]) -> None:
        with self._home.replacing(self._at(named)) as sink:
            sink.write_each(arrays.safetensors_blocks(tensors))

    def save_case(self, case_id: int, tensors: Mapping[str, Any]) -> Path:
        """Write what a case's chunks share. A sound file stays, since rows may have its hash."""
        self._home.require_open()
        named, converted = self._case_file(case_id), self._converted("case", tensors)
        if not self._is_sound(named):
            naming = (r[HASHES][named] for r in self._rows.values() if named in r.get(HASHES, ()))
            if next(naming, digest := _hash_of(converted)) != digest:
                raise ConflictError(
                    f"the recomputed {named} differs from the one that rows were made with"
                )
            self._write(named, converted)
            self._case_hashes.pop(named, None)
        return Path(self._at(named))

    def save_chunk(
        self,
        case_id: int,
        chunk_id: int,
        tensors: Mapping[str, Any],
        *,
        seed: int | None = None,
        blocks: Mapping[int, Mapping[str, Any]] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Path:
        """Write a key's tensors, then its row. `blocks` are a shard's clean prefeature files."""
        self._home.require_open()
        key, case = self._key(case_id, chunk_id, seed), self._case_file(case_id)
        if not self._is_sound(case):
            raise InputError(f"save_case({case_id}, ...) must come before that case's chunks")
        row, files = self._layout(key, sorted(blocks or {}))
        contents = [self._converted("chunk", tensors)]
        contents += [self._converted("block", block) for _, block in sorted((blocks or {}).items())]
        if case not in self._case_hashes:
            for path in (self._at(case), self._at("cases")):  # another writer may have made it
                disk.sync_path(path)
            self._case_hashes[case] = hash_file(os.path.realpath(self._at(case)))
        hashes = {case: self._case_hashes[case]} | dict(
            zip(files, map(_hash_of, contents), strict=True)
        )
        own = key | row | {"case_tensor_file": case, HASHES: hashes}
        if taken := sorted(own.keys() & (metadata or {}).keys()):
            raise InputError(f"metadata can't set {taken[0]}, which the writer sets")
        line = arrays.json_line(
            {"schema_version": 4 if self._is_sharded else 1, **(metadata or {}), **own},
            sort_keys=True,
        )
        row, known = json.loads(line), self._known(key)
        if known:
            names = (known.keys() | row.keys()) - ({HASHES} - known.keys())
            if differing := sorted(
                n for n in names if rows.identity(known.get(n)) != rows.identity(row.get(n))
            ):
                raise ConflictError(
                    f"the recomputed row of {key} differs in {', '.join(differing)}"
                )
        for named, content in zip(files, contents, strict=True):
            if not (known and self._is_sound(named)):
                self._write(named, content)
        if not known:
            self._append(line)
            self._rows[rows.key_of(row)] = row
        return Path(self._at(files[0]))

    def _layout(self, key: Row, blocks: list[int]) -> tuple[Row, list[str]]:
        case, leaf = key["case_id"], f"chunk_{key['chunk_id']:02d}.safetensors"
        if not self._is_sharded:
            if blocks:
                raise InputError("only a worker's shard has blocks")
            named = f"chunks/case_{case:02d}_seed_{key['seed']}/{leaf}"
            return {"tensor_file": named}, [named]
        named = f"steps/case_{case:06d}/{leaf}"
        clean = {
            str(block): f"clean_prefeature/block_{block:02d}/case_{case:06d}/{leaf}"
            for block in blocks
        }
        row = {
            "step_tensor_file": named,
            "clean_prefeature_files": clean,
            "candidate_block_ids": blocks,
        }
        return row, [named, *clean.values()]

    def _append(self, line: bytes) -> None:
        try:
            for path in self._manifests:
                disk.make_dirs(os.path.dirname(path))
                disk.append(path, line)
        except BaseException:
            self.close()  # the twins may be out of step, which a new writer mends
            raise

    def publish(self) -> str | None:
        """Store the dataset as it is now: all manifests, and the files that their rows name."""
        folder, plan, total = self._home.folder, dict[str, Any](), 0
        manifests = [p for p in map(self._at, (MANIFEST, TWIN)) if os.path.exists(p)] + _shards(
            folder
        )
        for path in manifests:
            members, keys = {path: Member(os.stat(path), 0)}, 0
            for line in _lines(path):
                if not line.is_tail:  # another worker may be in the middle of a row
                    members[path] = Member(members[path].status, line.offset + len(line.raw))
                    named = (
                        rows.locate(folder, n) for row in line.values for n in rows.files_of(row)
                    )
                    members |= {file: Member(os.lstat(file)) for file in named if file}
                    keys += len(line.values)
            total += (
                keys
                if path in _shards(folder)
                or (path.endswith(f"/{MANIFEST}") and not _shards(folder))
                else 0
            )
            for file, member in members.items():
                *parents, name = file.removeprefix(folder + "/").split("/")
                level = plan
                for parent in parents:
                    level = level.setdefault(parent, {})
                level[name] = member
        return self._home.publish(folder, {"rows": total}, plan)


def _hash_of(tensors: Mapping[str, Array]) -> str:
    hasher = blake3()
    for block in arrays.safetensors_blocks(tensors):
        hasher.update(block)
    return hasher.hexdigest()


def _lines(path: str) -> Iterator[jsonl.Line]:
    for line in jsonl.read(path) if os.path.exists(path) else ():
        if line.problem:
            raise InputError(f"line {line.number} of {path} is damaged: {line.problem}")
        yield line


def _records(path: str) -> twins.Lines:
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


def merge_shards(folder: PathLike) -> int:
    """Write `manifest.jsonl` from the workers' shards, in key order. Returns its number of rows.

    If a key has differing rows, nothing is written, and the error names them.
    """
    folder = os.path.realpath(folder)
    merged: dict[tuple[int, ...], tuple[bytes, bytes, str]] = {}
    conflicts = []
    for path in _shards(folder):
        for line in _lines(path):
            for row, text in line.records():
                place = f"{os.path.basename(path)}:{line.number}"
                if not rows.is_sharded(row) or not all(
                    part.lstrip("-").isdecimal() for part in rows.key_of(row)
                ):
                    raise InputError(f"{place} is no row of a worker")
                key = tuple(map(int, rows.key_of(row)))
                first = merged.setdefault(key, (rows.identity(row), text.strip() + b"\n", place))
                conflicts += [f"case and chunk {key} at {first[2]} and {place}"] * (
                    first[0] != rows.identity(row)
                )
    if conflicts:
        raise ConflictError(
            f"{len(conflicts)} keys have differing rows: {'; '.join(conflicts[:10])}"
        )
    if not merged or any(
        rows.is_row(r) and not rows.is_sharded(r) for r, _ in _records(f"{folder}/{MANIFEST}")
    ):
        raise InputError(f"{folder} has no rows in {SHARDS}/, or its {MANIFEST} is a twin")
    with locks.gate(folder), disk.replacing(f"{folder}/{MANIFEST}") as sink:
        sink.write_each(merged[key][1] for key in sorted(merged))
    return len(merged)
