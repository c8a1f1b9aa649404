"""The steps of a repair: actions made ready without changing the run, then carried out.

A step is a JSON object with the file's state `before` and `after`, where null means absent. It
can be carried out again after a crash, and `undo` reads it backwards.
"""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from blake3 import blake3

from runstow.store import disk, locks, objects
from runstow.store.batch import Batch, adopt
from runstow.store.errors import ConflictError, InputError
from runstow.store.root import Root
from runstow.store.source import FileSource, hash_file, open_file
from runstow.watcher.findings import Action, Discard, Edit, Recreate, SetAside, State, Write

Step = dict[str, Any]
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


class Preparation:
    """Writes new bytes to temps and old bytes to `batch`. The run's own files don't change."""

    def __init__(self, batch: Batch, neighbour: str, margin_bytes: int) -> None:
        self._batch, self._neighbour, self._margin = batch, neighbour, margin_bytes
        self.steps: list[Step] = []
        self.holds: set[str] = set()
        self.temps: list[str] = []
        self.details: dict[str, Any] = {}
        self.versions: dict[str, list[int] | None] = {}

    def add(self, action: Action) -> None:
        path = action.path
        require_no_link(path)
        status = disk.lstat(path)
        if not (status and stat.S_ISDIR(status.st_mode)):
            self.versions[path] = status and disk.version(status)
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
        self.steps.append({"op": op, "path": path, "before": before, "after": after, **more})

    def _set_aside(self, path: str) -> None:
        before = state_of(path)
        if before and before["type"] == "dir":
            for child in sorted(f"{path}/{name}" for name in os.listdir(path)):
                if child not in self.versions:
                    self.add(SetAside(child))
        moved = before is not None and before["type"] == "file" and self._save(path, before, True)
        self._step("remove", path, before, None, moved=moved)

    def _save(self, path: str, before: State, may_move: bool) -> bool:
        """Whether the file will be moved into the store. If not, it is copied now."""
        moved = may_move and _can_move(self._batch.root, path)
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
            _dress(sink.fd, self._attributes(before, folder) | (action.like or {}))
        after = state_of(temp, with_hash=sink.size <= _LARGE_BYTES)
        self._step("write", path, before, after, temp=temp, moved=moved)

    def _attributes(self, before: State | None, folder: str) -> State:
        """Dated to the crash: else it would look like a writer's, and restart the waits."""
        if before:
            return before | {"mtime_ns": before["mtime_ns"] + 10**9}
        like = state_of(self._neighbour) or {}
        if like.get("type") == "file":
            return like | {"mode": like["mode"] & 0o666}
        like = state_of(folder) or {}
        return like | {"mode": like["mode"] & 0o666}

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
        for path, version in self.versions.items():
            status = disk.lstat(path)
            if (status and disk.version(status)) != version:
                raise BusyFileError(f"{path} changed meanwhile")

    def drop_temps(self) -> None:
        for temp in self.temps:
            with suppress(OSError):
                os.unlink(temp)


def _upwards(folder: str) -> Iterator[str]:
    while True:
        yield folder
        folder = os.path.dirname(folder)


def _can_move(root: Root, path: str) -> bool:
    status = os.lstat(path)
    if status.st_nlink > 1 or os.geteuid() != status.st_uid:
        return False
    # Two mounts of one filesystem share st_dev. The kernel says EXDEV before it seeks the name.
    try:
        os.rename(disk.temp_beside(path), root.at("tmp/probe"))
    except OSError as error:
        return error.errno == errno.ENOENT and status.st_dev == os.stat(root.path).st_dev
    return False


def _dress(target: int | str, like: State) -> None:
    with suppress(PermissionError):  # only root gives files away
        os.chown(target, like["uid"], like["gid"])
    os.chmod(target, like["mode"])
    os.utime(target, ns=(like["mtime_ns"], like["mtime_ns"]))


