"""The records of predictor datasets: their keys, and the files that they name."""

import json
import os
import re
from typing import Any

from blake3 import blake3

MANIFEST, TWIN, SHARDS = "manifest.jsonl", "train_eval_manifest.jsonl", "manifests"
# Written by runstow's own writer: the BLAKE3 of each file that the row names.
HASHES = "blake3"
TEMP = re.compile(r".+\.tmp\.[0-9]+|\.tmp[0-9A-Za-z]{6}", re.DOTALL)


def is_sharded(row: Any) -> bool:
    return isinstance(row, dict) and "step_tensor_file" in row and "case_tensor_file" in row


def is_row(row: Any) -> bool:
    return is_sharded(row) or (
        isinstance(row, dict) and {"tensor_file", "case_tensor_file"} <= row.keys()
    )


def key_of(row: dict[str, Any]) -> tuple[str, ...]:
    names = ("case_id", "chunk_id") if is_sharded(row) else ("case_id", "seed", "chunk_id")
    return tuple(str(row.get(name)) for name in names)


def files_of(row: Any) -> list[str]:
    """The paths as the row spells them; none for a record of some other program."""
    if not is_row(row):
        return []
    blocks = row.get("clean_prefeature_files")
    paths = [
        row[key] for key in ("case_tensor_file", "tensor_file", "step_tensor_file") if key in row
    ]
    paths += blocks.values() if isinstance(blocks, dict) else []
    return [path for path in paths if isinstance(path, str)]


def locate(folder: str, named: str) -> str | None:
    """Where a named file is, or None if that would be outside `folder`."""
    path = os.path.normpath(os.path.join(folder, named))
    return path if path.startswith(folder + "/") and named.isprintable() else None


def identity(row: Any) -> bytes:
    """Equal for equal records, however they are spelled. NaN equals NaN."""
    return blake3(json.dumps(row, sort_keys=True).encode()).digest(12)
