"""A predictor dataset: safetensors files, and one manifest row for each key."""

import fnmatch
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from blake3 import blake3

from runstow.store.api import PathLike, Spec, Store
from runstow.store.errors import ConflictError, InputError
from runstow.store.producers import rows
from runstow.store.producers.datasets import CASES
from runstow.store.producers.rows import HASHES, Key, Row
from runstow.store.system import disk
from runstow.store.system.source import hash_file
from runstow.store.tensors.formats import detect
from runstow.store.writers import arrays, manifests
from runstow.store.writers.arrays import Array
from runstow.store.writers.session import WriterSession


class _Chunk(NamedTuple):
    """Which chunk is meant. It has a seed in twin manifests, and none in a shard."""

    case_id: int
    chunk_id: int
    seed: int | None

    @property
    def key(self) -> Key:
        parts = (self.case_id, self.seed, self.chunk_id)
        return tuple(str(part) for part in parts if part is not None)

    @property
    def key_fields(self) -> dict[str, int]:
        fields = {"case_id": self.case_id, "chunk_id": self.chunk_id}
        if self.seed is not None:
            fields["seed"] = self.seed
        return fields

    @property
    def file(self) -> str:
        if self.seed is None:
            return f"steps/case_{self.case_id:06d}/{self._file_name}"
        return f"chunks/case_{self.case_id:02d}_seed_{self.seed}/{self._file_name}"

    @property
    def _file_name(self) -> str:
        return f"chunk_{self.chunk_id:02d}.safetensors"

    def block_file(self, block: int) -> str:
        return f"clean_prefeature/block_{block:02d}/case_{self.case_id:06d}/{self._file_name}"

    def file_fields(self, blocks: list[int]) -> Row:
        """The fields in which its row names its own files."""
        if self.seed is not None:
            return {"tensor_file": self.file}
        return {
            "step_tensor_file": self.file,
            "clean_prefeature_files": {str(block): self.block_file(block) for block in blocks},
            "candidate_block_ids": blocks,
        }


