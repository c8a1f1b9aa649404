"""z4ai or ZipNN on one history of checkpoints, in the Python that has them.

    python delta_peers.py z4ai|ZipNN FOLDER

The newest file is compressed alone, and each older one against the next, in a single chain. It
prints JSON: the compressed bytes, the seconds to compress all, and the seconds to decompress all,
which reading the oldest takes. Only the calls are timed: no start, no file read, no write.
"""

import json
import sys
import time
from pathlib import Path


class Z4ai:
    """z4ai's delta mode for safetensors files, which goes tensor by tensor."""

    def __init__(self, _dtype: str) -> None:
        import z4ai

        self._z4ai = z4ai

    def compress(self, data: bytes, base: bytes | None) -> bytes:
        if base is None:
            return self._z4ai.compress(data, dtype="bf16")
        return self._z4ai.model_delta.compress(data, base)

    def decompress(self, packed: bytes, base: bytes | None) -> bytes:
        if base is None:
            return self._z4ai.decompress(packed)
        return self._z4ai.model_delta.decompress(packed, base)


class ZipNN:
    """ZipNN's delta mode, which takes two whole files of one size."""

    def __init__(self, dtype: str) -> None:
        import zipnn

        self._alone = zipnn.ZipNN(bytearray_dtype=dtype)
        self._delta = zipnn.ZipNN(bytearray_dtype=dtype, delta_compressed_type="byte")

    def compress(self, data: bytes, base: bytes | None) -> bytes:
        if base is None:
            # It reorders the bits of its input in place.
            return self._alone.compress(bytearray(data))
        return self._delta.compress(data, delta_second_data=base)

    def decompress(self, packed: bytes, base: bytes | None) -> bytes:
        if base is None:
            return self._alone.decompress(packed)
        return self._delta.decompress(packed, delta_second_data=base)


def measure(name: str, folder: Path) -> dict[str, float]:
    paths = sorted(folder.iterdir(), reverse=True)
    dtype = "bfloat16" if paths[0].suffix == ".safetensors" else "float32"
    peer = {"z4ai": Z4ai, "ZipNN": ZipNN}[name](dtype)
    totals = {"stored_bytes": 0, "compress_seconds": 0.0, "decompress_seconds": 0.0}
    base = None
    for path in paths:
        data = path.read_bytes()
        started = time.perf_counter()
        packed = peer.compress(data, base)
        compressed = time.perf_counter()
        unpacked = peer.decompress(packed, base)
        totals["decompress_seconds"] += time.perf_counter() - compressed
        totals["compress_seconds"] += compressed - started
        totals["stored_bytes"] += len(packed)
        if bytes(unpacked) != path.read_bytes():
            sys.exit(f"{name} did not give {path} back")
        base = data
    return totals


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], Path(sys.argv[2]))))
