"""A run: some unsigned integers, rotated by a few bits and compressed plane by plane."""

import math
import struct

import numpy as np

from runstow.store.core.packed import planes

# The number of values, the bits by which each is rotated left, and the number of planes.
_HEADER = struct.Struct("<IBB")
_FRAME_SIZE = struct.Struct("<I")
_ROTATIONS = 8
_MOST_RUNS = 256
_SAMPLE = 1024
_N_LOG_N = np.array([0, *(n * math.log2(n) for n in range(1, _SAMPLE + 1))], np.float32)


def compress(values: np.ndarray, rotation: int = 0) -> bytes:
    values = _rotate_left(values, rotation)
    plane_count = (int(values.max(initial=0)).bit_length() + 7) // 8
    parts = [_HEADER.pack(len(values), rotation, plane_count)]
    for frame in planes.compress(values, plane_count):
        parts += [_FRAME_SIZE.pack(len(frame)), frame]
    return b"".join(parts)


class Reader:
    """Reads one block's runs in turn. Raises ValueError for any that is malformed."""

    def __init__(self, stored: memoryview) -> None:
        self._rest = stored
        self._runs_read = 0

    def is_at_end(self) -> bool:
        return not self._rest

    def read(self, width: int, most: int) -> np.ndarray:
        """The next run, whose values have `width` bytes. It may have up to `most` of them."""
        self._runs_read += 1
        count, rotation, plane_count = _HEADER.unpack(self._take(_HEADER.size))
        if count > most or self._runs_read > _MOST_RUNS:
            raise ValueError("the runs don't fit the block")
        if rotation >= _ROTATIONS or plane_count > width:
            raise ValueError("a run's header is malformed")
        frames = []
        for _ in range(plane_count):
            (size,) = _FRAME_SIZE.unpack(self._take(_FRAME_SIZE.size))
            frames.append(self._take(size))
        return _rotate_left(planes.expand(frames, count, width), -rotation)

    def _take(self, size: int) -> memoryview:
        if size > len(self._rest):
            raise ValueError("the block ends within a run")
        taken = self._rest[:size]
        self._rest = self._rest[size:]
        return taken


def _rotate_left(values: np.ndarray, bits: int) -> np.ndarray:
    if not bits:
        return values
    all_bits = 8 * values.itemsize
    rotated: np.ndarray = values << (bits % all_bits)
    rotated |= values >> (-bits % all_bits)
    return rotated


def best_rotation(values: np.ndarray) -> int:
    """The rotation with which a sample's planes have the least entropy.

    Each plane is coded on its own, so it is best if one has all the bits that are not noise.
    """
    # The step is odd, so that the sample meets every column of a matrix.
    sample = values[:: (len(values) // _SAMPLE + 1) | 1].copy()
    rotations = np.arange(_ROTATIONS, dtype=values.dtype)[:, None]
    rotated = (sample << rotations) | (sample >> (8 * values.itemsize - rotations))
    # One histogram for each plane of each rotation, all from one call.
    in_planes = rotated.view(np.uint8).reshape(_ROTATIONS, len(sample), -1).transpose(0, 2, 1)
    bins = in_planes.astype(np.intp, order="C").reshape(-1, len(sample))
    bins += 256 * np.arange(len(bins))[:, None]
    counts = np.bincount(bins.ravel(), minlength=256 * len(bins)).reshape(_ROTATIONS, -1, 256)
    bits = np.log2(len(sample)) - _N_LOG_N.take(counts).sum(axis=2) / len(sample)
    # A Huffman code takes a bit at least, and zstd's way around that takes about twice the entropy.
    bits = np.maximum(bits, np.minimum(2 * bits, 1 + bits / 4))
    return int(np.argmin(bits.sum(axis=1)))
