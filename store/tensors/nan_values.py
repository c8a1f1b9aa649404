"""Finding a NaN among a tensor's values by their bits, which takes no conversion."""

import numpy as np

from runstow.store.system.source import Source
from runstow.store.tensors import values
from runstow.store.tensors.formats.tensor import ITEM_BYTES, Tensor

# In these dtypes, a NaN is any pattern that is larger than this one, the sign bit aside.
_LARGEST_NUMBER = {
    "float8_e4m3fn": 0x7E,
    "float8_e5m2": 0x7C,
    "float16": 0x7C00,
    "bfloat16": 0x7F80,
    "float32": 0x7F80_0000,
    "float64": 0x7FF0_0000_0000_0000,
}


def has_nan(source: Source, tensor: Tensor) -> bool:
    """Whether any of the values is a NaN. Those that can't be read are not."""
    if not values.is_readable(tensor) or not _may_be_float(tensor):
        return False
    reader = values.Reader(source, tensor)
    return any(_block_has_nan(reader.bits(box), tensor) for box in values.boxes(tensor))


def _may_be_float(tensor: Tensor) -> bool:
    if tensor.dtype in ITEM_BYTES:
        return "float" in tensor.dtype or "complex" in tensor.dtype
    return tensor.record_dtype is None and np.dtype(tensor.dtype).kind in "fc"


def _block_has_nan(bits: np.ndarray, tensor: Tensor) -> bool:
    largest = _LARGEST_NUMBER.get(tensor.dtype)
    if largest is None:
        return bool(np.isnan(values.decode(bits, tensor)).any())
    sign_bit = 1 << (8 * tensor.item_bytes - 1)
    # As signed integers the positive floats sort last, and as unsigned ones the negative floats.
    signed = bits.view(f"<i{tensor.item_bytes}")
    return int(signed.max()) > largest or int(bits.max()) > sign_bit | largest
