"""A tensor's elements, read from just the bytes that hold them."""

import difflib
import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from runstow.store.errors import InputError, NotFoundError, UnsupportedError
from runstow.store.system.source import Source
from runstow.store.tensors.formats import detect
from runstow.store.tensors.formats.tensor import FLOAT8_DTYPES, ITEM_BYTES, Tensor, c_order_strides
from runstow.store.tensors.formats.zips import NotOneZipError, Zip

# A rectangular part of a tensor, as a range of indexes for each axis.
Box = tuple[range, ...]

_BOX_BYTES = 2 << 20
_NUMPY_CODE = re.compile(r"[<>|][a-zA-Z][0-9]+(\[\w+\])?")
_DTYPES_NUMPY_LACKS = ("bfloat16", "complex32", *FLOAT8_DTYPES)


def is_readable(tensor: Tensor) -> bool:
    """Whether the values can be read.

    Those of pickled objects, of an unknown dtype and of a broadcast of absurd size can't.
    """
    if tensor.packed_bytes is not None or tensor.item_bytes <= 0:
        return False
    if tensor.elements > (1 << 24) + 1024 * tensor.size:
        return False
    return tensor.dtype in ITEM_BYTES or tensor.record_dtype is not None or _has_numpy_code(tensor)


def is_numeric(array: np.ndarray) -> bool:
    """Whether the array holds booleans, integers, floats or complex numbers."""
    return array.dtype.kind in "biufc"


def _has_numpy_code(tensor: Tensor) -> bool:
    """Whether the dtype is a code of numpy's, such as ">f4", for plain bytes of the right width."""
    if not _NUMPY_CODE.fullmatch(tensor.dtype):
        return False
    try:
        dtype = np.dtype(tensor.dtype)
    except (TypeError, ValueError):
        return False
    return not dtype.hasobject and dtype.itemsize == tensor.item_bytes


class Reader:
    """Reads parts of one tensor from its file."""

    def __init__(self, source: Source, tensor: Tensor) -> None:
        if not is_readable(tensor):
            raise UnsupportedError(f"{tensor.name!r} holds {tensor.dtype} values that are not read")
        self._tensor = tensor
        self._source = Zip(source).open(tensor.member) if tensor.member else source
        self._strides = tensor.strides or c_order_strides(tensor.shape)
        width = tensor.item_bytes
        self._bits_dtype = np.dtype(f"<u{width}" if width in (1, 2, 4, 8) else f"V{width}")

    def bits(self, box: Box) -> np.ndarray:
        """The elements in `box`, uninterpreted. Those of a torch file are made little-endian."""
        shape = tuple(map(len, box))
        if not all(shape):
            return np.empty(shape, self._bits_dtype)
        first = 0
        axis_spans = []
        byte_strides = []
        for indexes, stride in zip(box, self._strides, strict=True):
            first += indexes.start * stride
            axis_spans.append((len(indexes) - 1) * stride)
            byte_strides.append(stride * self._tensor.item_bytes if len(indexes) > 1 else 0)
        span = 1 + sum(axis_spans)
        # The span may be mostly gaps, as it is for some rows of a transpose.
        if span > max(2 * math.prod(shape), 4096):
            return self._bits_in_halves(box, axis=axis_spans.index(max(axis_spans)))
        strided = np.ndarray(shape, self._bits_dtype, self._read(first, span), strides=byte_strides)
        return np.require(strided, requirements="C")

    def _bits_in_halves(self, box: Box, axis: int) -> np.ndarray:
        middle = len(box[axis]) // 2
        halves = []
        for indexes in (box[axis][:middle], box[axis][middle:]):
            halves.append(self.bits((*box[:axis], indexes, *box[axis + 1 :])))
        return np.concatenate(halves, axis)

    def _read(self, first: int, count: int) -> np.ndarray:
        """The bytes of `count` stored elements, from the one numbered `first` on."""
        tensor = self._tensor
        data = np.empty(count * tensor.item_bytes, np.uint8)
        filled = 0
        for block in self._source.blocks(tensor.offset + first * tensor.item_bytes, data.size):
            data[filled : filled + len(block)] = np.frombuffer(block, np.uint8)
            filled += len(block)
        if tensor.is_big_endian:
            width = tensor.item_bytes
            # The two halves of a complex number are swapped each in its own place.
            if tensor.dtype.startswith("complex"):
                width //= 2
            data.view(f"u{width}").byteswap(inplace=True)
        return data


