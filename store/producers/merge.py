"""Merging census chunks into an .npz, and telling whether an .npz already has them."""

import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from runstow.store.errors import FormatError
from runstow.store.producers import census
from runstow.store.producers.census import AmbiguousError, Chunk, NoRowsError, Scratch
from runstow.store.system import disk, progress
from runstow.store.system.source import hash_file, open_file
from runstow.store.tensors.formats import npy, npz
from runstow.store.tensors.formats.zips import Zip
from runstow.store.tensors.formats.zipwriter import ZipWriter

_HALF = np.dtype("<f2")
_DIGEST_BYTES = 10


def write_npz(sink: disk.Sink, scratch: Scratch, rows: int, keep_dtype: bool = False) -> list[str]:
    """Write the first `rows` rows. Returns the float32 fields that don't fit in float16."""
    archive, wide = ZipWriter(sink), []
    for name in sorted(scratch.chunks):
        header, member = scratch.header(name), f"{name}.npy"
        if header.dtype.hasobject:
            archive.add(member, [_unpickled(scratch.leading(name), rows)])
            continue
        if census.is_float32(header) and not keep_dtype:
            try:
                archive.add(member, _field(scratch, name, rows, _HALF))
                continue
            except OverflowError:
                wide.append(name)
        archive.add(member, _field(scratch, name, rows, header.dtype))
    size = sum(map(len, _metadata(scratch, rows)))
    header_bytes = npy.header_bytes(np.dtype("u1"), (size,))
    archive.add(census.METADATA, itertools.chain([header_bytes], _metadata(scratch, rows)))
    archive.finish()
    return wide


def _field(scratch: Scratch, name: str, rows: int, dtype: np.dtype[Any]) -> Iterator[disk.Bytes]:
    yield npy.header_bytes(dtype, (rows, *scratch.header(name).shape[1:]))
    for chunk in scratch.leading(name):
        yield from _rows_as(chunk, min(rows, chunk.rows), dtype)
        rows -= min(rows, chunk.rows)


def _rows_as(chunk: Chunk, rows: int, dtype: np.dtype[Any]) -> Iterator[disk.Bytes]:
    if chunk.header is None:
        return
    with open_file(chunk.path) as source:
        for block in npy.row_blocks(source, chunk.header, rows):
            if dtype == chunk.header.dtype:
                yield block
            else:
                yield _half_bits(np.frombuffer(block, chunk.header.dtype)).data.cast("B")


def _half_bits(values: np.ndarray) -> np.ndarray:
    """As float16. Raises OverflowError if a finite value would become infinite."""
    with np.errstate(all="ignore"):
        halves = values.astype(_HALF)
    bits = halves.view("<u2")
    if (
        bits.size
        and (bits & 0x7FFF).max() >= 0x7C00
        and (np.isinf(halves) & np.isfinite(values)).any()
    ):
        raise OverflowError
    return bits


def _metadata(scratch: Scratch, rows: int) -> Iterator[bytes]:
    buffer = bytearray(b"[")
    for index, row in enumerate(itertools.islice(scratch.metadata(), rows)):
        buffer += b"," + row if index else row
        if len(buffer) > disk.BLOCK_BYTES:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer + b"]")


def load_pickled(chunk: Chunk) -> np.ndarray:
    """Runs the chunk's pickle: only `finalize --allow-pickle` gets here."""
    try:
        array: np.ndarray = np.load(chunk.path, allow_pickle=True)
    except OSError:
        raise
    except Exception as error:  # a pickle may raise anything
        raise FormatError(f"{chunk.path} can't be unpickled: {error}") from None
    return array


def find_torn_pickles(scratch: Scratch) -> None:
    """Only loading it shows whether an object chunk is whole."""
    for name in scratch.pickled:
        for index, chunk in enumerate(chunks := scratch.chunks[name]):
            try:
                load_pickled(chunk)
            except FormatError:
                chunks[index] = chunk._replace(header=None)


def _unpickled(chunks: list[Chunk], rows: int) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.concatenate([load_pickled(chunk) for chunk in chunks])[:rows])
    return buffer.getvalue()


class Overlap(NamedTuple):
    """How an existing .npz relates to a scratch directory."""

    rows: int
    fields: set[str]
    contained: set[str]  # the paths of chunks whose rows are all in the .npz
    agrees: bool  # no leading chunk and no metadata row says otherwise, as far as the .npz goes
    halved: set[str]  # the chunks that it holds as float16 only


