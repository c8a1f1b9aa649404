"""The usual way to merge census layers: load each field whole, and call np.savez."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np


def merge(scratch: Path) -> None:
    fields = {path.name.rpartition("_")[0] for path in scratch.glob("*.npy")}
    arrays = {}
    for field in fields:
        chunks = [np.load(path) for path in sorted(scratch.glob(f"{field}_chunk*"))]
        arrays[field] = np.concatenate(chunks).astype(np.float16)
    lines = (scratch / "_metadata.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    arrays["_metadata"] = np.frombuffer(json.dumps(rows).encode(), "u1")
    np.savez(scratch.with_suffix(""), **arrays)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    scratches = Path(sys.argv[1]).glob("*.tmp")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(merge, scratches))
