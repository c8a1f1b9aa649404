"""A tensor's elements, read from just the bytes that hold them."""

import difflib
import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from runstow.store.errors import InputError, NotFoundError, UnsupportedError
from runstow.store.system.source import Source
from runstow.store.tensors.formats import detect
from runstow.store.tensors.formats.tensor import ITEM_BYTES, Tensor
from runstow.store.tensors.formats.zips import NotOneZipError, Zip

Box = tuple[range, ...]
_BOX_BYTES = 2 << 20
# Exponent bits and bias of the 8-bit floats.
_FLOAT8 = {
    "float8_e4m3fn": (4, 7),
    "float8_e5m2": (5, 15),
    "float8_e4m3fnuz": (4, 8),
    "float8_e5m2fnuz": (5, 16),
    "float8_e8m0fnu": (8, 127),
}


def is_readable(tensor: Tensor) -> bool:
    """Not pickled objects, nor a dtype that is unknown here, nor a broadcast of absurd size."""
    if tensor.packed_bytes is not None:
        return False
    is_known = tensor.dtype in ITEM_BYTES or tensor.record_dtype is not None or _is_numpys(tensor)
    return is_known and tensor.item_bytes > 0 and tensor.elements <= (1 << 24) + 1024 * tensor.size


def _is_numpys(tensor: Tensor) -> bool:
    try:
        dtype = (
            np.dtype(tensor.dtype)
            if re.fullmatch(r"[<>|][a-zA-Z][0-9]+(\[\w+\])?", tensor.dtype)
            else None
        )
    except (TypeError, ValueError):
        return False
    return dtype is not None and not dtype.hasobject and dtype.itemsize == tensor.item_bytes