def overlap(path: str, scratch: Scratch) -> Overlap:
    with open_file(path) as source:
        archive = Zip(source)
        headers = npz.headers(archive)
        described = headers.pop("_metadata", None)
        rows = min(
            (header.shape[0] if header.shape else 0 for header in headers.values()), default=0
        )
        contained, agrees = set(), described is not None
        if described:
            ours, theirs = scratch.metadata(), census.metadata_rows(archive.open(census.METADATA))
            agrees = census.is_same_metadata(ours, theirs, scratch.metadata_rows)
        for name, chunks in scratch.chunks.items():
            header = headers.get(name)
            if header is None or not header.shape or header.dtype.hasobject:
                agrees &= not any(chunk.header for chunk in chunks)
                continue
            blocks = npy.row_blocks(archive.open(f"{name}.npy"), header, header.shape[0])
            stored, at, leading = _row_digests(blocks, header.row_bytes), 0, scratch.leading(name)
            for position, chunk in enumerate(chunks):
                digests = _chunk_digests(chunk, header)
                if position < len(leading):
                    there = stored[at : at + chunk.rows * _DIGEST_BYTES]
                    agrees &= digests is not None and digests.startswith(there)
                    found = at if digests == there else -1
                    at += chunk.rows * _DIGEST_BYTES
                else:  # after a gap, its place is unknown
                    found = -1 if digests is None else stored.find(digests, at)
                    at = at if found < 0 else found + chunk.rows * _DIGEST_BYTES
                if found >= 0:
                    contained.add(chunk.path)
    narrow = (
        scratch.chunks.get(name, ()) for name, header in headers.items() if header.dtype == _HALF
    )
    halved = {
        c.path for chunks in narrow for c in chunks if c.header and census.is_float32(c.header)
    }
    return Overlap(rows, set(headers), contained, agrees, halved)


def prefix_rows(scratch: Scratch) -> int:
    """The rows that another scratch must have to stand in for this one, or AmbiguousError."""
    try:
        return scratch.rows()
    except NoRowsError:
        if scratch.metadata_rows:
            return min(scratch.rows_in_fields, scratch.metadata_rows)
        return scratch.rows_in_fields


def is_prefix(short: Scratch, long: Scratch) -> bool:
    """Whether `long` begins with all the complete rows of `short`.

    `long` must be one that can be merged, unless neither got past its first chunk.
    """
    have_later_chunks = short.has_later_chunks or long.has_later_chunks
    try:
        rows = prefix_rows(short)
        long_rows = long.rows() if have_later_chunks else prefix_rows(long)
        if rows > long_rows:
            return False
    except AmbiguousError:
        return False
    if not rows:
        return True
    if not short.chunks.keys() <= long.chunks.keys():
        return False
    if not census.is_same_metadata(
        short.metadata(), long.metadata(), min(rows, short.metadata_rows)
    ):
        return False
    for name in short.chunks:
        if _field_digest(short, name, rows) != _field_digest(long, name, rows):
            return False
    return True


def _field_digest(scratch: Scratch, name: str, rows: int) -> bytes:
    """Stands for a field's dtype, shape and first `rows` rows, however they are chunked."""
    hasher, dtype = blake3(), scratch.header(name).dtype
    if not dtype.hasobject:
        for block in _field(scratch, name, rows, dtype):
            hasher.update(block)
            progress.advance()
        return hasher.digest()
    # No pickle is run for this, so only equal files count as equal.
    for chunk in scratch.leading(name):
        if rows > 0:
            hasher.update(hash_file(chunk.path).encode())
        rows -= chunk.rows
    return hasher.digest()


def _chunk_digests(chunk: Chunk, stored: npy.Header) -> bytearray | None:
    if chunk.header is None or chunk.header.shape[1:] != stored.shape[1:]:
        return None
    is_halved = census.is_float32(chunk.header) and stored.dtype == _HALF
    if chunk.header.dtype != stored.dtype and not is_halved:
        return None
    try:
        return _row_digests(_rows_as(chunk, chunk.rows, stored.dtype), stored.row_bytes)
    except OverflowError:  # the .npz has infinities where the chunk has values
        return None


def _row_digests(blocks: Iterable[disk.Bytes], row_bytes: int) -> bytearray:
    digests, hasher, missing = bytearray(), blake3(), row_bytes
    for block in blocks:
        view = memoryview(block)
        while len(view) >= missing:
            digests += hasher.update(view[:missing]).digest(_DIGEST_BYTES)
            view, hasher, missing = view[missing:], blake3(), row_bytes
        hasher.update(view)
        missing -= len(view)
        progress.advance()
    return digests
