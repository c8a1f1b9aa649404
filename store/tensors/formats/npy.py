"""The .npy format, versions 1 to 3.

numpy's own readers want a file object, and raise the same errors for a torn file as for one past
their limits. This one reads any Source, tells the two apart, and checks the file's length.
"""

import ast
import functools
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system.source import Source
from runstow.store.tensors.formats.tensor import Contents, Extra, Tensor, is_shape

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 65_535
# A file starts with the magic, a major and a minor version, and the length of the header's text.
# That length takes two bytes in version 1, and four in the later ones.
_LENGTH_OFFSET = len(MAGIC) + 2
_TEXT_OFFSETS = {1: _LENGTH_OFFSET + 2, 2: _LENGTH_OFFSET + 4, 3: _LENGTH_OFFSET + 4}
_START_BYTES = max(_TEXT_OFFSETS.values())
_ALIGNMENT_BYTES = 64
# Blocks of this size stay in the processor's cache while they are cast, summed and written.
_BLOCK_BYTES = 512 << 10
_TRANSPOSE_BYTES = 16 << 20


class Header(NamedTuple):
    """What an .npy header says of its array, and the offset at which the elements begin."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_fortran: bool
    offset: int

    @property
    def size(self) -> int:
        """The bytes that the elements take."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def read(source: Source) -> Contents:
    """List an .npy file as one tensor named "array"."""
    header = read_header(source)
    extras = []
    end = end_of_array(header, source.size)
    # A second np.save to one open file leaves such bytes.
    if end < source.size:
        extras.append(Extra("the bytes after the array", member=None, offset=end))
    tensor = as_tensor("array", header, source.size)
    return Contents("npy", [tensor], fields={}, extras=tuple(extras))


def read_header(source: Source) -> Header:
    """Parse the header, and check that the file is as long as it says."""
    if not source.size:
        raise FormatError("it is empty")
    start = source.read(0, min(_START_BYTES, source.size))
    if len(start) < _START_BYTES or not start.startswith(MAGIC):
        raise FormatError("it has no npy header")
    version = start[len(MAGIC)]
    if version not in _TEXT_OFFSETS:
        raise FormatError(f"there is no npy version {version}")
    text_offset = _TEXT_OFFSETS[version]
    text_bytes = int.from_bytes(start[_LENGTH_OFFSET:text_offset], "little")
    text_end = text_offset + text_bytes
    if text_bytes > MAX_HEADER_BYTES and text_end <= source.size:
        raise UnsupportedError(f"its npy header is over the limit of {MAX_HEADER_BYTES:,} bytes")
    header = _parse(source.read(text_offset, text_bytes), version, text_end)
    claimed = header.offset + header.size
    if not header.dtype.hasobject and claimed > source.size:
        raise FormatError(f"its header claims {claimed:,} bytes, but it has {source.size:,}")
    return header


@functools.lru_cache(64)
def _parse(text: bytes, version: int, offset: int) -> Header:
    """Parse a header's text. It is cached because a run's many chunks share a few headers."""
    encoding = "utf-8" if version == 3 else "latin-1"
    try:
        with warnings.catch_warnings(action="ignore"):
            fields = _literal(text.decode(encoding))
            dtype = np.lib.format.descr_to_dtype(fields["descr"])
        shape = fields["shape"]
        is_fortran = fields["fortran_order"]
    except Exception:  # numpy and ast raise a dozen kinds of error between them.
        raise FormatError("its npy header is malformed") from None
    if not (isinstance(shape, tuple) and is_shape(shape) and isinstance(is_fortran, bool)):
        raise FormatError("its npy header has no valid shape")
    return Header(dtype, shape, is_fortran=is_fortran and len(shape) > 1, offset=offset)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except SyntaxError:
        # Python 2 wrote a long integer as 3L. Only shapes have numbers outside of quotes.
        return ast.literal_eval(re.sub(r"(?<=[0-9])L(?=[,)])", "", text))


def header_bytes(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """A version 1 header for an array in C order.

    It is spelled out here because numpy's padding differs between its releases.
    """
    descr = np.lib.format.dtype_to_descr(dtype)
    text = f"{{'descr': {descr!a}, 'fortran_order': False, 'shape': {shape!r}, }}".encode()
    unpadded_bytes = _TEXT_OFFSETS[1] + len(text) + len(b"\n")
    text += b" " * (-unpadded_bytes % _ALIGNMENT_BYTES) + b"\n"
    return MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text


def row_blocks(source: Source, header: Header, rows: int) -> Iterator[bytes]:
    """The first `rows` rows in C order, in bounded blocks of whole elements."""
    if not header.row_bytes:
        return
    if header.is_fortran:
        yield from _transposed_blocks(source, header, rows)
        return
    item_bytes = header.dtype.itemsize
    block_bytes = max(1, _BLOCK_BYTES // item_bytes) * item_bytes
    end = header.offset + rows * header.row_bytes
    for start in range(header.offset, end, block_bytes):
        yield source.read(start, min(block_bytes, end - start))


def _transposed_blocks(source: Source, header: Header, rows: int) -> Iterator[bytes]:
    """`row_blocks` for an array in Fortran order, which is stored column by column."""
    item_bytes = header.dtype.itemsize
    total_rows = header.shape[0]
    rows_per_block = max(1, _TRANSPOSE_BYTES // header.row_bytes)
    for first_row in range(0, rows, rows_per_block):
        block_rows = min(rows_per_block, rows - first_row)
        if block_rows == total_rows:
            data: bytes | bytearray = source.read(header.offset, header.size)
        else:
            data = bytearray()
            for column in range(header.row_bytes // item_bytes):
                offset = header.offset + (column * total_rows + first_row) * item_bytes
                data += source.read(offset, block_rows * item_bytes)
        elements = np.frombuffer(data, f"V{item_bytes}")
        yield elements.reshape((block_rows, *header.shape[1:]), order="F").tobytes()


def end_of_array(header: Header, file_bytes: int) -> int:
    """The offset just past the array's last byte."""
    if header.dtype.hasobject:
        # An array of objects is a pickle, which is taken to fill the rest of the file.
        return file_bytes
    return header.offset + header.size


def as_tensor(name: str, header: Header, file_bytes: int) -> Tensor:
    """Describe the array in the terms that all formats share."""
    dtype = header.dtype
    shape = header.shape
    strides = None
    if header.is_fortran:
        strides = tuple(math.prod(shape[:axis]) for axis in range(len(shape)))
    label = _dtype_label(dtype)
    tensor = Tensor(name, label, shape, dtype.itemsize, header.offset, header.size, strides)
    if dtype.hasobject:
        return tensor._replace(size=0, packed_bytes=file_bytes - header.offset)
    if dtype.names:
        return tensor._replace(record_dtype=dtype)
    return tensor


def _dtype_label(dtype: np.dtype[Any]) -> str:
    """A name such as "float32" where that says it all, and else numpy's code, such as ">f4"."""
    if dtype.names:
        return str(dtype)
    if dtype.isnative and dtype.kind in "biufcO":
        return dtype.name
    return dtype.str
