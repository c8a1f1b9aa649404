"""The safetensors format. It has no checksum: only its header and its length can be checked.

The safetensors library is not used to read, because it maps a whole file by its path. Packed
content has no path, and a job may truncate its file under the map. The library also refuses a
dtype that is newer than it is, which would make a sound file look damaged.
"""

import json
import math
from typing import TypedDict

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system.source import Source
from runstow.store.tensors.formats.tensor import ITEM_BYTES, Contents, Tensor, is_shape

MAX_HEADER_BYTES = 100_000_000
_LENGTH_BYTES = 8
_MIN_HEADER_BYTES = len("{}")
# The dtypes that are both read and written, by their code in a header.
DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
# Two more are read, but not written.
_READ_DTYPES = DTYPES | {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}


class _Entry(TypedDict):
    """What a header should say of one tensor. The offsets count from the end of the header."""

    dtype: str
    shape: list[int]
    data_offsets: list[int]


def read(source: Source) -> Contents:
    """Parse the header, and check that its tensors fill the rest of the file exactly."""
    header_bytes = _header_length(source)
    data_offset = _LENGTH_BYTES + header_bytes
    try:
        header = json.loads(source.read(_LENGTH_BYTES, header_bytes).decode())
        fields = dict(header.pop("__metadata__", None) or {})
        tensors = [_tensor(name, entry, data_offset) for name, entry in header.items()]
    except UnsupportedError:  # It is a ValueError too, but it does not mean damage.
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise FormatError("its safetensors header is malformed") from None
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.size))
    end = data_offset
    for tensor in tensors:
        if tensor.offset != end:
            raise FormatError(f"its tensor {tensor.name!r} does not follow the one before")
        end += tensor.size
    if end != source.size:
        raise FormatError(f"its header claims {end:,} bytes, but it has {source.size:,}")
    return Contents("safetensors", tensors, fields)


def _header_length(source: Source) -> int:
    """The length that the file states for its JSON header, which must fit in the file."""
    if not source.size:
        raise FormatError("it is empty")
    length = int.from_bytes(source.read(0, _LENGTH_BYTES), "little")
    if not _MIN_HEADER_BYTES <= length <= min(MAX_HEADER_BYTES, source.size - _LENGTH_BYTES):
        raise FormatError(f"its header claims {length:,} bytes, and it has {source.size:,} in all")
    return length


def _tensor(name: str, entry: _Entry, data_offset: int) -> Tensor:
    """The tensor that a header's entry describes. A malformed entry raises a built-in error."""
    begin, end = entry["data_offsets"]
    if not (is_shape(entry["shape"]) and is_shape([begin, end]) and begin <= end):
        raise ValueError("the shape or the offsets are invalid")
    shape = tuple(entry["shape"])
    code = str(entry["dtype"])
    offset = data_offset + begin
    size = end - begin
    if code not in _READ_DTYPES:
        # F4, F6 or a dtype newer than the table is not damage; its bytes are just not interpreted.
        return Tensor(name, code, shape, item_bytes=1, offset=offset, size=size, packed_bytes=size)
    dtype = _READ_DTYPES[code]
    item_bytes = ITEM_BYTES[dtype]
    if math.prod(shape) * item_bytes != size:
        raise ValueError("the shape does not match the offsets")
    return Tensor(name, dtype, shape, item_bytes, offset, size)
