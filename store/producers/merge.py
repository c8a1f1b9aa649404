"""Merging a census scratch's chunks into an .npz."""

import io
import itertools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from runstow.store.errors import FormatError
from runstow.store.producers import census
from runstow.store.producers.narrowing import FLOAT16, float16_bits
from runstow.store.producers.scratches import Chunk, Scratch
from runstow.store.system import disk
from runstow.store.system.source import open_file
from runstow.store.tensors.formats import npy
from runstow.store.tensors.formats.zipwriter import ZipWriter

# About what a member's zip and .npy headers take.
_MEMBER_OVERHEAD_BYTES = 512


def is_float32(header: npy.Header) -> bool:
    return header.dtype.kind == "f" and header.dtype.itemsize == 4


def estimate_bytes(scratch: Scratch, rows: int, *, keep_dtype: bool) -> int:
    """About how large the .npz will be."""
    total = os.path.getsize(scratch.metadata_path or scratch.path)
    for name in scratch.chunks:
        header = scratch.header(name)
        dtype = FLOAT16 if is_float32(header) and not keep_dtype else header.dtype
        total += rows * math.prod(header.shape[1:]) * dtype.itemsize + _MEMBER_OVERHEAD_BYTES
    return total


def write_npz(sink: disk.Sink, scratch: Scratch, rows: int, *, keep_dtype: bool) -> list[str]:
    """Write the first `rows` rows. Returns the float32 fields that don't fit in float16."""
    archive = ZipWriter(sink)
    kept_float32 = []
    for name in sorted(scratch.chunks):
        header = scratch.header(name)
        member = f"{name}.npy"
        if header.dtype.hasobject:
            archive.add(member, [_object_npy(scratch.leading(name), rows)])
            continue
        if is_float32(header) and not keep_dtype:
            try:
                archive.add(member, field_npy(scratch, name, rows, FLOAT16))
                continue
            except OverflowError:
                kept_float32.append(name)
        archive.add(member, field_npy(scratch, name, rows, header.dtype))
    archive.add(census.METADATA, _metadata_npy(scratch, rows))
    archive.finish()
    return kept_float32


def field_npy(scratch: Scratch, name: str, rows: int, dtype: np.dtype[Any]) -> Iterator[disk.Bytes]:
    """A field's first `rows` rows, as the blocks of one .npy file."""
    yield npy.header_bytes(dtype, (rows, *scratch.header(name).shape[1:]))
    missing = rows
    for chunk in scratch.leading(name):
        taken = min(missing, chunk.rows)
        yield from chunk_blocks(chunk, taken, dtype)
        missing -= taken


def chunk_blocks(chunk: Chunk, rows: int, dtype: np.dtype[Any]) -> Iterator[disk.Bytes]:
    """The values of a chunk's first `rows` rows. `dtype` is the chunk's own, or float16."""
    if chunk.header is None:
        return
    with open_file(chunk.path) as source:
        for block in npy.row_blocks(source, chunk.header, rows):
            if dtype == chunk.header.dtype:
                yield block
            else:
                values = np.frombuffer(block, chunk.header.dtype)
                yield float16_bits(values).data.cast("B")


def _metadata_npy(scratch: Scratch, rows: int) -> Iterator[bytes]:
    """The rows' metadata as an .npy of bytes. It is read twice, as the header needs its size."""
    size_bytes = sum(len(block) for block in _json_array(scratch, rows))
    header = npy.header_bytes(np.dtype("u1"), (size_bytes,))
    return itertools.chain([header], _json_array(scratch, rows))


def _json_array(scratch: Scratch, rows: int) -> Iterator[bytes]:
    buffer = bytearray(b"[")
    for index, row in enumerate(itertools.islice(scratch.metadata(), rows)):
        if index:
            buffer += b","
        buffer += row
        if len(buffer) > disk.BLOCK_BYTES:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer + b"]")


def find_torn_pickles(scratch: Scratch) -> None:
    """Mark the object chunks that are torn. Only loading one shows whether it is whole."""
    for name in scratch.pickled:
        chunks = scratch.chunks[name]
        for index, chunk in enumerate(chunks):
            try:
                _load_pickled(chunk)
            except FormatError:
                chunks[index] = chunk._replace(header=None)


def _object_npy(chunks: list[Chunk], rows: int) -> bytes:
    """The first `rows` rows of a field of Python objects, as one .npy file."""
    joined = np.concatenate([_load_pickled(chunk) for chunk in chunks])
    buffer = io.BytesIO()
    np.save(buffer, joined[:rows])
    return buffer.getvalue()


def _load_pickled(chunk: Chunk) -> np.ndarray:
    """Run the chunk's pickle. Only `finalize --allow-pickle` gets here."""
    try:
        array: np.ndarray = np.load(chunk.path, allow_pickle=True)
    except OSError:
        raise
    except Exception as error:  # A pickle may raise anything.
        raise FormatError(f"{chunk.path} can't be unpickled: {error}") from None
    return array
