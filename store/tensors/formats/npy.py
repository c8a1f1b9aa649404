"""The .npy format, versions 1 to 3."""

import ast
import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system import disk
from runstow.store.system.source import Source
from runstow.store.tensors.formats.tensor import Contents, Extra, Tensor, is_shape

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 65_535
_TRANSPOSE_BYTES = 16 << 20


class Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_fortran: bool
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def read_header(source: Source) -> Header:
    """Parse the header, and check that the file is as long as it says."""
    start = source.read(0, min(12, source.size))
    if len(start) < 12 or not start.startswith(MAGIC):
        raise FormatError("it has no npy header" if source.size else "it is empty")
    if start[6] not in (1, 2, 3):
        raise FormatError(f"there is no npy version {start[6]}")
    begin = 10 if start[6] == 1 else 12
    length = int.from_bytes(start[8:begin], "little")
    if length > MAX_HEADER_BYTES and begin + length <= source.size:
        raise UnsupportedError(f"its npy header is over the limit of {MAX_HEADER_BYTES:,} bytes")
    header = Header(*_parse(source.read(begin, length), start[6] == 3), begin + length)
    if not header.dtype.hasobject and header.offset + header.size > source.size:
        claimed = header.offset + header.size
        raise FormatError(f"its header claims {claimed:,} bytes, but it has {source.size:,}")
    return header


@functools.lru_cache(64)
def _parse(text: bytes, is_utf8: bool) -> tuple[np.dtype[Any], tuple[int, ...], bool]:
    try:
        with warnings.catch_warnings(action="ignore"):
            fields = ast.literal_eval(text.decode("utf-8" if is_utf8 else "latin-1"))
            dtype = np.lib.format.descr_to_dtype(fields["descr"])
        shape, is_fortran = fields["shape"], fields["fortran_order"]
    except Exception:  # numpy and ast raise a dozen kinds between them
        raise FormatError("its npy header is malformed") from None
    if not (isinstance(shape, tuple) and is_shape(shape) and isinstance(is_fortran, bool)):
        raise FormatError("its npy header has no valid shape")
    return dtype, shape, is_fortran and len(shape) > 1


def header_bytes(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """Spelled here, because numpy's padding differs between its releases."""
    descr = np.lib.format.dtype_to_descr(dtype)
    text = f"{{'descr': {descr!a}, 'fortran_order': False, 'shape': {shape!r}, }}".encode()
    text += b" " * (-(len(text) + 11) % 64) + b"\n"
    return MAGIC + b"\x01\x00" + len(text).to_bytes(2, "little") + text


def row_blocks(source: Source, header: Header, rows: int) -> Iterator[bytes]:
    """The first `rows` rows in C order, in bounded blocks of whole elements."""
    item = header.dtype.itemsize
    if not header.row_bytes:
        return
    if not header.is_fortran:
        end, step = header.offset + rows * header.row_bytes, max(1, disk.BLOCK_BYTES // item) * item
        for start in range(header.offset, end, step):
            yield source.read(start, min(step, end - start))
        return
    total, step = header.shape[0], max(1, _TRANSPOSE_BYTES // header.row_bytes)
    for first in range(0, rows, step):
        taken = min(step, rows - first)
        if taken == total:
            data: bytes | bytearray = source.read(header.offset, header.size)
        else:
            data = bytearray()
            for column in range(header.row_bytes // item):
                data += source.read(header.offset + (column * total + first) * item, taken * item)
        yield (
            np.frombuffer(data, f"V{item}").reshape((taken, *header.shape[1:]), order="F").tobytes()
        )


def read(source: Source) -> Contents:
    header = read_header(source)
    extras = []
    end = end_of_array(header, source.size)
    if end < source.size:  # as after a second np.save to one open file
        extras.append(Extra("the bytes after the array", None, end))
    return Contents("npy", [as_tensor("array", header, source.size)], {}, extras=tuple(extras))


def end_of_array(header: Header, file_bytes: int) -> int:
    """An array of objects is a pickle, which is taken to fill the rest of the file."""
    return file_bytes if header.dtype.hasobject else header.offset + header.size


def as_tensor(name: str, header: Header, file_bytes: int) -> Tensor:
    dtype, shape = header.dtype, header.shape
    label = dtype.name if dtype.isnative and dtype.kind in "biufcO" else dtype.str
    if dtype.names:
        label = str(dtype)
    strides = tuple(math.prod(shape[:i]) for i in range(len(shape))) if header.is_fortran else None
    tensor = Tensor(name, label, shape, dtype.itemsize, header.offset, header.size, strides)
    if dtype.hasobject:
        return tensor._replace(size=0, packed_bytes=file_bytes - header.offset)
    if dtype.names:
        return tensor._replace(record_dtype=dtype)
    return tensor
