"""A CensusWriter's files: taking over what a crash left, adding chunks, and merging them."""

import itertools
import json
import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from runstow.store.errors import ConflictError, InputError
from runstow.store.producers import census, census_metadata, layers, merge, overlaps
from runstow.store.producers.census import FIELDS, JOURNAL, AmbiguousError
from runstow.store.producers.scratches import Chunk, Scratch, read_scratch
from runstow.store.system import disk
from runstow.store.system.source import open_file
from runstow.store.system.text import count
from runstow.store.tensors.formats import detect, npy, npz
from runstow.store.tensors.formats.zips import Zip
from runstow.store.writers import arrays
from runstow.store.writers.session import WriterSession

# An array for each field, all with the same number of rows.
Batch = dict[str, np.ndarray]
# A warning from a private method points at the program's call of the CensusWriter.
_PROGRAM_STACK_LEVEL = 4


class RowType(NamedTuple):
    """The dtype and the shape of one row of a field."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def header_bytes(self, rows: int) -> bytes:
        """The start of an .npy file with that many rows."""
        return npy.header_bytes(self.dtype, (rows, *self.shape))


def require_same_types(known: Mapping[str, RowType], given: Mapping[str, RowType]) -> None:
    for name in sorted(known.keys() | given.keys()):
        if known.get(name) != given.get(name):
            raise InputError(
                f"the field {name} was {_describe(known.get(name))} in earlier rows,"
                f" and is {_describe(given.get(name))} in this batch"
            )


def _describe(row_type: RowType | None) -> str:
    return "absent" if row_type is None else f"{row_type.dtype} {row_type.shape}"


class LayerFiles:
    """One layer's scratch and .npz. Call `resume` first.

    `rows` counts the durable rows. `types` has each field's row type, once that is known.
    """

    def __init__(self, session: WriterSession, layer_name: str, *, keep_dtype: bool) -> None:
        self._session = session
        self._keep_dtype = keep_dtype
        self._stem = f"{session.folder}/{layer_name}"
        self._usual_scratch = f"{self._stem}.tmp"
        self._scratch = self._usual_scratch
        self._next_chunk: dict[str, int] = {}
        self.output = f"{self._stem}.npz"
        self.rows = 0
        self.types: dict[str, RowType] = {}

    def resume(self) -> None:
        """Go on from the scratch or the .npz that has the most rows, and clear other scratches."""
        # Asking for a temp's name clears what a crash left under it.
        self._scratch_temp()
        self._session.temp(self.output)
        disk.sync_path(self._session.folder)
        paths = self._find_scratches()
        output = self._whole_output(has_scratch=bool(paths))
        try:
            choice = layers.choose([_read_scratch(path) for path in paths], output)
            source = choice.source or _better_than_output(choice, output)
            rows = source.durable_rows() if source else 0
        except AmbiguousError as error:
            where = " and ".join(paths)
            raise ConflictError(f"{where}: {error}; to start over, move it away") from None
        for short, long in choice.prefixes:
            if long is source:
                _sync_scratch(long)
                self._clear(short, held=short.chunks_within(short.prefix_rows()))
            else:
                self._clear(short, held=_durably_held(short, output, choice))
        for scratch in choice.merged:
            if scratch is not source:
                self._clear(scratch, held=_durably_held(scratch, output, choice))
        if source:
            self._cut_to(self._adopt(source), rows)
            return
        if os.path.lexists(self._usual_scratch):
            self._scratch = f"{self._stem}_{disk.random_id()[:8]}"
        if output:
            self.rows = output.overlap(Scratch(self._scratch)).rows

    def begin(self, types: dict[str, RowType]) -> None:
        """Take the types from the first batch. If only the .npz has the rows, reopen it."""
        if self.rows:
            self._reopen(types)
        self.types = types

    def add_chunks(self, lines: list[bytes], batches: list[Batch]) -> None:
        """Durably add one chunk of each field, and the rows' journal lines."""
        if not self.rows:
            self._write_field_list(self.types)
        for name, row_type in self.types.items():
            number = self._next_chunk.get(name, 0)
            path = f"{self._scratch}/{census.chunk_name(name, number)}"
            with self._session.replacing(path) as sink:
                sink.write(row_type.header_bytes(len(lines)))
                sink.write_each(arrays.raw(batch[name]) for batch in batches if batch[name].size)
            self._next_chunk[name] = number + 1
        # The journal comes last, so that a row in it has all of its fields.
        disk.append(f"{self._scratch}/{JOURNAL}", b"".join(lines))
        self.rows += len(lines)

    def merge(self) -> None:
        """Turn the scratch into the .npz. Without a scratch, the .npz has all rows already."""
        if not os.path.isdir(self._scratch):
            return
        scratch = _read_scratch(self._scratch)
        with self._session.replacing(self.output) as sink:
            merge.write_npz(sink, scratch, self.rows, keep_dtype=self._keep_dtype)
        self._clear(scratch, held=scratch.chunks_within(self.rows))

    def _scratch_temp(self) -> str:
        """One name for all scratches of the layer, so that the next writer finds what is left."""
        return self._session.temp(self._usual_scratch)

    def _write_field_list(self, names: Iterable[str]) -> None:
        with self._session.replacing(f"{self._scratch}/{FIELDS}") as sink:
            sink.write(_field_list(names))

    def _find_scratches(self) -> list[str]:
        """The layer's scratches. A folder with only a person's own files left is not one."""
        folder, output_name = os.path.split(self.output)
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
        """The .npz, if it is sound. A damaged one is an error unless a scratch can replace it."""
        if not os.path.exists(self.output):
            return None
        damage = detect.damage(self.output)
        if damage and not has_scratch:
            raise ConflictError(f"{self.output} is damaged ({damage}); to start over, move it away")
        if damage:
            return None
        measured: dict[str, overlaps.Overlap] = {}

        def overlap(scratch: Scratch) -> overlaps.Overlap:
            if scratch.path not in measured:
                measured[scratch.path] = overlaps.measure(self.output, scratch)
            return measured[scratch.path]

        return layers.Output(path=self.output, overlap=overlap, keep_dtype=self._keep_dtype)

    def _clear(self, scratch: Scratch, held: set[str]) -> None:
        """Remove a scratch. Whole chunks that are not `held` elsewhere go into the store first."""
        lacking = sorted(scratch.whole_chunks - held)
        message = f"set aside by a census writer from {scratch.path}"
        copies = [self._session.store.put(path, message=message) for path in lacking]
        if copies:
            warnings.warn(
                f"{scratch.path} had {count(len(copies), 'chunk')} with values that the layer"
                f" lacks, now in the store as {', '.join(copy[:12] for copy in copies)}",
                stacklevel=_PROGRAM_STACK_LEVEL,
            )
        names = os.listdir(scratch.path)
        ours = {f"{scratch.path}/{name}" for name in names if _is_ours(name)}
        if len(ours) < len(names):  # A person's own files stay.
            for path in census.clearing_order(ours, held):
                disk.remove(path)
            disk.sync_path(scratch.path)
            return
        # Rename it first, because a half-deleted scratch would look like a shorter run's.
        temp = self._scratch_temp()
        disk.rename(scratch.path, temp)
        disk.sync_path(self._session.folder)
        disk.remove(temp)
        disk.sync_path(self._session.folder)

    def _adopt(self, scratch: Scratch) -> Scratch:
        """Go on in this scratch, under the usual name if that is free."""
        if os.path.lexists(self._usual_scratch):
            self._scratch = scratch.path
            return scratch
        disk.rename_new(scratch.path, self._usual_scratch)
        disk.sync_path(self._session.folder)
        return _read_scratch(self._usual_scratch)

    def _cut_to(self, scratch: Scratch, rows: int) -> None:
        """Leave just the durable rows. The journal goes first, as a row needs its line."""
        if _has_chunks_after_a_gap(scratch):
            warnings.warn(
                f"a chunk in {self._scratch} is lost: going on from row {rows}",
                stacklevel=_PROGRAM_STACK_LEVEL,
            )
        with self._session.replacing(f"{self._scratch}/{JOURNAL}") as sink:
            sink.write_each(map(_journal_line, itertools.islice(scratch.metadata(), rows)))
        kept: list[_KeptChunk] = []
        if rows:
            self._write_field_list(scratch.chunks)
            for name in scratch.chunks:
                header = scratch.header(name)
                self.types[name] = RowType(header.dtype, header.shape[1:])
                in_field = _chunks_up_to(scratch.leading(name), rows)
                self._next_chunk[name] = len(in_field)
                kept += in_field
        keep_names = {JOURNAL, FIELDS}
        for chunk, _ in kept:
            disk.sync_path(chunk.path)  # The extractor does not sync its chunks.
            keep_names.add(os.path.basename(chunk.path))
        for name in sorted(set(os.listdir(self._scratch)) - keep_names):
            if _is_ours(name):
                disk.remove(f"{self._scratch}/{name}")
        disk.sync_path(self._scratch)
        # This comes last, because a rewritten chunk before older ones would look like a retry's.
        for chunk, kept_rows in kept:
            if kept_rows < chunk.rows:
                self._shorten(chunk, kept_rows)
        self.rows = rows

    def _shorten(self, chunk: Chunk, rows: int) -> None:
        with open_file(chunk.path) as source, self._session.replacing(chunk.path) as sink:
            header = npy.read_header(source)
            sink.write(npy.header_bytes(header.dtype, (rows, *header.shape[1:])))
            sink.write_each(npy.row_blocks(source, header, rows))

    def _reopen(self, types: Mapping[str, RowType]) -> None:
        """Turn an .npz, such as the agent makes of a dead layer, back into a first chunk."""
        temp = self._scratch_temp()
        with open_file(self.output) as source:
            archive = Zip(source)
            headers = npz.headers(archive)
            headers.pop(census.METADATA_FIELD, None)
            stored = {}
            for name, header in headers.items():
                stored[name] = _type_before_merge(header, types.get(name))
            require_same_types(stored, types)
            os.mkdir(temp)
            for name, header in headers.items():
                with disk.new_file(f"{temp}/{census.chunk_name(name, 0)}") as sink:
                    sink.write(types[name].header_bytes(self.rows))
                    for block in npy.row_blocks(archive.open(f"{name}.npy"), header, self.rows):
                        values = np.frombuffer(block, header.dtype)
                        sink.write(arrays.raw(values.astype(types[name].dtype)))
            with disk.new_file(f"{temp}/{JOURNAL}") as sink:
                metadata = census_metadata.array_rows(archive.open(census.METADATA))
                sink.write_each(map(_journal_line, metadata))
        with disk.new_file(f"{temp}/{FIELDS}") as sink:
            sink.write(_field_list(types))
        disk.sync_path(temp)
        disk.rename_new(temp, self._scratch)
        disk.sync_path(self._session.folder)
        self._next_chunk = dict.fromkeys(types, 1)