class Reader:
    def __init__(self, source: Source, tensor: Tensor) -> None:
        if not is_readable(tensor):
            raise UnsupportedError(f"{tensor.name!r} holds {tensor.dtype} values that are not read")
        self._tensor, shape = tensor, tensor.shape
        self._source = Zip(source).open(tensor.member) if tensor.member else source
        self._strides = tensor.strides or tuple(
            math.prod(shape[i + 1 :]) for i in range(len(shape))
        )
        item = tensor.item_bytes
        self._bits = np.dtype(f"<u{item}" if item in (1, 2, 4, 8) else f"V{item}")

    def bits(self, box: Box) -> np.ndarray:
        """The elements in `box`, uninterpreted. Those of a torch file are made little-endian."""
        shape, item = tuple(map(len, box)), self._tensor.item_bytes
        if not all(shape):
            return np.empty(shape, self._bits)
        reaches = [(n - 1) * stride for n, stride in zip(shape, self._strides, strict=True)]
        span = 1 + sum(reaches)
        if span > max(2 * math.prod(shape), 4096):  # mostly gaps, as in some rows of a transpose
            axis = reaches.index(max(reaches))
            halves = (box[axis][: shape[axis] // 2], box[axis][shape[axis] // 2 :])
            return np.concatenate(
                [self.bits((*box[:axis], h, *box[axis + 1 :])) for h in halves], axis
            )
        first = sum(
            extent.start * stride for extent, stride in zip(box, self._strides, strict=True)
        )
        flat, at = np.empty(span * item, np.uint8), 0
        for block in self._source.blocks(self._tensor.offset + first * item, span * item):
            flat[at : at + len(block)] = np.frombuffer(block, np.uint8)
            at += len(block)
        if self._tensor.is_big_endian:
            # The two halves of a complex number are swapped each in its own place.
            width = item // 2 if self._tensor.dtype.startswith("complex") else item
            flat.view(f"u{width}").byteswap(inplace=True)
        strides = [
            stride * item if n > 1 else 0 for n, stride in zip(shape, self._strides, strict=True)
        ]
        return np.require(np.ndarray(shape, self._bits, flat, 0, strides), requirements="C")


def boxes(tensor: Tensor, item_bytes: int = 0) -> Iterator[Box]:
    """Cover a tensor in the order of its bytes, a bounded part at a time."""
    axes = sorted(
        range(len(tensor.shape)), key=lambda axis: -tensor.strides[axis] if tensor.strides else 0
    )
    for box in _boxes(
        tuple(tensor.shape[axis] for axis in axes), max(item_bytes, tensor.item_bytes)
    ):
        yield tuple(box[axes.index(axis)] for axis in range(len(axes)))


def _boxes(shape: tuple[int, ...], item_bytes: int) -> Iterator[Box]:
    if not all(shape):
        return
    room, steps = max(1, _BOX_BYTES // max(4, item_bytes)), []
    for length in reversed(shape):
        steps.append(min(length, room))
        room = max(1, room // length)
    steps.reverse()
    for corner in itertools.product(
        *(range(0, n, step) for n, step in zip(shape, steps, strict=True))
    ):
        yield tuple(
            range(at, min(at + step, n)) for at, step, n in zip(corner, steps, shape, strict=True)
        )


def decode(bits: np.ndarray, tensor: Tensor) -> np.ndarray:
    """The values that a Reader's bits stand for."""
    if tensor.record_dtype is not None:
        return np.asarray(bits.view(tensor.record_dtype))
    return as_numpy(bits, tensor.dtype)


def as_numpy(bits: np.ndarray, dtype: str) -> np.ndarray:
    """numpy lacks bfloat16, 8-bit floats and complex32: they are widened, which is exact."""
    if dtype == "complex32":
        halves = bits.reshape(-1).view("<f2")
        return halves.astype("<f4").view("<c8").reshape(bits.shape)
    if dtype == "bfloat16":
        wide = bits.astype("<u4")
        wide <<= 16
        return wide.view("<f4")
    return np.asarray(_float8_table(dtype)[bits]) if dtype in _FLOAT8 else bits.view(dtype)


@functools.cache
def _float8_table(dtype: str) -> np.ndarray:
    (exponent_bits, bias), codes = _FLOAT8[dtype], np.arange(256)
    if exponent_bits == 8:
        return np.append(2.0 ** (codes[:255] - bias), np.nan).astype(np.float32)
    scale = 1 << 7 - exponent_bits
    exponent, fraction = (codes & 127) // scale, codes % scale / scale
    table = np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - bias)
    if dtype == "float8_e5m2":
        table[exponent == 31] = np.where(fraction[exponent == 31], np.nan, np.inf)
    else:
        table[[128] if dtype.endswith("uz") else [127, 255]] = np.nan
    return np.asarray(np.where(codes > 127, -table, table), np.float32)


def choose(source: Source, spec: str, name: str | None) -> Tensor:
    try:
        contents = detect.read(source)
    except NotOneZipError as error:
        raise UnsupportedError(f"the tensors of {spec} are not read: {error}") from None
    if not contents:
        raise InputError(f"{spec} is no safetensors, torch, npy or npz file")
    tensors = {tensor.name: tensor for tensor in contents.tensors}
    if name is None and len(tensors) == 1:
        return contents.tensors[0]
    if name is None or name not in tensors:
        close = difflib.get_close_matches(name or "", tensors, 3) or list(tensors)[:3]
        raise NotFoundError(
            f"{spec} has no tensor {name!r}; its {len(tensors)} include {', '.join(close)}"
        )
    return tensors[name]


def load(source: Source, tensor: Tensor, rows: slice | range | None, framework: str) -> Any:
    if framework not in ("numpy", "torch"):
        raise InputError(f'framework must be "numpy" or "torch", not {framework!r}')
    box = tuple(map(range, tensor.shape))
    if rows is not None:
        if not box or not isinstance(rows, slice | range) or rows.step not in (None, 1):
            raise InputError("rows must be a slice without a step, of a tensor that has rows")
        box = (box[0][rows.start : rows.stop], *box[1:])
    bits = Reader(source, tensor).bits(box)
    if framework == "numpy":
        return decode(bits, tensor)
    import torch

    if tensor.dtype in ("bfloat16", "complex32") or tensor.dtype in _FLOAT8:
        return torch.from_numpy(bits.view(f"i{tensor.item_bytes}")).view(
            getattr(torch, tensor.dtype)
        )
    values = decode(bits, tensor)
    if values.dtype.kind not in "biufc":
        raise UnsupportedError(f"{tensor.name!r} holds {tensor.dtype} values, which torch lacks")
    return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), copy=False))
