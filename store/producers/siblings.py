"""The `run_*` folders that one trainer makes side by side, one for each attempt.

A trainer that can't resume begins a new folder. If two with its configuration can both be
resumed, it refuses to choose.
"""

import json
import os
import re
from typing import Any

from runstow.store.errors import InputError
from runstow.store.producers import pointers
from runstow.store.system import disk
from runstow.store.system.source import open_file, read_small
from runstow.store.tensors.formats import detect

_PREFIX = "run_"
# Closer in time than this, two folders may just have been copied, and their names give the order.
_TOGETHER_NS = 60 * 10**9


def newer_attempt(run: str, compatibility_hash: str | None) -> str | None:
    """The name of a newer or resumable sibling that has `run`'s configuration, or may have."""
    parent, name = os.path.split(run)
    if not name.startswith(_PREFIX):
        return None
    for other in sorted(disk.list_names(parent), reverse=True):
        sibling = f"{parent}/{other}"
        if other == name or not other.startswith(_PREFIX) or not _is_run(sibling):
            continue
        is_taken = _is_resumable(sibling) or _is_newer(sibling, run)
        if is_taken and not _differ(run, compatibility_hash, sibling):
            return other
    return None


def _is_run(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{name}") for name in (pointers.FOLDER, "manifest.json"))


def _is_newer(one: str, other: str) -> bool:
    lead_ns = _last_write_ns(one) - _last_write_ns(other)
    if abs(lead_ns) > _TOGETHER_NS:
        return lead_ns > 0
    return _natural_order(one) > _natural_order(other)


def _is_resumable(run: str) -> bool:
    has_pointer = os.path.exists(f"{run}/{pointers.FOLDER}/{pointers.POINTER}")
    return has_pointer and not os.path.exists(f"{run}/run_complete.json")


def _last_write_ns(run: str) -> int:
    """By the trainer's own files, so that a note added later makes no run the newer one."""
    folder = f"{run}/{pointers.FOLDER}"
    paths = [f"{folder}/{name}" for name in disk.list_names(folder) if name.endswith(".pt")]
    statuses = map(disk.lstat, [f"{run}/manifest.json", *paths])
    return max((status.st_mtime_ns for status in statuses if status), default=0)


def _natural_order(name: str) -> str:
    return re.sub("[0-9]+", lambda number: number[0].zfill(30), name)


def _differ(run: str, compatibility_hash: str | None, sibling: str) -> bool:
    """Whether two runs are known to differ, by the best evidence that both have."""
    for read in (_configuration_hash, _configuration):
        ours, theirs = read(run), read(sibling)
        if ours is not None and theirs is not None:
            return bool(ours != theirs)
    their_hash = _compatibility_hash(sibling)
    return bool(compatibility_hash and their_hash and compatibility_hash != their_hash)


def _configuration_hash(run: str) -> Any:
    manifest = _read_object(f"{run}/manifest.json") or {}
    if "configuration_hash" not in manifest:
        return None
    return manifest["configuration_hash"], manifest.get("seed")


def _configuration(run: str) -> Any:
    return _read_object(f"{run}/config.json")


def _compatibility_hash(run: str) -> str | None:
    folder = f"{run}/{pointers.FOLDER}"
    summary = pointers.read_pointer(folder)
    names = [name for name in disk.list_names(folder) if pointers.step_of(name) is not None]
    if summary is None and names:
        with open_file(f"{folder}/{min(names)}") as source:
            contents = detect.read_if_sound(source)
        summary = pointers.summarize(contents) if contents else None
    return summary.get("compatibility_hash") if summary else None


def _read_object(path: str) -> dict[str, Any] | None:
    try:
        value = json.loads(read_small(path))
    except (OSError, ValueError, InputError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
