"""The safetensors format. It has no checksum: only its header and its length can be checked."""

import json
import math

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system.source import Source
from runstow.store.tensors.formats.tensor import ITEM_BYTES, Contents, Tensor, is_shape

MAX_HEADER_BYTES = 100_000_000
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
# Read, but not written.
_READ_DTYPES = DTYPES | {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}


def read(source: Source) -> Contents:
    if not source.size:
        raise FormatError("it is empty")
    length = int.from_bytes(source.read(0, 8), "little")
    if not 2 <= length <= min(MAX_HEADER_BYTES, source.size - 8):
        raise FormatError(f"its header claims {length:,} bytes, and it has {source.size:,} in all")
    try:
        header = json.loads(source.read(8, length).decode())
        fields = dict(header.pop("__metadata__", None) or {})
        tensors = [_tensor(name, entry, 8 + length) for name, entry in header.items()]
    except UnsupportedError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise FormatError("its safetensors header is malformed") from None
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.size))
    end = 8 + length
    for tensor in tensors:
        if tensor.offset != end:
            raise FormatError(f"its tensor {tensor.name!r} does not follow the one before")
        end += tensor.size
    if end != source.size:
        raise FormatError(f"its header claims {end:,} bytes, but it has {source.size:,}")
    return Contents("safetensors", tensors, fields)


def _tensor(name: str, entry: dict[str, list[int]], base: int) -> Tensor:
    shape, (begin, end), code = entry["shape"], entry["data_offsets"], str(entry["dtype"])
    if not (is_shape(shape) and is_shape([begin, end]) and begin <= end):
        raise ValueError
    size = end - begin
    if code not in _READ_DTYPES:
        # F4, F6 or a dtype newer than this table is no damage; its bytes are just not interpreted.
        return Tensor(name, code, tuple(shape), 1, base + begin, size, packed_bytes=size)
    dtype = _READ_DTYPES[code]
    if math.prod(shape) * ITEM_BYTES[dtype] != size:
        raise ValueError
    return Tensor(name, dtype, tuple(shape), ITEM_BYTES[dtype], base + begin, size)