def progress(root: Root, step: Step) -> str | None:
    """Whether a step is "done", or still "due"; None if someone else has changed its file."""
    path = step["path"]
    if is_at(path, step["after"]):
        return "done"
    if step["op"] == "edit":
        return "due" if is_at(path, step["before"]) or _is_half_edited(root, step) else None
    is_moved_away = step["op"] == "write" and step["moved"] and not os.path.lexists(path)
    return "due" if is_moved_away or is_at(path, step["before"]) else None


def _is_half_edited(root: Root, step: Step) -> bool:
    offset, found = step["offset"], state_of(step["path"])
    if not found or not offset <= found.get("size", -1) <= step["after"]["size"]:
        return False
    with open_file(step["path"]) as source, objects.open_blob(root, step["added"]) as added:
        hasher = blake3()
        for block in source.blocks(0, offset):
            hasher.update(block)
        pairs = zip(source.blocks(offset), added.blocks(0, source.size - offset), strict=True)
        return hasher.hexdigest() == step["kept"] and all(one == other for one, other in pairs)


def carry_out(root: Root, steps: list[Step], despite_readers: bool) -> None:
    """Each step is durable before the next, except that deletions are synced together."""
    unsynced: set[str] = set()
    for kept_in in {step["kept_in"] for step in steps if step["op"] == "discard"}:
        disk.sync_path(kept_in)
        disk.sync_path(os.path.dirname(kept_in))
    for step in steps:
        path, before, folder = step["path"], step["before"], os.path.dirname(step["path"])
        require_no_link(path)
        if step.get("moved") and os.path.lexists(path):
            _move_away(root, path, before["hash"])
        if step["op"] == "edit":
            _edit_in_place(root, step, despite_readers)
        elif step["op"] == "write":
            (disk.rename if before and not step["moved"] else disk.rename_new)(step["temp"], path)
        elif step["op"] == "recreate" and step["after"]["type"] == "link":
            os.symlink(step["after"]["target"], path)
        elif step["op"] == "recreate":
            os.mkdir(path)
        elif before and not step.get("moved"):
            (os.rmdir if before["type"] == "dir" else os.unlink)(path)
        unsynced.add(folder)
        if step["after"]:
            disk.sync_path(folder)
    for folder in filter(os.path.isdir, sorted(unsynced)):
        disk.sync_path(folder)


def dress_folders(steps: list[Step]) -> None:
    """Last, because filling a folder moves its mtime, by which trainers rotate checkpoints."""
    for step in reversed(steps):
        if step["op"] == "recreate" and step["after"]["type"] == "dir":
            _dress(step["path"], step["after"])


def _move_away(root: Root, path: str, digest: str) -> None:
    try:
        adopt(root, path, digest)
    except OSError as error:
        if error.errno != errno.EXDEV:  # as between two project quotas of one XFS
            raise
        with Batch(root) as batch, open_file(path) as source:
            batch.add_source(source, source.size)
            batch.commit()
        os.unlink(path)


def _edit_in_place(root: Root, step: Step, despite_readers: bool) -> None:
    path, after = step["path"], step["after"]
    added = objects.read_blob(root, step["added"])
    fd, status = disk.open_regular(path, os.O_RDWR)
    try:
        # While the lease is held, a writer that wakes waits in open() and appends afterwards.
        is_leased = locks.take_lease(fd, fcntl.F_WRLCK)
        if is_leased is False and not despite_readers:
            raise BusyFileError(f"another process has {path} open")
        if not step["offset"] <= os.fstat(fd).st_size <= max(step["before"]["size"], after["size"]):
            raise BusyFileError(f"{path} changed meanwhile")
        os.ftruncate(fd, at := step["offset"])
        for block in added:
            disk.write_all(fd, block, at)
            at += len(block)
        with suppress(PermissionError):
            os.utime(fd, ns=(status.st_atime_ns, after["mtime_ns"]))
        if is_leased:
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        disk.sync(fd)
    finally:
        os.close(fd)
