"""A census layer, written in the extractor's layout."""

import itertools
import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from runstow.store.api import PathLike, Store
from runstow.store.errors import ConflictError, InputError
from runstow.store.producers import census, layers, merge
from runstow.store.producers.census import FIELDS, JOURNAL, Scratch
from runstow.store.system import disk
from runstow.store.system.source import open_file
from runstow.store.system.text import count
from runstow.store.tensors.formats import detect, npy, npz
from runstow.store.tensors.formats.zips import Zip
from runstow.store.writers import arrays
from runstow.store.writers.session import WriterSession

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
        self._session = WriterSession(folder, stem, ref, store, made_from)
        self._stem = f"{self._session.folder}/{stem}"
        self._output, self._scratch = f"{self._stem}.npz", f"{self._stem}.tmp"
        self._chunk_rows, self._keep_dtype = chunk_rows, keep_dtype
        self._kinds: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}
        self._next_chunk: dict[str, int] = {}
        self._lines: list[bytes] = []
        self._batches: list[dict[str, np.ndarray]] = []
        self._durable = self._buffered_bytes = 0
        try:
            self._resume()
        except BaseException:
            self._session.release()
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
            if self._session.release.alive:
                self.flush()
        finally:
            self._session.release()

    def append(self, rows: Sequence[Any], fields: Mapping[str, Any]) -> None:
        """Add a batch: a JSON value for each row, and for each field an array with as many rows."""
        self._session.require_open()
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
        self._session.require_open()
        if not self._lines:
            return
        try:
            if not self._durable:
                with self._session.replacing(f"{self._scratch}/{FIELDS}") as sink:
                    sink.write(json.dumps(sorted(self._kinds)).encode())
            for name, (dtype, shape) in self._kinds.items():
                number = self._next_chunk.get(name, 0)
                with self._session.replacing(
                    f"{self._scratch}/{name}_chunk{number:06d}.npy"
                ) as sink:
                    sink.write(npy.header_bytes(dtype, (len(self._lines), *shape)))
                    sink.write_each(arrays.raw(b[name]) for b in self._batches if b[name].size)
                self._next_chunk[name] = number + 1
            # Last, so that a row in the journal has all of its fields.
            disk.append(f"{self._scratch}/{JOURNAL}", b"".join(self._lines))
        except BaseException:
            self._session.release()
            raise
        self._durable, self._lines, self._batches, self._buffered_bytes = self.rows, [], [], 0

    def finish(self) -> str | None:
        """Write the .npz, and close. With a ref, publishes it and returns its hash."""
        self.flush()
        if not self._durable:
            raise InputError("a layer without rows can't be finished")
        if os.path.isdir(self._scratch):
            scratch = _read_scratch(self._scratch)
            with self._session.replacing(self._output) as sink:
                merge.write_npz(sink, scratch, self._durable, self._keep_dtype)
            self._clear(scratch, scratch.chunks_within(self._durable))
        digest = self._session.publish(self._output, {"rows": self._durable})
        self._session.release()
        return digest

    def _scratch_temp(self) -> str:
        """One name for all scratches of the layer, so that the next writer finds what is left."""
        return self._session.temp(f"{self._stem}.tmp")

    def _clear(self, scratch: Scratch, held: set[str]) -> None:
        """Remove a scratch. Whole chunks that are not `held` elsewhere go into the store first."""
        lacking = sorted(scratch.whole_chunks - held)
        message = f"set aside by a census writer from {scratch.path}"
        copies = [self._session.store.put(path, message=message) for path in lacking]
        if copies:
            warnings.warn(
                f"{scratch.path} had {count(len(copies), 'chunk')} with values that the layer"
                f" lacks, now in the store as {', '.join(copy[:12] for copy in copies)}",
                stacklevel=4,
            )
        names = os.listdir(scratch.path)
        ours = {f"{scratch.path}/{name}" for name in names if _is_ours(name)}
        if len(ours) < len(names):  # a person's own files stay
            for path in census.clearing_order(ours, held):
                disk.remove(path)
            disk.sync_path(scratch.path)
            return
        # By way of a rename: a half-deleted scratch would look like a shorter run's.
        temp = self._scratch_temp()
        disk.rename(scratch.path, temp)
        disk.sync_path(self._session.folder)
        disk.remove(temp)
        disk.sync_path(self._session.folder)

    def _resume(self) -> None:
        # Asking for a temp's name clears what a crash left under it.
        self._scratch_temp()
        self._session.temp(self._output)
        disk.sync_path(self._session.folder)
        paths = self._find_scratches()
        output = self._whole_output(has_scratch=bool(paths))
        try:
            scratches = [_read_scratch(path) for path in paths]
            choice = layers.choose(scratches, output)
            source = choice.source or _better_than_output(choice, output)
            rows = source.durable_rows() if source else 0
        except census.AmbiguousError as error:
            where = " and ".join(paths)
            raise ConflictError(f"{where}: {error}; to start over, move it away") from None
        for short, long in choice.prefixes:
            if long is source:
                _sync_scratch(long)
                self._clear(short, short.chunks_within(merge.prefix_rows(short)))
            else:
                self._clear(short, self._held_for_good(short, output, choice))
        for scratch in choice.merged:
            if scratch is not source:
                self._clear(scratch, self._held_for_good(scratch, output, choice))
        if source:
            self._cut_to(self._adopt(source), rows)
            return
        self._scratch = self._free_scratch_path()
        if output:
            self._durable = output.overlap(Scratch(self._scratch)).rows

    def _find_scratches(self) -> list[str]:
        """A folder in which only a person's own files are left is no scratch."""
        folder, output_name = os.path.split(self._output)
        paths = []
        for name in sorted(os.listdir(folder)):
            path = f"{folder}/{name}"
            if census.output_name(name) != output_name or not os.path.isdir(path):
                continue
            inside = os.listdir(path)
            if not inside or any(map(_is_ours, inside)):
                paths.append(path)
        return paths

    def _whole_output(self, *, has_scratch: bool) -> layers.Output | None:
        if not os.path.exists(self._output):
            return None
        damage = detect.damage(self._output)
        if damage and not has_scratch:
            raise ConflictError(
                f"{self._output} is damaged ({damage}); to start over, move it away"
            )
        if damage:
            return None
        overlaps: dict[str, merge.Overlap] = {}

        def overlap(scratch: Scratch) -> merge.Overlap:
            if scratch.path not in overlaps:
                overlaps[scratch.path] = merge.overlap(self._output, scratch)
            return overlaps[scratch.path]

        return layers.Output(self._output, overlap, self._keep_dtype)

    def _held_for_good(
        self, scratch: Scratch, output: layers.Output | None, choice: layers.Choice
    ) -> set[str]:
        """The chunks that the .npz has, now durably; none if other rows are to replace it."""
        if output is None or choice.source:
            return set()
        disk.sync_path(output.path)  # the extractor does not
        return output.held_chunks(scratch)

    def _free_scratch_path(self) -> str:
        usual = f"{self._stem}.tmp"
        return f"{self._stem}_{disk.random_id()[:8]}" if os.path.lexists(usual) else usual

    def _adopt(self, scratch: Scratch) -> Scratch:
        """Go on in this scratch, under the usual name if that is free."""
        if os.path.lexists(self._scratch):
            self._scratch = scratch.path
            return scratch
        disk.rename_new(scratch.path, self._scratch)
        disk.sync_path(self._session.folder)
        return _read_scratch(self._scratch)

    def _cut_to(self, scratch: Scratch, rows: int) -> None:
        """Leave just the durable rows. The journal goes first, as a row needs its line."""
        if any(len(chunks) > len(scratch.leading(n)) + 1 for n, chunks in scratch.chunks.items()):
            warnings.warn(
                f"a chunk in {self._scratch} is lost: going on from row {rows}", stacklevel=4
            )
        with self._session.replacing(f"{self._scratch}/{JOURNAL}") as sink:
            lines = itertools.islice(scratch.metadata(), rows)
            sink.write_each(b" ".join(line.splitlines()) + b"\n" for line in lines)
        if rows:
            with self._session.replacing(f"{self._scratch}/{FIELDS}") as sink:
                sink.write(json.dumps(sorted(scratch.chunks)).encode())
        keep = {JOURNAL, FIELDS}
        too_long = []
        for name in scratch.chunks if rows else ():
            header, left = scratch.header(name), rows
            self._kinds[name] = (header.dtype, header.shape[1:])
            for chunk in scratch.leading(name):
                if left <= 0:
                    break
                if left < chunk.rows:
                    too_long.append((chunk, left))
                disk.sync_path(chunk.path)  # the extractor does not
                keep.add(os.path.basename(chunk.path))
                self._next_chunk[name], left = chunk.number + 1, left - chunk.rows
        for name in sorted(set(os.listdir(self._scratch)) - keep):
            if _is_ours(name):
                disk.remove(f"{self._scratch}/{name}")
        disk.sync_path(self._scratch)
        # Last: a rewritten chunk that is followed by older ones would look like a retry's.
        for chunk, left in too_long:
            self._shorten(chunk, left)
        self._durable = rows

    def _shorten(self, chunk: census.Chunk, rows: int) -> None:
        with open_file(chunk.path) as source, self._session.replacing(chunk.path) as sink:
            header = npy.read_header(source)
            sink.write(npy.header_bytes(header.dtype, (rows, *header.shape[1:])))
            sink.write_each(npy.row_blocks(source, header, rows))

    def _reopen(self, kinds: Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]) -> None:
        """Turn an .npz, such as the agent makes of a dead layer, back into a first chunk."""
        temp = self._scratch_temp()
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
        disk.sync_path(self._session.folder)
        self._next_chunk = dict.fromkeys(kinds, 1)


