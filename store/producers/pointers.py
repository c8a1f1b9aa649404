"""The names in a checkpoint run, and its two records: the pointer and the inventory.

The pointer, `latest.json`, names the checkpoint to resume from. The inventory is a CSV that gains
a row, with the pointer's fields, at every save.
"""

import csv
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Required, TypedDict, cast

from runstow.store.errors import FormatError
from runstow.store.system.source import open_file, read_small
from runstow.store.tensors.formats.tensor import Contents

FOLDER = "checkpoints"
POINTER = "latest.json"
INVENTORY = "checkpoint_inventory.csv"
MANIFEST = "manifest.json"
# A run's last two writes, in their order.
COMPLETE = "run_complete.json"
EVENTS = "events.jsonl"
CHECKPOINT = re.compile(r"checkpoint_step_(?P<step>[0-9]{1,18})\.pt")
TEMP = re.compile(r".+\.tmp-[0-9]+", re.DOTALL)
# The field by which this trainer's checkpoints and pointers are told from other programs'.
SCHEMA = "checkpoint_schema_version"


class Summary(TypedDict):
    """The fields of a checkpoint that its pointer and a resume need. Most are only copied."""

    current_step: Any
    next_step: Any
    tokens_processed: Any
    created_at: Any
    checkpoint_schema_version: Any
    artifact_commits: dict[str, Any]  # See `commits`.
    compatibility_hash: str  # It is empty if the checkpoint's `compatibility` is not plain data.


class Pointer(TypedDict, total=False):
    """The pointer to a checkpoint, which is also its row in the inventory, in the columns' order.

    One that was read from disk may lack any field but the first.
    """

    checkpoint: Required[str]
    current_step: Any
    next_step: Any
    tokens_processed: Any
    created_at: Any
    sha256: str
    size_bytes: int
    verified: bool
    compatibility_hash: str
    checkpoint_schema_version: Any


COLUMNS = tuple(Pointer.__annotations__)
# By a checkpoint's file name, its last row.
Inventory = dict[str, dict[str, str]]


def is_finished(run_folder: str) -> bool:
    """Whether the trainer made its last write, which comes after its completion marker."""
    return all(os.path.exists(f"{run_folder}/{name}") for name in (COMPLETE, EVENTS))


def step_of(name: str) -> int | None:
    """The step in a checkpoint's file name, or None for any other name."""
    match = CHECKPOINT.fullmatch(name)
    return int(match["step"]) if match else None


def sha256(blocks: Iterable[bytes]) -> str:
    hasher = hashlib.sha256()
    for block in blocks:
        hasher.update(block)
    return hasher.hexdigest()


def sha256_file(path: str, length: int | None = None) -> str:
    """The hash of a file, or of its first `length` bytes."""
    with open_file(path) as source:
        return sha256(source.blocks(0, length))


def sha256_json(value: Any, default: Callable[[Any], Any] = str) -> str:
    """The hash of a value as compact JSON with sorted keys. `default` converts what JSON lacks."""
    text = json.dumps(value, sort_keys=True, default=default, separators=(",", ":"))
    return sha256([text.encode()])


def summarize(contents: Contents) -> Summary | None:
    """What a pointer needs from a checkpoint; None if it is some other program's."""
    fields = contents.fields
    if SCHEMA not in fields or not isinstance(fields.get("artifact_commits"), dict):
        return None
    summary = summary_of(fields)
    if "compatibility" in contents.opaque:
        summary["compatibility_hash"] = ""
    return summary


def summary_of(fields: Mapping[str, Any]) -> Summary:
    """The summary of a checkpoint that is known to be this trainer's, from its top-level fields."""
    return Summary(
        current_step=fields.get("current_step"),
        next_step=fields.get("next_step"),
        tokens_processed=fields.get("tokens_processed"),
        created_at=fields.get("created_at"),
        checkpoint_schema_version=fields[SCHEMA],
        artifact_commits=fields["artifact_commits"],
        compatibility_hash=sha256_json(fields.get("compatibility", {})),
    )


def pointer_to(path: str, summary: Summary, digest: str) -> Pointer:
    """The pointer to the checkpoint at `path`, whose SHA-256 is `digest`."""
    return Pointer(
        checkpoint=os.path.basename(path),
        current_step=summary["current_step"],
        next_step=summary["next_step"],
        tokens_processed=summary["tokens_processed"],
        created_at=summary["created_at"],
        sha256=digest,
        size_bytes=os.path.getsize(path),
        verified=True,
        compatibility_hash=summary["compatibility_hash"],
        checkpoint_schema_version=summary["checkpoint_schema_version"],
    )


def pointer_bytes(pointer: Pointer) -> bytes:
    """The content of `latest.json`, spelled as the trainer spells it."""
    return json.dumps(pointer, indent=2, sort_keys=True).encode() + b"\n"


def read_pointer(folder: str) -> Pointer | None:
    """The pointer in a `checkpoints` folder, or None if it is missing, torn or names nothing."""
    try:
        pointer = json.loads(read_small(f"{folder}/{POINTER}"))
    except (FileNotFoundError, ValueError, RecursionError):
        return None
    if not isinstance(pointer, dict) or not isinstance(pointer.get("checkpoint"), str):
        return None
    return cast(Pointer, pointer)


def read_inventory(folder: str) -> Inventory:
    """Each checkpoint's last row. The last step is saved twice, so a name may have two."""
    try:
        table = csv.DictReader(_as_text(_inventory_bytes(folder)), strict=True)
        if table.fieldnames and not {"checkpoint", "sha256"} <= set(table.fieldnames):
            raise FormatError("it lacks the columns checkpoint and sha256")
        return {row["checkpoint"]: row for row in table}
    except (csv.Error, UnicodeDecodeError) as error:
        raise FormatError(f"it is not a CSV file in UTF-8: {error}") from None


def inventory_with(folder: str, pointer: Mapping[str, Any]) -> bytes:
    """The inventory's content with one more row, in the columns that it already has."""
    old = _inventory_bytes(folder)
    rows = csv.reader(_as_text(old))
    header = next((row for row in rows if row), None)
    added = io.StringIO(newline="")
    table = csv.DictWriter(added, header or COLUMNS, extrasaction="ignore")
    if not header:
        old = b""
        table.writeheader()
    elif not old.endswith(b"\n"):
        old += b"\r\n"
    table.writerow(pointer)
    return old + added.getvalue().encode()


def _inventory_bytes(folder: str) -> bytes:
    try:
        return read_small(f"{folder}/{INVENTORY}")
    except FileNotFoundError:
        return b""


def _as_text(data: bytes) -> io.StringIO:
    """A CSV's bytes for the csv module, without the byte order mark that a spreadsheet adds."""
    return io.StringIO(data.decode("utf-8-sig"), newline="")
