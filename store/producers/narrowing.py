"""Casting float32 to float16, to the very bits that numpy gives, in a fraction of its time.

numpy casts one value at a time. Here a vectorised float addition does the rounding: a value is
added to a number so large that the last place of the sum is that of the value's float16.
"""

import threading

import numpy as np

FLOAT16 = np.dtype("<f2")
_BLOCK_VALUES = 1 << 17
_MANTISSA_BITS_32 = 23
_MANTISSA_BITS_16 = 10
_MAGNITUDE_MASK_32 = np.uint32(0x7FFF_FFFF)
_SIGN_MASK_16 = np.uint32(0x8000)
# The least float32 that rounds to infinity. As integers, infinity and NaN are greater still.
_OVERFLOW_BITS = np.float32(65520).view(np.uint32)
# The float32 exponent of the least normal float16. All smaller values share its last place.
_LEAST_EXPONENT = 113
# The addend is `exponent * _ADDEND_STEP + _ADDEND_BASE`. Its own exponent is 13 more than the
# value's, and its low bits hold the float16's exponent less one, which the value's leading 1 adds.
_ADDEND_STEP = np.uint32((1 << _MANTISSA_BITS_32) + (1 << _MANTISSA_BITS_16))
_ADDEND_BASE = np.uint32((13 << _MANTISSA_BITS_32) - (_LEAST_EXPONENT << _MANTISSA_BITS_16))


class _WorkArrays(threading.local):
    """A thread's arrays for the steps of a cast. New ones would cost more than the cast itself."""

    def __init__(self) -> None:
        self.magnitudes = np.empty(_BLOCK_VALUES, np.uint32)
        self.spare = np.empty(_BLOCK_VALUES, np.uint32)
        # np.maximum is vectorised only for two arrays.
        self.least_exponents = np.full(_BLOCK_VALUES, _LEAST_EXPONENT, np.uint32)


_work = _WorkArrays()


def float16_bits(values: np.ndarray) -> np.ndarray:
    """A flat float32 array as float16. Raises OverflowError if a finite value is too large."""
    narrowed = np.empty(values.size, "<u2")
    for start in range(0, values.size, _BLOCK_VALUES):
        block = slice(start, start + _BLOCK_VALUES)
        narrowed[block] = _cast_block(values[block])
    return narrowed


def _cast_block(values: np.ndarray) -> np.ndarray:
    """Integers whose low 16 bits are the float16s. They are valid until the next call."""
    size = values.size
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    magnitudes = np.bitwise_and(bits, _MAGNITUDE_MASK_32, out=_work.magnitudes[:size])
    if magnitudes.max() >= _OVERFLOW_BITS:
        return _cast_with_numpy(values)

    addends = np.right_shift(magnitudes, _MANTISSA_BITS_32, out=_work.spare[:size])
    np.maximum(addends, _work.least_exponents[:size], out=addends)
    addends *= _ADDEND_STEP
    addends += _ADDEND_BASE
    sums = magnitudes.view(np.float32)
    sums += addends.view(np.float32)

    # The low 15 bits of each sum are now the float16, but for its sign.
    halves: np.ndarray = np.right_shift(bits, 16, out=_work.spare[:size])
    halves &= _SIGN_MASK_16
    halves |= sums.view(np.uint32)
    return halves


def _cast_with_numpy(values: np.ndarray) -> np.ndarray:
    """The cast for a block that has NaN, an infinity or a value that is too large."""
    with np.errstate(all="ignore"):
        narrowed = values.astype(FLOAT16)
    if (np.isinf(narrowed) & np.isfinite(values)).any():
        raise OverflowError
    return narrowed.view("<u2")