def _is_ours(name: str) -> bool:
    return census.is_scratch_file(name) or name.startswith(disk.TEMP_PREFIX)


def _read_scratch(path: str) -> Scratch:
    scratch = census.read_scratch(path, os.listdir(path))
    if scratch.pickled:
        raise InputError(f"{path} holds pickles; `runstow finalize --allow-pickle` merges them")
    return scratch


def _sync_scratch(scratch: Scratch) -> None:
    """The extractor does not sync its chunks, and these are to become the only copy."""
    for path in sorted(scratch.whole_chunks):
        disk.sync_path(path)
    if scratch.metadata_path:
        disk.sync_path(scratch.metadata_path)
    disk.sync_path(scratch.path)


def _better_than_output(choice: layers.Choice, output: layers.Output | None) -> Scratch | None:
    """A scratch that gives the very rows of the .npz, and has an unfinished batch as well.

    The job redoes that batch, so going on from there needs nothing to be set aside.
    """
    if output is None:
        return None
    for scratch in choice.merged:
        overlap = output.overlap(scratch)
        is_same_run = overlap.agrees and overlap.fields == scratch.chunks.keys()
        if is_same_run and not scratch.whole_chunks <= overlap.contained:
            with suppress(census.AmbiguousError):
                if scratch.rows() == overlap.rows:
                    return scratch
    return None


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