class DatasetWriter:
    """Writes a predictor dataset: its twin manifests, or with `worker`, that worker's shard.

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
        made_from: Spec | Iterable[Spec] = (),
    ) -> None:
        self._is_sharded = worker is not None
        self._validate = validate
        # The first glob that matches counts, so the caller's come before the usual one.
        self._dtypes_by_glob = {
            glob: arrays.dtype_name(wanted) for glob, wanted in (dtypes or {}).items()
        }
        if self._is_sharded:
            self._dtypes_by_glob.setdefault("*_timestep", "int64")
        else:
            self._dtypes_by_glob.setdefault("*timestep*", "float32")
        self._float_dtype = None if dtype is None else arrays.dtype_name(dtype)
        self._session = WriterSession(folder, manifests.own_name(worker), ref, store, made_from)
        self._case_hashes: dict[str, str] = {}
        try:
            self._manifests = manifests.Manifests(self._session, worker)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the directory. All that was saved is durable already."""
        self._session.release()

    def is_done(
        self, case_id: int, chunk_id: int, *, seed: int | None = None, verify: bool = False
    ) -> bool:
        """Whether the key has a row whose files look whole; with `verify`, have its hashes."""
        row = self._manifests.rows.get(self._chunk(case_id, chunk_id, seed).key)
        if row is None:
            return False
        hashes = row.get(HASHES, {}) if verify else {}
        return all(self._is_sound(named, hashes.get(named)) for named in rows.files_of(row))

    def forget(self, case_id: int, chunk_id: int, *, seed: int | None = None) -> None:
        """Drop a key's row, so that it may be saved with other values."""
        self._session.require_open()
        self._manifests.drop(self._chunk(case_id, chunk_id, seed).key)

    def save_case(self, case_id: int, tensors: Mapping[str, Any]) -> Path:
        """Write what a case's chunks share. A sound file stays, since rows may have its hash."""
        self._session.require_open()
        named = self._case_file(case_id)
        path = Path(self._at(named))
        content = self._serialized("case", tensors)
        digest = blake3(content).hexdigest()
        if self._is_sound(named, digest):
            return path
        recorded = self._recorded_hash(named)
        if self._is_sound(named, recorded):
            warnings.warn(f"the recomputed {named} differs; the earlier one stays", stacklevel=2)
            return path
        if recorded not in (None, digest):
            raise ConflictError(
                f"{named} is lost, and differs when recomputed; call forget() for its chunks first"
            )
        self._write(named, content)
        self._case_hashes.pop(named, None)
        return path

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
        self._session.require_open()
        chunk = self._chunk(case_id, chunk_id, seed)
        blocks = blocks or {}
        if not self._is_sound(self._case_file(case_id)):
            raise InputError(f"save_case({case_id}, ...) must come before that case's chunks")
        if blocks and not self._is_sharded:
            raise InputError("only a worker's shard has blocks; pass worker= to write one")

        contents = {chunk.file: self._serialized("chunk", tensors)}
        for block, block_tensors in blocks.items():
            contents[chunk.block_file(block)] = self._serialized("block", block_tensors)
        line = self._row_line(chunk, list(blocks), contents, metadata or {})
        row = json.loads(line)

        earlier = self._manifests.rows.get(chunk.key)
        if earlier:
            _require_same(earlier, row, chunk)
            for named, content in contents.items():
                # Under a row without hashes, a sound file is the row's own, and stays.
                if not self._is_sound(named, earlier.get(HASHES, {}).get(named)):
                    self._write(named, content)
        else:
            for named, content in contents.items():
                self._write(named, content)
            self._manifests.append(row, line)
        return Path(self._at(chunk.file))

    def publish(self) -> str | None:
        """Store the dataset as it is now: all manifests, and the files that their rows name."""
        folder = self._session.folder
        snapshot = manifests.snapshot(folder)
        return self._session.publish(folder, {"rows": snapshot.key_count}, snapshot.plan)

    def _at(self, named: str) -> str:
        return f"{self._session.folder}/{named}"

    def _case_file(self, case_id: int) -> str:
        digits = 6 if self._is_sharded else 2
        return f"{CASES}/case_{case_id:0{digits}d}.safetensors"

    def _chunk(self, case_id: int, chunk_id: int, seed: int | None) -> _Chunk:
        if (seed is None) != self._is_sharded:
            raise InputError(
                "a row of twin manifests has a seed, and a row of a worker's shard has none"
            )
        return _Chunk(int(case_id), int(chunk_id), seed=None if seed is None else int(seed))

    def _is_sound(self, named: str, digest: str | None = None) -> bool:
        """Whether a file has this hash, or if none is given, passes its format check."""
        path = rows.locate(self._session.folder, named)
        if path is None:
            return False
        path = os.path.realpath(path)
        if not os.path.isfile(path):
            return False
        if digest:
            return hash_file(path) == digest
        return not detect.damage(path)

    def _recorded_hash(self, named: str) -> str | None:
        """The hash that the first row with one has for a file."""
        for row in self._manifests.rows.values():
            hashes: dict[str, str] = row.get(HASHES, {})
            if named in hashes:
                return hashes[named]
        return None

    def _durable_case_hash(self, named: str) -> str:
        """The hash of a case file, which is made durable before the first row names it."""
        if named not in self._case_hashes:
            # Another writer may have made it, and not have synced it.
            disk.sync_path(self._at(named))
            disk.sync_path(self._at(CASES))
            self._case_hashes[named] = hash_file(os.path.realpath(self._at(named)))
        return self._case_hashes[named]

    def _row_line(
        self,
        chunk: _Chunk,
        blocks: list[int],
        contents: dict[str, bytes],
        metadata: Mapping[str, Any],
    ) -> bytes:
        """A chunk's row as a line of the manifest. `contents` has its files, by name."""
        case_file = self._case_file(chunk.case_id)
        hashes = {named: blake3(content).hexdigest() for named, content in contents.items()}
        hashes[case_file] = self._durable_case_hash(case_file)
        own_fields = {
            **chunk.key_fields,
            **chunk.file_fields(blocks),
            "case_tensor_file": case_file,
            HASHES: hashes,
        }
        taken = own_fields.keys() & metadata.keys()
        if taken:
            raise InputError(f"metadata can't set {min(taken)}, which the writer sets")
        schema_version = 4 if self._is_sharded else 1
        row = {"schema_version": schema_version, **metadata, **own_fields}
        return arrays.json_line(row, sort_keys=True)

    def _serialized(self, kind: str, tensors: Mapping[str, Any]) -> bytes:
        """The file of a case, a chunk or a block, once its tensors are converted and validated."""
        if not isinstance(tensors, Mapping):
            raise InputError(f"a {kind} must be a mapping from names to tensors")
        converted = {name: self._converted(name, value) for name, value in tensors.items()}
        if self._validate:
            self._validate(kind, {name: array.numpy() for name, array in converted.items()})
        return arrays.as_safetensors(converted)

    def _converted(self, name: str, value: Any) -> Array:
        array = arrays.on_host(name, value)
        dtype = self._wanted_dtype(name, array)
        if dtype is None:
            return array
        if "float" not in dtype and not np.isfinite(array.numpy()).all():
            raise InputError(f"{name} has values that {dtype} can't hold")
        return array.cast(dtype)

    def _wanted_dtype(self, name: str, array: Array) -> str | None:
        """What to convert a tensor to, or None to leave it as it is."""
        for glob, dtype in self._dtypes_by_glob.items():
            if fnmatch.fnmatchcase(name, glob):
                return dtype
        return self._float_dtype if array.is_float else None

    def _write(self, named: str, content: bytes) -> None:
        whole = memoryview(content)
        with self._session.replacing(self._at(named)) as sink:
            # It goes in blocks, so that the disk can follow and the last fsync is short.
            for start in range(0, len(whole), disk.BLOCK_BYTES):
                sink.write(whole[start : start + disk.BLOCK_BYTES])


def _require_same(earlier: Row, row: Row, chunk: _Chunk) -> None:
    """Raise unless a recomputed row has the earlier one's fields, and any hashes that it has."""
    differing = []
    for field in sorted((earlier.keys() | row.keys()) - {HASHES}):
        if rows.identity(earlier.get(field)) != rows.identity(row.get(field)):
            differing.append(field)
    for named, digest in earlier.get(HASHES, {}).items():
        if row[HASHES].get(named) != digest:
            differing.append(named)
    if differing:
        raise ConflictError(
            f"the recomputed row of {chunk.key_fields} differs in {', '.join(differing)}; "
            "call forget() first if it is meant to change"
        )
