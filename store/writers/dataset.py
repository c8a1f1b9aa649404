"""A predictor dataset: safetensors files, and one manifest row for each key."""

import fnmatch
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from blake3 import blake3

from runstow.store.api import PathLike, Store
from runstow.store.errors import ConflictError, InputError
from runstow.store.producers import rows
from runstow.store.producers.rows import HASHES
from runstow.store.system import disk
from runstow.store.system.source import hash_file
from runstow.store.tensors.formats import detect
from runstow.store.writers import arrays, manifests
from runstow.store.writers.arrays import Array
from runstow.store.writers.manifests import Row
from runstow.store.writers.session import WriterSession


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
        self._dtypes = [
            (g, arrays.dtype_name(d)) for g, d in [*(dtypes or {}).items(), *usual.items()]
        ]
        self._dtype = None if dtype is None else arrays.dtype_name(dtype)
        self._session = WriterSession(folder, manifests.own_names(worker)[0], ref, store, made_from)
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
        self._session.release()

    def _at(self, name: str) -> str:
        return f"{self._session.folder}/{name}"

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
        return self._manifests.rows.get(_parts_of(key))

    def _is_sound(self, named: str, digest: str | None = None) -> bool:
        path = rows.locate(self._session.folder, named)
        if not (path and os.path.isfile(path := os.path.realpath(path))):
            return False
        return hash_file(path) == digest if digest else not detect.damage(path)

    def is_done(
        self, case_id: int, chunk_id: int, *, seed: int | None = None, verify: bool = False
    ) -> bool:
        """Whether the key has a row whose files look whole; with `verify`, have its hashes."""
        row = self._known(self._key(case_id, chunk_id, seed))
        hashes = row.get(HASHES, {}) if row and verify else {}
        return row is not None and all(self._is_sound(n, hashes.get(n)) for n in rows.files_of(row))

    def forget(self, case_id: int, chunk_id: int, *, seed: int | None = None) -> None:
        """Drop a key's row, so that it may be saved with other values."""
        self._session.require_open()
        self._manifests.drop(_parts_of(self._key(case_id, chunk_id, seed)))

    def _converted(self, kind: str, tensors: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(tensors, Mapping):
            raise InputError(f"a {kind} is a mapping from names to tensors")
        converted = {}
        for name, value in tensors.items():
            array = arrays.on_host(name, value)
            exceptions = (d for glob, d in self._dtypes if fnmatch.fnmatchcase(name, glob))
            dtype = next(exceptions, self._dtype if array.is_float else None)
            if dtype and "float" not in dtype and not np.isfinite(array.numpy()).all():
                raise InputError(f"{name} has values that {dtype} can't hold")
            converted[name] = array.cast(dtype or array.dtype)
        if self._validate:
            self._validate(kind, {name: array.numpy() for name, array in converted.items()})
        return converted

    def _write(self, named: str, tensors: Mapping[str, Array]) -> None:
        with self._session.replacing(self._at(named)) as sink:
            sink.write_each(arrays.safetensors_blocks(tensors))

    def save_case(self, case_id: int, tensors: Mapping[str, Any]) -> Path:
        """Write what a case's chunks share. A sound file stays, since rows may have its hash."""
        self._session.require_open()
        named, converted = self._case_file(case_id), self._converted("case", tensors)
        digest, every = _hash_of(converted), self._manifests.rows.values()
        if not self._is_sound(named, digest):
            recorded = next((r[HASHES][named] for r in every if named in r.get(HASHES, ())), None)
            if self._is_sound(named, recorded):
                warnings.warn(
                    f"the recomputed {named} differs; the earlier one stays", stacklevel=2
                )
            elif recorded not in (None, digest):
                raise ConflictError(
                    f"{named} is lost, and differs when recomputed; forget() its chunks"
                )
            else:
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
        self._session.require_open()
        key, case = self._key(case_id, chunk_id, seed), self._case_file(case_id)
        if not self._is_sound(case):
            raise InputError(f"save_case({case_id}, ...) must come before that case's chunks")
        row, files = self._layout(key, list(blocks or {}))
        contents = [self._converted("chunk", tensors)]
        contents += [self._converted("block", block) for block in (blocks or {}).values()]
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
            _require_same(known, row, key)
        for named, content in zip(files, contents, strict=True):
            # Under a row without hashes, a sound file is the row's own, and stays.
            if not (known and self._is_sound(named, known.get(HASHES, {}).get(named))):
                self._write(named, content)
        if not known:
            self._manifests.append(row, line)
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

    def publish(self) -> str | None:
        """Store the dataset as it is now: all manifests, and the files that their rows name."""
        plan, keys = manifests.snapshot(self._session.folder)
        return self._session.publish(self._session.folder, {"rows": keys}, plan)


def _parts_of(key: Row) -> manifests.Key:
    return tuple(str(key[name]) for name in ("case_id", "seed", "chunk_id") if name in key)


def _require_same(known: Row, row: Row, key: Row) -> None:
    names = (known.keys() | row.keys()) - {HASHES}
    differing = sorted(n for n in names if rows.identity(known.get(n)) != rows.identity(row.get(n)))
    differing += [
        file for file, digest in known.get(HASHES, {}).items() if row[HASHES].get(file) != digest
    ]
    if differing:
        raise ConflictError(
            f"recomputed, {key} differs in {', '.join(differing)}; forget() lets it change"
        )


def _hash_of(tensors: Mapping[str, Array]) -> str:
    hasher = blake3()
    for block in arrays.safetensors_blocks(tensors):
        hasher.update(block)
    return hasher.hexdigest()
