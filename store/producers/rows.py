"""The rows of predictor datasets: their keys, and the files that they name."""

import json
import os
from collections.abc import Collection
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


def by_kind(records: list[Any]) -> tuple[list[Row], list[Row]]:
    """The rows among many records: those of the kind that twins have, and those of shards."""
    with_case = [each for each in records if isinstance(each, dict) and "case_tensor_file" in each]
    sharded = [row for row in with_case if "step_tensor_file" in row]
    if len(sharded) == len(with_case):
        return [], sharded
    others = [row for row in with_case if "tensor_file" in row and "step_tensor_file" not in row]
    return others, sharded


def key_of(row: Row) -> Key:
    if is_sharded(row):
        return keys_of_sharded([row])[0]
    return tuple(str(row.get(field)) for field in ("case_id", "seed", "chunk_id"))


def keys_of_sharded(rows: list[Row]) -> list[Key]:
    return [(str(row.get("case_id")), str(row.get("chunk_id"))) for row in rows]


def files_of(record: Any) -> list[str]:
    """The paths as the row spells them; none for a record of some other program."""
    if not is_row(record):
        return []
    return _named_paths([record])


def files_of_all(rows: list[Row]) -> set[str]:
    """The paths that any of these rows name, as they spell them."""
    return set(_named_paths(rows))


def _named_paths(rows: list[Row]) -> list[str]:
    paths = [row[field] for field in _FILE_FIELDS for row in rows if field in row]
    for row in rows:
        blocks = row.get("clean_prefeature_files")
        if isinstance(blocks, dict):
            paths += blocks.values()
    return [path for path in paths if isinstance(path, str)]


def locate(folder: str, named: str) -> str | None:
    """Where a named file is, or None if that would be outside `folder`."""
    path = os.path.normpath(os.path.join(folder, named))
    if path.startswith(folder + "/") and named.isprintable():
        return path
    return None


def locate_all(folder: str, names: Collection[str]) -> list[str | None]:
    """`locate` for each name. Names in normal form, as writers spell them, take little time."""
    joined = "/".join(["", *names, ""])
    if joined.isprintable() and not any(part in joined for part in ("//", "/./", "/../")):
        return [f"{folder}/{named}" for named in names]
    return [locate(folder, named) for named in names]


def identity(record: Any) -> bytes:
    """A digest that is equal for equal records, however they are spelled. NaN equals NaN."""
    return blake3(json.dumps(record, sort_keys=True).encode()).digest(_IDENTITY_BYTES)
