"""Byte planes: byte k of every element, side by side. Exponents compress; low mantissas don't."""

import threading

import numpy as np
import zstandard

from runstow.store.system import disk

# With next to no hash table, zstd is mostly an entropy coder, which is all that planes reward.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7
)
# Once glibc has freed a block this large, it keeps smaller ones instead of faulting them in anew.
bytes(24 << 20)


class _Coders(threading.local):
    """zstd's contexts. Each thread gets its own, because they can't be shared."""

    def __init__(self) -> None:
        self.for_planes = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
        self.for_bytes = zstandard.ZstdCompressor(level=3)
        self.decoder = zstandard.ZstdDecompressor()


_coders = _Coders()


def compress(data: bytes, base: bytes | None, width: int) -> list[bytes]:
    """A zstd frame for each plane of `data`, or of its XOR with `base`."""
    values = np.frombuffer(data, f"<u{width}")
    if base is not None:
        values = values ^ np.frombuffer(base, values.dtype)
    if width == 1:
        return [_coders.for_bytes.compress(values.data)]
    return [_coders.for_planes.compress(_plane(values, number).data) for number in range(width)]


def _plane(values: np.ndarray, number: int) -> np.ndarray:
    # A shift and a narrowing cast are vectorised; a strided copy is not.
    if number:
        values = values >> (8 * number)
    return values.astype(np.uint8)


def expand(frame: disk.Bytes, size: int) -> np.ndarray:
    """The plane in a frame. Raises ValueError unless it has exactly `size` bytes."""
    try:
        if zstandard.frame_content_size(frame) != size:
            raise ValueError
        return np.frombuffer(_coders.decoder.decompress(frame), np.uint8)
    except zstandard.ZstdError:
        raise ValueError from None


def join(planes: list[np.ndarray]) -> bytes:
    """The elements' bytes in their own order, from their planes, lowest first."""
    while len(planes) > 1:
        pairs = zip(planes[::2], planes[1::2], strict=True)
        planes = [_join_pair(low, high) for low, high in pairs]
    return planes[0].tobytes()


def _join_pair(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Elements of twice the width, from their two halves."""
    both = high.astype(f"<u{2 * low.itemsize}")
    both <<= 8 * low.itemsize
    both |= low
    return both
