"""The data that the benchmarks run on."""

import json
from pathlib import Path

import numpy as np

# One row of an 8B model's census layer: how many fields have each shape.
_ROW = {(14336,): 6, (4096,): 2, (32, 128): 4, (8, 128): 4}


def large_files(folder: Path, count: int, megabytes: int) -> Path:
    """As incompressible as float32 weights nearly are, and with no block repeated."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    for number in range(count):
        with open(folder / f"step_{number}.pt", "wb") as file:
            for _ in range(megabytes // 4):
                file.write(generator.standard_normal(1_000_000, np.float32).data)
    return folder


def small_files(folder: Path, count: int) -> Path:
    """Random files of 2 to 30 kB, 100 to a folder."""
    generator = np.random.default_rng(0)
    for number, size in enumerate(generator.integers(2_000, 30_000, count)):
        inner = folder / f"case_{number // 100}"
        inner.mkdir(parents=True, exist_ok=True)
        (inner / f"chunk_{number}.bin").write_bytes(generator.bytes(int(size)))
    return folder


def census(folder: Path, layers: int = 4, chunks: int = 8) -> Path:
    """Unmerged float32 layers, with 256 rows to a chunk and no two chunks alike."""
    generator = np.random.default_rng(0)
    shapes = [shape for shape, fields in _ROW.items() for _ in range(fields)]
    for field, shape in enumerate(shapes):
        values = generator.standard_normal((256, *shape), np.float32)
        for layer in range(layers):
            scratch = folder / f"l{layer}_census_raw.tmp"
            scratch.mkdir(parents=True, exist_ok=True)
            for chunk in range(chunks):
                values[0] = layer + chunk / 64
                np.save(scratch / f"field{field}_chunk{chunk:06d}.npy", values)
    for scratch in folder.iterdir():
        rows = (json.dumps({"row": row, "prompt": "word " * 16}) for row in range(256 * chunks))
        (scratch / "_metadata.jsonl").write_text("\n".join(rows) + "\n")
    return folder
