"""numpy arrays and torch tensors as plain bytes on the host, without importing torch."""

import json
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors.numpy

from runstow.store.errors import InputError
from runstow.store.producers.jsonl import MAX_LINE_BYTES
from runstow.store.tensors.formats.safetensors import DTYPES

_WRITABLE = frozenset(DTYPES.values())
_BFLOAT16_NAN_BITS = 0x7FC0


class Array(NamedTuple):
    """A tensor on the host.

    `data` is little-endian and in C order, which matters: the safetensors library silently saves
    wrong values for a transposed or strided array.
    """

    data: np.ndarray

    @property
    def dtype(self) -> str:
        return self.data.dtype.name

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def numpy(self) -> np.ndarray:
        """The values in one of numpy's own dtypes. Other floats are widened, which is exact."""
        if _is_from_ml_dtypes(self.dtype):
            return self.data.astype(np.float32)
        return self.data

    def cast(self, dtype: str) -> "Array":
        """The values as `dtype`. A float that is too large for it becomes infinite."""
        if dtype == self.dtype:
            return self
        if dtype == "bfloat16":
            return Array(_to_bfloat16(self.numpy()))
        with np.errstate(over="ignore"):
            return Array(self.numpy().astype(dtype))


def _is_from_ml_dtypes(dtype: str) -> bool:
    """Whether this is one of the floats that torch has and numpy lacks."""
    return dtype == "bfloat16" or dtype.startswith("float8")


def _to_bfloat16(values: np.ndarray) -> np.ndarray:
    """Round as torch does: by way of float32, to the nearest, with ties to even."""
    wide = values.astype(np.float32, copy=False)
    with np.errstate(invalid="ignore"):
        narrow = wide.astype(ml_dtypes.bfloat16)
    # ml_dtypes keeps the sign of a NaN. Rows hold the hashes of files in which all NaNs are alike.
    narrow.view(np.uint16)[np.isnan(wide)] = _BFLOAT16_NAN_BITS
    return narrow


def dtype_name(dtype: Any) -> str:
    """The name of a dtype to convert to, given as a name, a numpy dtype or a torch dtype."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in _WRITABLE or name.startswith("float8"):
        raise InputError(
            f"tensors can't be converted to {name}; use a dtype such as bfloat16, float32 or int64"
        )
    return name


def on_host(name: str, value: Any) -> Array:
    """A torch tensor on any device, or whatever numpy takes as an array. `name` is for errors."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().resolve_conj().resolve_neg()
        dtype = str(tensor.dtype).removeprefix("torch.")
        if _is_from_ml_dtypes(dtype):
            # torch hands these to numpy only as integers of the same width.
            bits = tensor.view(torch.int16 if dtype == "bfloat16" else torch.uint8).numpy()
            return Array(np.require(bits, requirements="C").view(getattr(ml_dtypes, dtype)))
        value = tensor.numpy()
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise InputError(f"{name} holds {array.dtype} values; only numbers can be written")
    return Array(np.require(array, array.dtype.newbyteorder("<"), requirements="C"))


def raw(array: np.ndarray) -> memoryview:
    """An array's bytes in C order."""
    return array.reshape(-1).view(np.uint8).data


def as_safetensors(arrays: Mapping[str, Array]) -> bytes:
    """A whole safetensors file. Equal tensors give equal bytes, in whatever order they come.

    The library's `save_file` is not used, because it never syncs and leaves the mode 0600.
    """
    for name, array in arrays.items():
        if array.dtype not in _WRITABLE or name == "__metadata__":
            raise InputError(f"safetensors can't hold {name!r} of {array.dtype}")
    return safetensors.numpy.save({name: array.data for name, array in arrays.items()})


def json_line(record: Any, sort_keys: bool = False) -> bytes:
    """A record as a line of JSON. It is ASCII, so that no reader can split it inside a string."""
    try:
        line = json.dumps(record, sort_keys=sort_keys, default=_as_plain_value).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a row can't be written: {error}") from None
    if len(line) > MAX_LINE_BYTES:
        raise InputError(f"a row is over the limit of {MAX_LINE_BYTES >> 20} MiB")
    return line


def _as_plain_value(value: Any) -> Any:
    """The lists and numbers in an array, a tensor or a numpy scalar."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not JSON")
