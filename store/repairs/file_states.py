"""A file's state as the journal records it, and how far a step has got by that."""

import os
import stat
from contextlib import suppress
from typing import Literal

from blake3 import blake3

from runstow.store.errors import ConflictError, InputError
from runstow.store.history.journal import FileState, Step
from runstow.store.repairs.content import Content
from runstow.store.system import disk, holds
from runstow.store.system.source import hash_file, open_file
from runstow.store.system.versions import is_unchanged

# Each file as it was when its step was decided on; None if it was absent.
Checked = dict[str, os.stat_result | None]
REPAIR_TEMP = f"{disk.TEMP_PREFIX}repair-"
# A restore's folder of copies, and the file in it that says that some may have moved into place.
RESTORE_TEMP = f"{disk.TEMP_PREFIX}restore"
RESTORE_BEGUN = "begun"
# A file has such a name for a moment, between leaving its place and entering the store.
HELD_PREFIX = ".runstow-held-"


class BusyFileError(ConflictError):
    """The file is in use, or is no longer what was looked at."""


def is_own(name: str) -> bool:
    """Whether a name in a run directory is one of runstow's locks or temps."""
    is_lock = name in (holds.HOLD_FILE, holds.GATE_FILE)
    return is_lock or name.startswith((disk.TEMP_PREFIX, HELD_PREFIX))


def state_of(path: str) -> FileState | None:
    """What is at `path`, without its hash; None if nothing is."""
    status = disk.lstat(path)
    if status is None:
        return None
    state: FileState = {
        "mode": stat.S_IMODE(status.st_mode),
        "mtime_ns": status.st_mtime_ns,
        "uid": status.st_uid,
        "gid": status.st_gid,
        "type": "file",
    }
    if stat.S_ISDIR(status.st_mode):
        state["type"] = "dir"
    elif stat.S_ISLNK(status.st_mode):
        state["type"] = "link"
        state["target"] = os.readlink(path)
    elif stat.S_ISREG(status.st_mode):
        state["size"] = status.st_size
    else:
        raise InputError(f"{path} is not a regular file")
    return state


def existing_state_of(path: str) -> FileState:
    state = state_of(path)
    if state is None:
        raise BusyFileError(f"{path} changed meanwhile")
    return state


def is_at(path: str, wanted: FileState | None) -> bool:
    """Whether `path` is in that state: by its hash if the state has one, else by its mtime."""
    found = state_of(path)
    if found is None or wanted is None:
        return found is wanted
    if any(found.get(key) != wanted.get(key) for key in ("type", "size", "target")):
        return False
    if "hash" in wanted:
        return hash_file(path) == wanted["hash"]
    if "members" in wanted:
        return signature_of_members(path) == wanted["members"]
    return found["type"] != "file" or found["mtime_ns"] == wanted["mtime_ns"]


def signature_of_members(folder: str) -> str:
    """A short text that changes when a file at any depth in `folder` is written, comes or goes."""
    members = []
    todo = [""]
    while todo:
        inner = todo.pop()
        status = os.lstat(folder + inner)
        if stat.S_ISDIR(status.st_mode):
            todo += [f"{inner}/{name}" for name in os.listdir(folder + inner) if not is_own(name)]
        else:
            members.append((inner, status.st_size, status.st_mtime_ns))
    return blake3(ascii(sorted(members)).encode()).hexdigest(16)


def set_attributes(target: int | str, like: FileState) -> None:
    """Give a file the owner, mode and mtime of a state."""
    with suppress(PermissionError):  # only root gives files away
        os.chown(target, like["uid"], like["gid"])
    os.chmod(target, like["mode"])
    os.utime(target, ns=(like["mtime_ns"], like["mtime_ns"]))


def require_no_link(path: str) -> None:
    folder = os.path.dirname(path)
    if os.path.realpath(folder) != folder:
        raise InputError(f"{folder} leads through a symlink")


def require_version(path: str, checked: os.stat_result | None) -> None:
    if not is_unchanged(disk.lstat(path), checked):
        raise BusyFileError(f"{path} changed meanwhile")


def may_change_in_place(status: os.stat_result) -> bool:
    """Another hard link would change with it, and a read-only file is meant to stay as it is."""
    return status.st_nlink == 1 and bool(status.st_mode & 0o222)


def progress_of(content: Content, step: Step) -> Literal["done", "due", "overtaken"]:
    """How far a step has got. It is overtaken if someone else has changed its file."""
    path = step["path"]
    if is_at(path, step["after"]):
        return "done"
    if is_at(path, step["before"]):
        return "due"
    if step["op"] == "edit" and _is_half_edited(content, step):
        return "due"
    if step["op"] == "write" and step["moved"] and not os.path.lexists(path):
        return "due"  # the old file is in the store, and the new one not yet in its place
    return "overtaken"


def _is_half_edited(content: Content, step: Step) -> bool:
    """Whether a file has been cut, and has only a part of its new end."""
    offset = step["offset"]
    found, after = state_of(step["path"]), step["after"]
    if not (found and after and found["type"] == "file"):
        return False
    if not offset <= found["size"] <= after["size"]:
        return False
    with open_file(step["path"]) as source, content.open(step["added"]) as added:
        hasher = blake3()
        for block in source.blocks(0, offset):
            hasher.update(block)
        pairs = zip(source.blocks(offset), added.blocks(0, source.size - offset), strict=True)
        return hasher.hexdigest() == step["kept"] and all(one == other for one, other in pairs)
