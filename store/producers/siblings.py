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
from runstow.store.producers.pointers import FOLDER, MANIFEST, POINTER
from runstow.store.system import disk
from runstow.store.system.source import open_file, read_small
from runstow.store.tensors.formats import detect

_PREFIX = "run_"
# Two folders that are closer in time than this may just have been copied, so their names give
# their order.
_SAME_TIME_NS = 60 * 10**9


def newer_attempt(run: str, compatibility_hash: str | None) -> str | None:
    """The name of a newer or resumable sibling that has `run`'s configuration, or may have."""
    parent, own_name = os.path.split(run)
    if not own_name.startswith(_PREFIX):
        return None
    for name in sorted(disk.list_names(parent), reverse=True):
        sibling = f"{parent}/{name}"
        if name == own_name or not name.startswith(_PREFIX) or not _is_run(sibling):
            continue
        is_rival = _is_resumable(sibling) or _is_newer(sibling, than=run)
        if is_rival and not _are_known_to_differ(run, compatibility_hash, sibling):
            return name
    return None


def _is_run(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{name}") for name in (FOLDER, MANIFEST))


def _is_resumable(run: str) -> bool:
    has_pointer = os.path.exists(f"{run}/{FOLDER}/{POINTER}")
    return has_pointer and not pointers.is_finished(run)


def _is_newer(run: str, than: str) -> bool:
    lead_ns = _last_write_ns(run) - _last_write_ns(than)
    if abs(lead_ns) > _SAME_TIME_NS:
        return lead_ns > 0
    return _natural_order(run) > _natural_order(than)


def _last_write_ns(run: str) -> int:
    """When the trainer last wrote. Other files don't count, as a person may add notes later."""
    folder = f"{run}/{FOLDER}"
    paths = [f"{folder}/{name}" for name in disk.list_names(folder) if name.endswith(".pt")]
    statuses = [disk.lstat(path) for path in (f"{run}/{MANIFEST}", *paths)]
    return max((status.st_mtime_ns for status in statuses if status), default=0)


def _natural_order(name: str) -> str:
    """A sort key that puts run_9 before run_10."""
    return re.sub("[0-9]+", lambda number: number.group().zfill(30), name)


def _are_known_to_differ(run: str, compatibility_hash: str | None, sibling: str) -> bool:
    """Whether two runs have different configurations, by the best evidence that both have."""
    for read in (_configuration_hash_and_seed, _configuration):
        ours = read(run)
        theirs = read(sibling)
        if ours is not None and theirs is not None:
            return ours != theirs
    their_hash = _compatibility_hash(sibling)
    if not compatibility_hash or not their_hash:
        return False
    return compatibility_hash != their_hash


def _configuration_hash_and_seed(run: str) -> object | None:
    manifest = _read_object(f"{run}/{MANIFEST}")
    if not manifest or "configuration_hash" not in manifest:
        return None
    return manifest["configuration_hash"], manifest.get("seed")


def _configuration(run: str) -> object | None:
    return _read_object(f"{run}/config.json")


def _compatibility_hash(run: str) -> str | None:
    """The hash in the run's pointer, or without a pointer, in its first checkpoint."""
    folder = f"{run}/{FOLDER}"
    pointer = pointers.read_pointer(folder)
    if pointer:
        return pointer.get("compatibility_hash")
    names = [name for name in disk.list_names(folder) if pointers.step_of(name) is not None]
    if not names:
        return None
    with open_file(f"{folder}/{min(names)}") as source:
        contents = detect.read_if_sound(source)
    if not contents:
        return None
    summary = pointers.summarize(contents)
    return summary["compatibility_hash"] if summary else None


def _read_object(path: str) -> dict[str, Any] | None:
    """The JSON object in a file, or None if it can't be read or has anything else."""
    try:
        value = json.loads(read_small(path))
    except (OSError, ValueError, InputError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
