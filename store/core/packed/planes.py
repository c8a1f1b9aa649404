"""Byte planes: byte k of every element, side by side. Exponents compress; low mantissas don't."""

import threading
from typing import Any

import numpy as np
import zstandard

from runstow.store.system import disk

# With next to no hash table, zstd is mostly an entropy coder, which is all that planes reward.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, hash_log=6, min_match=7
)
_threads = threading.local()
# Once glibc has freed a block this large, it keeps smaller ones instead of faulting them in anew.
bytes(24 << 20)


def _coders() -> Any:
    if not hasattr(_threads, "planes"):
        _threads.planes = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
        _threads.plain = zstandard.ZstdCompressor(level=3)
        _threads.decoder = zstandard.ZstdDecompressor()
    return _threads


def compress(data: bytes, base: bytes | None, width: int) -> list[bytes]:
    """A zstd frame for each plane of `data`, or of its XOR with `base`."""
    values = np.frombuffer(data, f"<u{width}")
    if base is not None:
        values = values ^ np.frombuffer(base, values.dtype)
    if width == 1:
        return [_coders().plain.compress(values.data)]
    # A shift and a narrowing cast are vectorised; a strided copy is not.
    planes = ((values >> 8 * k if k else values).astype(np.uint8) for k in range(width))
    return [_coders().planes.compress(plane.data) for plane in planes]


def expand(frame: disk.Bytes, size: int) -> np.ndarray:
    """Raises ValueError unless the frame holds exactly `size` bytes."""
    try:
        if zstandard.frame_content_size(frame) != size:
            raise ValueError
        return np.frombuffer(_coders().decoder.decompress(frame), np.uint8)
    except zstandard.ZstdError:
        raise ValueError from None


def join(planes: list[np.ndarray]) -> bytes:
    while len(planes) > 1:
        wide, bits = f"<u{2 * planes[0].itemsize}", 8 * planes[0].itemsize
        pairs, planes = zip(planes[::2], planes[1::2], strict=True), []
        for low, high in pairs:
            both = high.astype(wide)
            both <<= bits
            both |= low
            planes.append(both)
    return planes[0].tobytes()
