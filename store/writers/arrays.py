"""numpy arrays and torch tensors as plain bytes on the host, without importing torch."""

import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from runstow.store.errors import InputError
from runstow.store.producers.jsonl import MAX_LINE_BYTES
from runstow.store.tensors import values
from runstow.store.tensors.formats.safetensors import DTYPES

_CODES = {dtype: code for code, dtype in DTYPES.items()}
# The library's own order, so that equal tensors give its very bytes. It also aligns them.
_ORDER = "U64 I64 F64 C64 F32 U32 I32 BF16 F16 U16 I16 F8_E8M0 F8_E4M3 F8_E5M2 I8 U8 BOOL"
_RANKS = {DTYPES[code]: rank for rank, code in enumerate(_ORDER.split())}


class Array(NamedTuple):
    """`data` is little-endian and in C order. Where numpy lacks `dtype`, it has the bits."""

    dtype: str
    data: np.ndarray

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def numpy(self) -> np.ndarray:
        return values.as_numpy(self.data, self.dtype)

    def cast(self, dtype: str) -> "Array":
        if dtype == self.dtype:
            return self
        if dtype != "bfloat16":
            with np.errstate(over="ignore"):
                return Array(dtype, self.numpy().astype(dtype))
        wide = self.numpy().astype("<f4").reshape(-1)
        bits = wide.view("<u4")
        rounded = (
            bits + 0x7FFF + (bits >> 16 & 1)
        ) >> 16  # to nearest, ties to even, as torch does
        return Array(
            dtype, np.where(np.isnan(wide), 0x7FC0, rounded).astype("<u2").reshape(self.data.shape)
        )


def dtype_name(dtype: Any) -> str:
    """From a name, a numpy dtype or a torch dtype."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in _CODES or name.startswith("float8"):
        raise InputError(
            f"{name} is no dtype to convert to; use one such as bfloat16, float32 or int64"
        )
    return name


def on_host(name: str, value: Any) -> Array:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().resolve_conj().resolve_neg()
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype == "bfloat16" or dtype.startswith("float8"):
            bits = tensor.view(torch.int16 if dtype == "bfloat16" else torch.uint8).numpy()
            return Array(dtype, np.require(bits, requirements="C").view(f"<u{bits.itemsize}"))
        value = tensor.numpy()
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} holds {array.dtype} values; only numbers can be written")
    return Array(array.dtype.name, np.require(array, array.dtype.newbyteorder("<"), "C"))


def raw(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def safetensors_blocks(arrays: Mapping[str, Array]) -> Iterator[bytes | memoryview]:
    ordered = sorted(arrays.items(), key=lambda item: (_RANKS.get(item[1].dtype, 0), item[0]))
    header, at = {}, 0
    for name, array in ordered:
        if array.dtype not in _CODES or name == "__metadata__":
            raise InputError(f"safetensors can't hold {name!r} of {array.dtype}")
        span = [at, at := at + array.data.nbytes]
        header[name] = {
            "dtype": _CODES[array.dtype],
            "shape": array.data.shape,
            "data_offsets": span,
        }
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    yield from (raw(array.data) for _, array in ordered if array.data.size)


def json_line(record: Any, sort_keys: bool = False) -> bytes:
    """ASCII only, so that no reader can split a line inside a string."""

    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        raise TypeError(f"a {type(value).__name__} is not JSON")

    try:
        line = json.dumps(record, sort_keys=sort_keys, default=plain).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a row can't be written: {error}") from None
    if len(line) > MAX_LINE_BYTES:
        raise InputError(f"a row is over the limit of {MAX_LINE_BYTES >> 20} MiB")
    return line
