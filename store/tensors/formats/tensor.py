"""One view of all tensor formats: named tensors with dtype, shape and byte range."""

import math
from typing import Any, NamedTuple

MAX_TENSORS = 1_000_000
MAX_DIMENSIONS = 64
FLOAT8_DTYPES = (
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)
# The width of each dtype that is known by name. The names are torch's.
ITEM_BYTES = {
    **dict.fromkeys(["bool", "int8", "uint8", *FLOAT8_DTYPES], 1),
    **dict.fromkeys(["int16", "uint16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["int32", "uint32", "float32", "complex32"], 4),
    **dict.fromkeys(["int64", "uint64", "float64", "complex64"], 8),
    "complex128": 16,
}


class Tensor(NamedTuple):
    """A tensor's description, and where in its file the elements lie.

    `offset` and `size` span the elements. `strides`, in elements, is None for C order.
    `dtype` is a key of ITEM_BYTES, or else what numpy calls it. A tensor in a compressed zip
    member names that `member`, and its offset counts the member's uncompressed bytes.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    item_bytes: int
    offset: int
    size: int
    strides: tuple[int, ...] | None = None
    member: str | None = None
    is_big_endian: bool = False  # Only torch files set it; numpy's dtypes hold their byte order.
    packed_bytes: int | None = None  # Set if an element takes no fixed, whole number of bytes.
    record_dtype: Any = None  # numpy's dtype, if it has named fields.

    @property
    def elements(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def value_bytes(self) -> int:
        """What the elements take. Unlike `size`, it counts no gaps, and counts each repeat."""
        if self.packed_bytes is not None:
            return self.packed_bytes
        return self.elements * self.item_bytes


class Extra(NamedTuple):
    """Bytes that no reader interprets: those from `offset` on, in a zip member or in the file."""

    label: str
    member: str | None
    offset: int = 0


class Contents(NamedTuple):
    """What a tensor file holds, as far as its headers tell."""

    format: str
    tensors: list[Tensor]
    fields: dict[str, Any]  # A safetensors header's metadata, or a pickle's top-level plain data.
    opaque: tuple[str, ...] = ()  # The top-level keys whose values are not plain data.
    extras: tuple[Extra, ...] = ()
    unlisted_storages: int = 0  # How many of a torch file's storages hold none of `tensors`.


def is_shape(shape: object) -> bool:
    """Whether this is a short sequence of non-negative integers that each fit in 64 bits."""
    if not isinstance(shape, tuple | list) or len(shape) > MAX_DIMENSIONS:
        return False
    return all(type(length) is int and 0 <= length < 1 << 63 for length in shape)


def c_order_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides, in elements, of a tensor that is stored row by row without gaps."""
    strides = []
    stride = 1
    for length in reversed(shape):
        strides.append(stride)
        stride *= length
    return tuple(reversed(strides))
