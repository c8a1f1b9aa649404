"""The cast to float16 gives numpy's bits, on which the hashes of merged layers rest."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import IS_LONG

from runstow.store.producers.narrowing import float16_bits

SIGN = 0x8000_0000
OVERFLOW = int(np.float32(65520).view(np.uint32))
INFINITY = 0x7F80_0000


def floats(bits):
    return np.asarray(bits, np.uint32).view(np.float32)


def assert_as_numpy(values):
    with np.errstate(all="ignore"):
        expected = values.astype("<f2").tobytes()
    with np.errstate(all="raise"):
        assert float16_bits(values).tobytes() == expected


@pytest.mark.parametrize("sign", [0, SIGN])
def test_each_float16_and_each_tie_between_two_with_their_neighbours(sign):
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    bits = np.concatenate([exact[1:], ties]).view(np.uint32)
    edges = np.array([0, 1, 0x007F_FFFF, 0x0080_0000, OVERFLOW - 1], np.uint32)
    assert_as_numpy(floats(np.concatenate([bits - 1, bits, bits + 1, edges]) | np.uint32(sign)))


@pytest.mark.parametrize("sign", [0, SIGN])
def test_the_whole_finite_range(sign):
    stride = 17 if IS_LONG else 1009
    for start in range(0, OVERFLOW, 1 << 24):
        bits = np.arange(start, min(start + (1 << 24), OVERFLOW), stride, dtype=np.uint32)
        assert_as_numpy(floats(bits | np.uint32(sign)))


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
@pytest.mark.parametrize("sign", [0, SIGN])
@pytest.mark.parametrize("payload", [0, 1, 0x1FFF, 0x2000, 0x20_0000, 0x40_0000, 0x7F_FFFF])
def test_infinities_and_nan_payloads_among_ordinary_values(dtype, sign, payload):
    values = np.random.default_rng(0).standard_normal(300_000, np.float32)
    values.view(np.uint32)[200_000] = sign | INFINITY | payload
    assert_as_numpy(values.astype(dtype))


@pytest.mark.parametrize("bits", [OVERFLOW, SIGN | OVERFLOW, INFINITY - 1])
@pytest.mark.parametrize("neighbour", [0, INFINITY, INFINITY + 1])
def test_a_finite_value_never_becomes_infinite(bits, neighbour):
    with pytest.raises(OverflowError):
        float16_bits(floats([neighbour, bits]))


def test_no_values():
    assert_as_numpy(floats([]))


def test_threads_keep_out_of_each_others_casts():
    arrays = np.random.default_rng(0).standard_normal((16, 400_000), np.float32)
    with ThreadPoolExecutor(4) as pool:
        narrowed = list(pool.map(float16_bits, arrays))
    assert np.array_equal(narrowed, arrays.astype("<f2").view("<u2"))
