"""The rows of predictor datasets: their keys, and the files that they name."""

import json
import os
from typing import Any

from blake3 import blake3

# A row also has whatever metadata its job added, so its fields can't be listed.
Row = dict[str, Any]
# A row's case, seed and chunk, as text. The row of a worker's shard has no seed.
Key = tuple[str, ...]

# The field in which runstow's own writer records the BLAKE3 of each file that the row names.
HASHES = "blake3"
_FILE_FIELDS = ("case_tensor_file", "tensor_file", "step_tensor_file")
_IDENTITY_BYTES = 12


def is_sharded(record: Any) -> bool:
    """Whether a JSON value is the kind of row that a worker's shard has."""
    if not isinstance(record, dict):
        return False
    return "case_tensor_file" in record and "step_tensor_file" in record


def is_row(record: Any) -> bool:
    """Whether a JSON value is a row of either kind, and not some other program's record."""
    if not isinstance(record, dict) or "case_tensor_file" not in record:
        return False
    return "tensor_file" in record or "step_tensor_file" in record


def key_of(row: Row) -> Key:
    fields = ("case_id", "chunk_id") if is_sharded(row) else ("case_id", "seed", "chunk_id")
    return tuple(str(row.get(field)) for field in fields)


def files_of(record: Any) -> list[str]:
    """The paths as the row spells them; none for a record of some other program."""
    if not is_row(record):
        return []
    paths = [record[field] for field in _FILE_FIELDS if field in record]
    blocks = record.get("clean_prefeature_files")
    if isinstance(blocks, dict):
        paths.extend(blocks.values())
    return [path for path in paths if isinstance(path, str)]


def locate(folder: str, named: str) -> str | None:
    """Where a named file is, or None if that would be outside `folder`."""
    path = os.path.normpath(os.path.join(folder, named))
    if path.startswith(folder + "/") and named.isprintable():
        return path
    return None


def identity(record: Any) -> bytes:
    """A digest that is equal for equal records, however they are spelled. NaN equals NaN."""
    return blake3(json.dumps(record, sort_keys=True).encode()).digest(_IDENTITY_BYTES)