class _KeptChunk(NamedTuple):
    """A chunk, and how many of its rows stay."""

    chunk: Chunk
    rows: int


def _chunks_up_to(chunks: list[Chunk], rows: int) -> list[_KeptChunk]:
    """The chunks that hold a field's first `rows` rows."""
    kept = []
    missing = rows
    for chunk in chunks:
        if missing <= 0:
            break
        kept.append(_KeptChunk(chunk, min(missing, chunk.rows)))
        missing -= chunk.rows
    return kept


def _has_chunks_after_a_gap(scratch: Scratch) -> bool:
    """Whether a field loses more than the one chunk that a crash can tear."""
    for name, chunks in scratch.chunks.items():
        if len(chunks) > len(scratch.leading(name)) + 1:
            return True
    return False


def _type_before_merge(header: npy.Header, given: RowType | None) -> RowType:
    """The row type of a field in the .npz. Float16 was float32 if the job now gives that."""
    if given and given.dtype == np.float32 and header.dtype == np.float16:
        return RowType(given.dtype, header.shape[1:])
    return RowType(header.dtype, header.shape[1:])


def _field_list(names: Iterable[str]) -> bytes:
    return json.dumps(sorted(names)).encode()


def _journal_line(row_json: bytes) -> bytes:
    return b" ".join(row_json.splitlines()) + b"\n"


