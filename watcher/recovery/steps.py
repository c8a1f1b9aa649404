"""The steps of a repair: actions made ready without changing the run.

A step is a JSON object with the file's state `before` and `after`, where null means absent. It
can be carried out again after a crash, and `undo` reads it backwards.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from blake3 import blake3

from runstow.store.core import objects
from runstow.store.core.batch import Batch
from runstow.store.errors import ConflictError, InputError
from runstow.store.repository import Content, Repository
from runstow.store.system import disk
from runstow.store.system.source import FileSource, hash_file, open_file
from runstow.store.system.versions import FileVersion
from runstow.watcher.layouts.findings import Action, Discard, Edit, Recreate, SetAside, State, Write
from runstow.watcher.layouts.folders import HELD_PREFIX

Step = dict[str, Any]
# Each file as it was when its step was decided on; None if it was absent.
Checked = dict[str, os.stat_result | None]
REPAIR_TEMP = f"{disk.TEMP_PREFIX}repair-"
# A larger file is known by size and mtime once written, and moved away rather than copied.
_LARGE_BYTES = 64 << 20
_SMALL_BYTES = 64 << 10


class BusyFileError(ConflictError):
    """The file is in use, or is no longer what was looked at."""


def state_of(path: str, with_hash: bool = False) -> State | None:
    status = disk.lstat(path)
    if status is None:
        return None
    state: State = {"mode": stat.S_IMODE(status.st_mode), "mtime_ns": status.st_mtime_ns}
    state |= {"uid": status.st_uid, "gid": status.st_gid}
    if stat.S_ISDIR(status.st_mode):
        return state | {"type": "dir"}
    if stat.S_ISLNK(status.st_mode):
        return state | {"type": "link", "target": os.readlink(path)}
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a regular file")
    state |= {"type": "file", "size": status.st_size}
    return state | {"hash": hash_file(path)} if with_hash else state


def is_at(path: str, wanted: State | None) -> bool:
    found = state_of(path)
    if found is None or wanted is None:
        return found is wanted
    if any(found.get(key) != wanted.get(key) for key in ("type", "size", "target")):
        return False
    if "hash" in wanted:
        return bool(hash_file(path) == wanted["hash"])
    return bool(found["type"] != "file" or found["mtime_ns"] == wanted["mtime_ns"])


def require_no_link(path: str) -> None:
    if os.path.realpath(folder := os.path.dirname(path)) != folder:
        raise InputError(f"{folder} leads through a symlink")


def may_change_in_place(status: os.stat_result) -> bool:
    """Another hard link would change with it, and a read-only file is meant to stay as it is."""
    return status.st_nlink == 1 and bool(status.st_mode & 0o222)


def require_version(path: str, checked: os.stat_result | None) -> None:
    if not is_same_version(disk.lstat(path), checked):
        raise BusyFileError(f"{path} changed meanwhile")


def is_same_version(found: os.stat_result | None, checked: os.stat_result | None) -> bool:
    if found is None or checked is None:
        return found is checked
    if stat.S_ISDIR(checked.st_mode):
        return os.path.samestat(found, checked)
    if checked.st_nlink > 1:  # setting another of its names aside moves its ctime
        return is_same_but_renamed(found, checked)
    return FileVersion.of(found) == FileVersion.of(checked)


def is_same_but_renamed(found: os.stat_result, checked: os.stat_result) -> bool:
    """Like `is_same_version`, without the ctime, which a rename moves."""
    return FileVersion.of(found)[:3] == FileVersion.of(checked)[:3]


class Preparation:
    """Writes new bytes to temps and old bytes to `batch`. The run's own files don't change."""

    def __init__(self, batch: Batch, neighbours: list[str], margin_bytes: int) -> None:
        self._batch, self._neighbours, self._margin = batch, neighbours, margin_bytes
        self.steps: list[Step] = []
        self.holds: set[str] = set()
        self.temps: list[str] = []
        self.details: dict[str, Any] = {}
        self.checked: Checked = {}

    def add(self, action: Action) -> None:
        path = action.path
        require_no_link(path)
        status = disk.lstat(path)
        self.checked[path] = status
        if isinstance(action, Edit) and status and not may_change_in_place(status):
            action = _as_replacement(action)
        match action:
            case SetAside():
                self._set_aside(path)
            case Discard():
                self._step("discard", path, state_of(path), None, kept_in=action.kept_in)
            case Write():
                self._write(action)
            case Edit():
                self._edit(action)
            case Recreate():
                self._step("recreate", path, None, action.like)

    def _step(
        self, op: str, path: str, before: State | None, after: State | None, **more: Any
    ) -> None:
        step = {"op": op, "path": path, "before": before, "after": after, **more}
        if before and before["type"] != "dir" and op != "edit":
            step["held"] = f"{os.path.dirname(path)}/{HELD_PREFIX}{disk.random_id()}"
        self.steps.append(step)

    def _set_aside(self, path: str) -> None:
        before = state_of(path)
        if before and before["type"] == "dir":
            for child in sorted(f"{path}/{name}" for name in os.listdir(path)):
                if child not in self.checked:
                    self.add(SetAside(child))
        moved = before is not None and before["type"] == "file" and self._save(path, before, True)
        self._step("remove", path, before, None, moved=moved)

    def _save(self, path: str, before: State, may_move: bool) -> bool:
        """Whether the file will be moved into the store. If not, it is copied now."""
        moved = may_move and Content(self._batch.root).can_adopt(path)
        with open_file(path) as source:
            before["hash"] = hash_file(path) if moved else self._copy(source)
        self.holds.add(before["hash"])
        return moved

    def _copy(self, source: FileSource) -> str:
        return self._batch.add_source(source, source.size).hash

    def _write(self, action: Write) -> None:
        path, before = action.path, state_of(action.path)
        if before and before["type"] != "file":
            raise InputError(f"{path} is not a regular file")
        moved = before is not None and self._save(path, before, before["size"] > _LARGE_BYTES)
        # An undo may bring back the file's folder only after this.
        folder = next(f for f in _upwards(os.path.dirname(path)) if os.path.isdir(f))
        if action.size_bytes > _SMALL_BYTES:
            disk.require_space(folder, action.size_bytes, self._margin)
        self.temps.append(temp := f"{folder}/{REPAIR_TEMP}{disk.random_id()}")
        with disk.new_file(temp, 0o600) as sink:
            self.details |= action.produce(sink) or {}
            set_attributes(sink.fd, self._attributes(before, folder) | (action.like or {}))
        after = state_of(temp, with_hash=sink.size <= _LARGE_BYTES)
        self._step("write", path, before, after, temp=temp, moved=moved)

    def _attributes(self, before: State | None, folder: str) -> State:
        """Keep the crash's mtime, so that liveness doesn't mistake this repair for the job."""
        if before:
            return before | {"mtime_ns": before["mtime_ns"] + 10**9}
        states = filter(None, map(state_of, self._neighbours))
        models = [state for state in states if state["type"] == "file"]
        if not models:
            models = [state_of(folder) or {}]
        # A job's temps are private whatever its umask, so the most open mode is the one it means.
        mode = 0
        for model in models:
            mode |= model["mode"] & 0o666
        newest = max(models, key=lambda model: model["mtime_ns"])
        return newest | {"mode": mode}

    def _edit(self, action: Edit) -> None:
        before = state_of(action.path, with_hash=True) or {}
        with open_file(action.path) as source:
            hasher = blake3()
            for block in source.blocks(0, action.offset):
                hasher.update(block)
            kept = hasher.hexdigest()
            cut = self._batch.add_stream(source.blocks(action.offset))
        added = self._batch.add_stream(action.blocks())
        for block in action.blocks():
            hasher.update(block)
        after = before | {"size": action.offset + added.size, "hash": hasher.hexdigest()}
        self.holds |= {cut.hash, added.hash}
        tails = {"offset": action.offset, "kept": kept, "cut": cut.hash, "added": added.hash}
        self._step("edit", action.path, before, after, **tails)

    def require_unchanged(self) -> None:
        for path, status in self.checked.items():
            require_version(path, status)

    def drop_temps(self) -> None:
        for temp in self.temps:
            with suppress(OSError):
                os.unlink(temp)


def _as_replacement(edit: Edit) -> Write:
    def produce(sink: disk.Sink) -> None:
        with open_file(edit.path) as source:
            sink.write_each(source.blocks(0, edit.offset))
        sink.write_each(edit.blocks())

    return Write(edit.path, produce, edit.offset)


def _upwards(folder: str) -> Iterator[str]:
    while True:
        yield folder
        folder = os.path.dirname(folder)


def set_attributes(target: int | str, like: State) -> None:
    with suppress(PermissionError):  # only root gives files away
        os.chown(target, like["uid"], like["gid"])
    os.chmod(target, like["mode"])
    os.utime(target, ns=(like["mtime_ns"], like["mtime_ns"]))


def progress(root: Repository, step: Step) -> str | None:
    """Whether a step is "done", or still "due"; None if someone else has changed its file."""
    path = step["path"]
    if is_at(path, step["after"]):
        return "done"
    if step["op"] == "edit":
        return "due" if is_at(path, step["before"]) or _is_half_edited(root, step) else None
    is_moved_away = step["op"] == "write" and step["moved"] and not os.path.lexists(path)
    return "due" if is_moved_away or is_at(path, step["before"]) else None


def _is_half_edited(root: Repository, step: Step) -> bool:
    offset, found = step["offset"], state_of(step["path"])
    if not found or not offset <= found.get("size", -1) <= step["after"]["size"]:
        return False
    with open_file(step["path"]) as source, objects.open_blob(root, step["added"]) as added:
        hasher = blake3()
        for block in source.blocks(0, offset):
            hasher.update(block)
        pairs = zip(source.blocks(offset), added.blocks(0, source.size - offset), strict=True)
        return hasher.hexdigest() == step["kept"] and all(one == other for one, other in pairs)
