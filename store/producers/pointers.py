"""A checkpoint run's pointer, inventory and committed CSV prefixes."""

import csv
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from runstow.store.errors import FormatError
from runstow.store.producers.rows import locate
from runstow.store.system.source import open_file, read_small
from runstow.store.tensors.formats.tensor import Contents

FOLDER, POINTER, INVENTORY = "checkpoints", "latest.json", "checkpoint_inventory.csv"
# A run's last two writes, in their order.
COMPLETE, EVENTS = "run_complete.json", "events.jsonl"
CHECKPOINT = re.compile(r"checkpoint_step_([0-9]{1,18})\.pt")
TEMP = re.compile(r".+\.tmp-[0-9]+", re.DOTALL)
SCHEMA = "checkpoint_schema_version"
COLUMNS = (
    *("checkpoint", "current_step", "next_step", "tokens_processed", "created_at", "sha256"),
    *("size_bytes", "verified", "compatibility_hash", SCHEMA),
)


def is_finished(run_folder: str) -> bool:
    """Whether the trainer made its last write, which comes after its completion marker."""
    return all(os.path.exists(f"{run_folder}/{name}") for name in (COMPLETE, EVENTS))


def step_of(name: str) -> int | None:
    match = CHECKPOINT.fullmatch(name)
    return int(match[1]) if match else None


def sha256(blocks: Iterable[bytes]) -> str:
    hasher = hashlib.sha256()
    for block in blocks:
        hasher.update(block)
    return hasher.hexdigest()


def sha256_file(path: str, length: int | None = None) -> str:
    with open_file(path) as source:
        return sha256(source.blocks(0, length))


def fingerprint(value: Any) -> str:
    return sha256([json.dumps(value, sort_keys=True, default=str, separators=(",", ":")).encode()])


def summarize(contents: Contents) -> dict[str, Any] | None:
    """What a pointer needs from a checkpoint; None if it is some other program's."""
    fields = contents.fields
    if SCHEMA not in fields or not isinstance(fields.get("artifact_commits"), dict):
        return None
    summary = {key: fields.get(key) for key in (*COLUMNS[1:5], SCHEMA, "artifact_commits")}
    is_known = "compatibility" not in contents.opaque
    return summary | {
        "compatibility_hash": fingerprint(fields.get("compatibility", {})) if is_known else ""
    }


def record(path: str, summary: Mapping[str, Any], digest: str) -> dict[str, Any]:
    """The pointer to a checkpoint, which is also its row in the inventory."""
    own = {"checkpoint": os.path.basename(path), "sha256": digest, "verified": True}
    fields = {**summary, **own, "size_bytes": os.path.getsize(path)}
    return {column: fields[column] for column in COLUMNS}


def pointer_bytes(pointer: Mapping[str, Any]) -> bytes:
    return json.dumps(pointer, indent=2, sort_keys=True).encode() + b"\n"


def read_pointer(folder: str) -> dict[str, Any] | None:
    try:
        pointer = json.loads(read_small(f"{folder}/{POINTER}"))
    except (FileNotFoundError, ValueError, RecursionError):
        return None
    return (
        pointer
        if isinstance(pointer, dict) and isinstance(pointer.get("checkpoint"), str)
        else None
    )


def _inventory(folder: str) -> bytes:
    try:
        return read_small(f"{folder}/{INVENTORY}")
    except FileNotFoundError:
        return b""


def read_inventory(folder: str) -> dict[str, dict[str, str]]:
    """Each checkpoint's last row."""
    try:
        table = csv.DictReader(
            io.StringIO(_inventory(folder).decode("utf-8-sig"), newline=""), strict=True
        )
        if table.fieldnames and not {"checkpoint", "sha256"} <= set(table.fieldnames):
            raise FormatError("it lacks the columns checkpoint and sha256")
        return {row["checkpoint"]: row for row in table}
    except (csv.Error, UnicodeDecodeError) as error:
        raise FormatError(f"it is no UTF-8 CSV: {error}") from None


def inventory_with(folder: str, pointer: Mapping[str, Any]) -> bytes:
    old, text = _inventory(folder), io.StringIO(newline="")
    header = next(filter(None, csv.reader(io.StringIO(old.decode("utf-8-sig"), newline=""))), None)
    table = csv.DictWriter(text, header or COLUMNS, extrasaction="ignore")
    if not header:
        table.writeheader()
    table.writerow(pointer)
    ending = b"" if not old or old.endswith(b"\n") else b"\r\n"
    return (old + ending if header else b"") + text.getvalue().encode()


def commit_problem(run: str, commits: Mapping[str, Any]) -> str | None:
    """Why the run's CSVs don't start with what a checkpoint committed, if they don't."""
    for name, commit in commits.items():
        path = locate(run, str(name))
        if not path or os.path.realpath(path) != path:
            return f"it commits {name}, which is outside the run or behind a symlink"
        if not isinstance(commit, dict) or type(size := commit.get("size_bytes", 0)) is not int:
            return f"its commit of {name} is malformed"
        if size <= 0:
            continue
        if not os.path.isfile(path) or os.path.getsize(path) < size:
            return f"{name} is missing, or shorter than it committed"
        if sha256_file(path, size) != commit.get("sha256"):
            return f"{name} no longer starts with what it committed"
    return None


def born_after(run: str, commits: Mapping[str, Any]) -> list[str]:
    """The CSVs that exist now, but did not when the checkpoint was saved."""
    paths = (locate(run, name) for name, commit in commits.items() if commit.get("sha256") is None)
    return sorted(path for path in paths if path and os.path.isfile(path))