def boxes(tensor: Tensor, item_bytes: int = 0) -> Iterator[Box]:
    """Cover a tensor in the order of its bytes, a bounded part at a time.

    The bound also holds for a second tensor, read alongside, whose elements take `item_bytes`.
    """
    axes = list(range(len(tensor.shape)))
    strides = tensor.strides
    if strides:
        axes.sort(key=lambda axis: -strides[axis])
    stored_shape = tuple(tensor.shape[axis] for axis in axes)
    for box in _c_order_boxes(stored_shape, max(item_bytes, tensor.item_bytes)):
        yield tuple(box[axes.index(axis)] for axis in range(len(axes)))


def _c_order_boxes(shape: tuple[int, ...], item_bytes: int) -> Iterator[Box]:
    if not all(shape):
        return
    # Narrow floats are widened, so an element counts as at least four bytes.
    room = max(1, _BOX_BYTES // max(4, item_bytes))
    steps: list[int] = []
    for length in reversed(shape):
        steps.insert(0, min(length, room))
        room = max(1, room // length)
    starts = [range(0, length, step) for length, step in zip(shape, steps, strict=True)]
    for corner in itertools.product(*starts):
        sides = zip(corner, steps, shape, strict=True)
        yield tuple(range(start, min(start + step, length)) for start, step, length in sides)


def decode(bits: np.ndarray, tensor: Tensor) -> np.ndarray:
    """The values that a Reader's bits stand for."""
    if tensor.record_dtype is not None:
        return np.asarray(bits.view(tensor.record_dtype))
    return as_numpy(bits, tensor.dtype)


def decode_wide(bits: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Like `decode`, for sums in float64: bfloat16 goes there in one cast instead of two."""
    if tensor.dtype == "bfloat16":
        return np.asarray(bits.view(ml_dtypes.bfloat16), np.float64)
    return decode(bits, tensor)


def as_numpy(bits: np.ndarray, dtype: str) -> np.ndarray:
    """The values that `bits` stand for, in one of numpy's own dtypes.

    numpy lacks bfloat16, the 8-bit floats and complex32. They are widened, which is exact.
    """
    if dtype == "bfloat16":
        return np.asarray(bits.view(ml_dtypes.bfloat16), np.float32)
    if dtype in FLOAT8_DTYPES:
        return np.asarray(_float8_values(dtype)[bits])
    if dtype == "complex32":
        halves = bits.reshape(-1).view("<f2")
        return halves.astype("<f4").view("<c8").reshape(bits.shape)
    return bits.view(dtype)


@functools.cache
def _float8_values(dtype: str) -> np.ndarray:
    """All 256 values of an 8-bit float. A look-up is about three times as fast as the cast."""
    codes = np.arange(256, dtype=np.uint8)
    return np.asarray(codes.view(getattr(ml_dtypes, dtype)), np.float32)


def choose(source: Source, spec: str, name: str | None) -> Tensor:
    """The tensor called `name`, or the file's only tensor if `name` is None."""
    try:
        contents = detect.read(source)
    except NotOneZipError as error:
        raise UnsupportedError(f"the tensors of {spec} are not read: {error}") from None
    if contents is None:
        raise InputError(f"{spec} is not a safetensors, torch, npy or npz file")
    tensors = {tensor.name: tensor for tensor in contents.tensors}
    if name is None and len(tensors) == 1:
        return contents.tensors[0]
    if name is None or name not in tensors:
        close = difflib.get_close_matches(name or "", tensors, n=3) or list(tensors)[:3]
        raise NotFoundError(
            f"{spec} has no tensor {name!r}; its {len(tensors)} tensors include {', '.join(close)}"
        )
    return tensors[name]


def load(source: Source, tensor: Tensor, rows: slice | range | None, framework: str) -> Any:
    """A tensor, or some of its rows, as a numpy array or a torch tensor."""
    if framework not in ("numpy", "torch"):
        raise InputError(f'framework must be "numpy" or "torch", not {framework!r}')
    box = tuple(map(range, tensor.shape))
    if rows is not None:
        if not box or not isinstance(rows, slice | range) or rows.step not in (None, 1):
            raise InputError("rows must be a slice without a step, of a tensor that has rows")
        all_rows, *other_axes = box
        box = (all_rows[rows.start : rows.stop], *other_axes)
    bits = Reader(source, tensor).bits(box)
    if framework == "numpy":
        return decode(bits, tensor)
    return _as_torch(bits, tensor)


def _as_torch(bits: np.ndarray, tensor: Tensor) -> Any:
    import torch

    if tensor.dtype in _DTYPES_NUMPY_LACKS:
        integers = torch.from_numpy(bits.view(f"i{tensor.item_bytes}"))
        return integers.view(getattr(torch, tensor.dtype))
    array = decode(bits, tensor)
    if not is_numeric(array):
        raise UnsupportedError(f"{tensor.name!r} holds {tensor.dtype} values, which torch lacks")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
