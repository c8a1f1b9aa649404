"""A census layer, written in the extractor's layout."""

import itertools
import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from runstow.store import disk
from runstow.store.api import PathLike, Store
from runstow.store.errors import ConflictError, InputError
from runstow.store.formats import detect, npy, npz
from runstow.store.formats.zips import Zip
from runstow.store.runs import census, merge
from runstow.store.runs.census import FIELDS, JOURNAL, Scratch
from runstow.store.source import open_file
from runstow.store.writers import arrays
from runstow.store.writers.tenancy import Tenancy

_BUFFER_BYTES = 64 << 20


class CensusWriter:
    """Writes `l<layer>_census_raw.npz` in `folder`. After a crash, go on from row `rows`."""

    def __init__(
        self,
        folder: PathLike,
        layer: int,
        *,
        chunk_rows: int = 256,
        keep_dtype: bool = False,
        ref: str | None = None,
        store: Store | None = None,
        made_from: Iterable[str] = (),
    ) -> None:
        if not census.LAYER.fullmatch(stem := f"l{layer}_census_raw"):
            raise InputError(f"a layer's number is a whole number from 0, not {layer!r}")
        self._home = Tenancy(folder, stem, ref, store, made_from)
        self._output, self._scratch = (
            f"{self._home.folder}/{stem}{end}" for end in (".npz", ".tmp")
        )
        self._chunk_rows, self._keep_dtype = chunk_rows, keep_dtype
        self._kinds: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}
        self._next_chunk: dict[str, int] = {}
        self._lines: list[bytes] = []
        self._batches: list[dict[str, np.ndarray]] = []
        self._durable = self._buffered_bytes = 0
        try:
            self._resume()
        except BaseException:
            self._home.release()
            raise

    @property
    def rows(self) -> int:
        """The rows so far. In a new writer, those that an earlier one made durable."""
        return self._durable + len(self._lines)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Make all rows durable, and let go of the layer without finishing it."""
        try:
            if self._home.release.alive:
                self.flush()
        finally:
            self._home.release()

    def append(self, rows: Sequence[Any], fields: Mapping[str, Any]) -> None:
        """Add a batch: a JSON value for each row, and for each field an array with as many rows."""
        self._home.require_open()
        lines = [_strict_line(row) for row in rows]
        batch = {
            name: np.array(arrays.on_host(name, value).numpy()) for name, value in fields.items()
        }
        for name, array in batch.items():
            if (
                not name.isprintable()
                or "/" in name
                or name in ("", "_metadata")
                or len(name.encode()) > 200
            ):
                raise InputError(f"{name!r} can't name a field")
            if array.shape[:1] != (len(lines),):
                raise InputError(
                    f"{name} has the shape {array.shape}, but the batch has {len(lines)} rows"
                )
        kinds = {name: (array.dtype, array.shape[1:]) for name, array in batch.items()}
        if not kinds or self.rows + len(lines) > census.MAX_ROWS:
            raise InputError(f"a layer needs a field, and holds {census.MAX_ROWS:,} rows at most")
        if self._durable and not self._kinds:
            self._reopen(kinds)
        _require_same(self._kinds or kinds, kinds)
        self._kinds = kinds
        self._lines += lines
        self._batches.append(batch)
        self._buffered_bytes += sum(array.nbytes for array in batch.values())
        if len(self._lines) >= self._chunk_rows or self._buffered_bytes >= _BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        """Make all rows so far durable. If it fails, the writer is closed: open a new one."""
        self._home.require_open()
        if not self._lines:
            return
        try:
            if not self._durable:
                with self._home.replacing(f"{self._scratch}/{FIELDS}") as sink:
                    sink.write(json.dumps(sorted(self._kinds)).encode())
            for name, (dtype, shape) in self._kinds.items():
                number = self._next_chunk.get(name, 0)
                with self._home.replacing(f"{self._scratch}/{name}_chunk{number:06d}.npy") as sink:
                    sink.write(npy.header_bytes(dtype, (len(self._lines), *shape)))
                    sink.write_each(arrays.raw(b[name]) for b in self._batches if b[name].size)
                self._next_chunk[name] = number + 1
            # Last, so that a row in the journal has all of its fields.
            disk.append(f"{self._scratch}/{JOURNAL}", b"".join(self._lines))
        except BaseException:
            self._home.release()
            raise
        self._durable, self._lines, self._batches, self._buffered_bytes = self.rows, [], [], 0

    def finish(self) -> str | None:
        """Write the .npz, and close. With a ref, publishes it and returns its hash."""
        self.flush()
        if not self._durable:
            raise InputError("a layer without rows can't be finished")
        if os.path.isdir(self._scratch):
            scratch = self._read_scratch()
            with self._home.replacing(self._output) as sink:
                merge.write_npz(sink, scratch, self._durable, self._keep_dtype)
            self._remove_scratch()
        digest = self._home.publish(self._output, {"rows": self._durable})
        self._home.release()
        return digest

    def _read_scratch(self) -> Scratch:
        return census.read_scratch(self._scratch, os.listdir(self._scratch))

    def _remove_scratch(self) -> None:
        """By way of a rename: a half-deleted scratch would look like a shorter run's."""
        disk.rename(self._scratch, temp := self._home.temp(self._scratch))
        disk.sync_path(self._home.folder)
        disk.remove(temp)
        disk.sync_path(self._home.folder)

    def _resume(self) -> None:
        folder, name = os.path.split(self._output)
        for path in (self._scratch, self._output):
            self._home.temp(path)  # clears what a crash left under that name
        found = [
            n
            for n in os.listdir(folder)
            if census.output_name(n) == name and os.path.isdir(f"{folder}/{n}")
        ]
        if len(found) > 1:
            raise ConflictError(
                f"{' and '.join(sorted(found))} are both scratch for {name}; move one away"
            )
        if found and f"{folder}/{found[0]}" != self._scratch:
            disk.rename_new(f"{folder}/{found[0]}", self._scratch)
        disk.sync_path(folder)
        scratch = self._read_scratch() if found else Scratch(self._scratch)
        if scratch.pickled:
            raise InputError(
                f"{scratch.path} holds pickles; `runstow finalize --allow-pickle` merges them"
            )
        damage = detect.damage(self._output) if os.path.exists(self._output) else "absent"
        if not found and damage not in (None, "absent"):
            raise ConflictError(
                f"{self._output} is damaged ({damage}); to start over, move it away"
            )
        try:
            if not damage and self._is_merged(scratch):
                return self._remove_scratch() if found else None
            if found:
                self._cut_to(scratch, scratch.durable_rows())
        except census.AmbiguousError as error:
            raise ConflictError(f"{self._scratch}: {error}; to start over, move it away") from None

    def _is_merged(self, scratch: Scratch) -> bool:
        """Whether the .npz has all that the scratch has. If it has other rows and more, raise."""
        merged = merge.overlap(self._output, scratch)
        whole = {
            chunk.path for chunks in scratch.chunks.values() for chunk in chunks if chunk.header
        }
        if whole <= merged.contained or (merged.agrees and scratch.durable_rows() <= merged.rows):
            self._durable = merged.rows
            return True
        if scratch.durable_rows() < merged.rows:
            raise census.AmbiguousError(f"{self._output} has more rows, of another run")
        return False

    def _cut_to(self, scratch: Scratch, rows: int) -> None:
        """Leave just the durable rows. The journal goes first, as a row needs its line."""
        if any(len(chunks) > len(scratch.leading(n)) + 1 for n, chunks in scratch.chunks.items()):
            warnings.warn(
                f"a chunk in {self._scratch} is lost: going on from row {rows}", stacklevel=4
            )
        with self._home.replacing(f"{self._scratch}/{JOURNAL}") as sink:
            lines = itertools.islice(scratch.metadata(), rows)
            sink.write_each(b" ".join(line.splitlines()) + b"\n" for line in lines)
        if rows:
            with self._home.replacing(f"{self._scratch}/{FIELDS}") as sink:
                sink.write(json.dumps(sorted(scratch.chunks)).encode())
        keep = {JOURNAL, FIELDS}
        for name in scratch.chunks if rows else ():
            header, left = scratch.header(name), rows
            self._kinds[name] = (header.dtype, header.shape[1:])
            for chunk in scratch.leading(name):
                if left <= 0:
                    break
                if left < chunk.rows and chunk.header:
                    with open_file(chunk.path) as source, self._home.replacing(chunk.path) as sink:
                        sink.write(npy.header_bytes(header.dtype, (left, *header.shape[1:])))
                        sink.write_each(npy.row_blocks(source, chunk.header, left))
                disk.sync_path(chunk.path)  # the extractor does not
                keep.add(os.path.basename(chunk.path))
                self._next_chunk[name], left = chunk.number + 1, left - chunk.rows
        for name in sorted(set(os.listdir(self._scratch)) - keep):
            if census.is_scratch_file(name) or name.startswith(disk.TEMP_PREFIX):
                disk.remove(f"{self._scratch}/{name}")
        disk.sync_path(self._scratch)
        self._durable = rows

    def _reopen(self, kinds: Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]) -> None:
        """Turn an .npz, such as the agent makes of a dead layer, back into a first chunk."""
        temp = self._home.temp(self._scratch)
        with open_file(self._output) as source:
            archive = Zip(source)
            headers = {name: h for name, h in npz.headers(archive).items() if name != "_metadata"}
            was_wider = {name for name, (dtype, _) in kinds.items() if dtype == np.float32}
            stored = {
                name: (
                    np.dtype("f4") if name in was_wider and h.dtype == np.float16 else h.dtype,
                    h.shape[1:],
                )
                for name, h in headers.items()
            }
            _require_same(stored, kinds)
            os.mkdir(temp)
            for name, header in headers.items():
                with disk.new_file(f"{temp}/{name}_chunk000000.npy") as sink:
                    sink.write(npy.header_bytes(kinds[name][0], (self._durable, *header.shape[1:])))
                    for block in npy.row_blocks(archive.open(f"{name}.npy"), header, self._durable):
                        sink.write(
                            arrays.raw(np.frombuffer(block, header.dtype).astype(kinds[name][0]))
                        )
            with disk.new_file(f"{temp}/{JOURNAL}") as sink:
                lines = census.metadata_rows(archive.open(census.METADATA))
                sink.write_each(b" ".join(line.splitlines()) + b"\n" for line in lines)
        with disk.new_file(f"{temp}/{FIELDS}") as sink:
            sink.write(json.dumps(sorted(kinds)).encode())
        disk.sync_path(temp)
        disk.rename_new(temp, self._scratch)
        disk.sync_path(self._home.folder)
        self._next_chunk = dict.fromkeys(kinds, 1)


def _strict_line(row: Any) -> bytes:
    """The layout's readers refuse NaN and infinities, which its extractor writes as null."""
    return arrays.json_line(json.loads(arrays.json_line(row), parse_constant=lambda _: None))


def _require_same(known: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name in sorted(known.keys() | given.keys()):
        if name not in known or name not in given or known[name] != given[name]:
            was, now = (
                f"{k[name][0]} {k[name][1]}" if name in k else "absent" for k in (known, given)
            )
            raise InputError(
                f"the field {name} was {was} in earlier rows, and is {now} in this batch"
            )