def _is_ours(name: str) -> bool:
    """Whether a file in a scratch is a writer's, and not a person's."""
    return census.is_scratch_file(name) or name.startswith(disk.TEMP_PREFIX)


def _read_scratch(path: str) -> Scratch:
    scratch = read_scratch(path, os.listdir(path))
    if scratch.pickled:
        raise InputError(f"{path} holds pickles; `runstow finalize --allow-pickle` merges them")
    return scratch


def _sync_scratch(scratch: Scratch) -> None:
    """Make a scratch durable before it becomes the only copy. The extractor does not sync."""
    for path in sorted(scratch.whole_chunks):
        disk.sync_path(path)
    if scratch.metadata_path:
        disk.sync_path(scratch.metadata_path)
    disk.sync_path(scratch.path)


def _durably_held(
    scratch: Scratch, output: layers.Output | None, choice: layers.Choice
) -> set[str]:
    """The chunks that the .npz has, now durably; none if other rows are to replace it."""
    if output is None or choice.source:
        return set()
    disk.sync_path(output.path)  # The extractor does not sync it.
    return output.held_chunks(scratch)


def _better_than_output(choice: layers.Choice, output: layers.Output | None) -> Scratch | None:
    """A scratch that gives the very rows of the .npz, and has an unfinished batch as well.

    The job redoes that batch, so going on from there needs nothing to be set aside.
    """
    if output is None:
        return None
    for scratch in choice.merged:
        overlap = output.overlap(scratch)
        if overlap.is_same_run(scratch) and not overlap.contains_all(scratch):
            with suppress(AmbiguousError):
                if scratch.rows() == overlap.rows:
                    return scratch
    return None
