"""Byte planes: byte k of every element, side by side. Exponents compress; low mantissas don't."""

import threading
from collections.abc import Sequence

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


def elements(data: bytes, width: int) -> np.ndarray:
    """Bytes as unsigned little-endian integers, whatever they stand for."""
    return np.frombuffer(data, f"<u{width}")


def compress_block(values: np.ndarray) -> list[bytes]:
    """The frames of a block that stands alone. Single bytes may be text, which has repeats."""
    if values.itemsize == 1:
        return [_coders.for_bytes.compress(values.data)]
    return compress(values, values.itemsize)


def compress(values: np.ndarray, count: int) -> list[bytes]:
    """A zstd frame for each of the lowest `count` planes."""
    return [_coders.for_planes.compress(_plane(values, number).data) for number in range(count)]


def _plane(values: np.ndarray, number: int) -> np.ndarray:
    # A shift and a narrowing cast are vectorised; a strided copy is not.
    if number:
        values = values >> (8 * number)
    return values.astype(np.uint8)


def expand(frames: Sequence[disk.Bytes], count: int, width: int) -> np.ndarray:
    """`count` new elements from the frames of their lowest planes. Any higher planes are zero.

    Raises ValueError unless each frame has exactly `count` bytes.
    """
    if not frames:
        return np.zeros(count, f"<u{width}")
    values = _expand_plane(frames[-1], count).astype(f"<u{width}")
    for frame in reversed(frames[:-1]):
        values <<= 8
        values |= _expand_plane(frame, count)
    return values


def _expand_plane(frame: disk.Bytes, size: int) -> np.ndarray:
    try:
        if zstandard.frame_content_size(frame) != size:
            raise ValueError("a frame has the wrong size")
        return np.frombuffer(_coders.decoder.decompress(frame), np.uint8)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
