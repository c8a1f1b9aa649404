"""Turning actions into steps, without changing any of the run's files yet."""

import os
from contextlib import suppress
from typing import Any

from blake3 import blake3

from runstow.store.core.batch import Batch
from runstow.store.errors import InputError
from runstow.store.history.journal import FileState, Step
from runstow.store.repairs import file_states
from runstow.store.repairs.actions import Action, Discard, Edit, Install, Recreate, SetAside, Write
from runstow.store.repairs.content import Content
from runstow.store.repairs.file_states import (
    HELD_PREFIX,
    REPAIR_TEMP,
    Checked,
    existing_state_of,
    state_of,
)
from runstow.store.system import disk
from runstow.store.system.paths import upwards
from runstow.store.system.source import hash_file, open_file

# A larger file is known by size and mtime once written, and moved away rather than copied.
_LARGE_BYTES = 64 << 20
# A smaller write is tried whatever the free space, if need be from the store's reserve.
SMALL_BYTES = 64 << 10


class Preparation:
    """Writes new bytes to temps, and old bytes to `batch`.

    A new file gets the owner and the mode of its `neighbours`.
    """

    def __init__(
        self, content: Content, batch: Batch, neighbours: list[str], margin_bytes: int
    ) -> None:
        self._content = content
        self._batch = batch
        self._neighbours = neighbours
        self._margin_bytes = margin_bytes
        self._temps: list[str] = []
        self.steps: list[Step] = []
        self.holds: set[str] = set()  # the blobs that an undo needs
        self.details: dict[str, Any] = {}
        self.checked: Checked = {}

    def add(self, action: Action) -> None:
        path = action.path
        file_states.require_no_link(path)
        status = disk.lstat(path)
        self.checked[path] = status
        if isinstance(action, Edit) and status and not file_states.may_change_in_place(status):
            action = _as_replacement(action)
        match action:
            case SetAside():
                step = self._setting_aside(path)
            case Discard():
                step = {"op": "discard", "path": path, "before": state_of(path), "after": None}
                step["kept_in"] = action.kept_in
            case Write():
                step = self._writing(action)
            case Edit():
                step = self._editing(action)
            case Install():
                step = self._installing(action)
            case Recreate() if status and action.like["type"] == "link":
                step = self._installing(Install(path, self._link_temp(action)))
            case Recreate():
                step = {"op": "recreate", "path": path, "before": None, "after": action.like}
        before = step["before"]
        if before and before["type"] != "dir" and step["op"] != "edit":
            step["held"] = f"{os.path.dirname(path)}/{HELD_PREFIX}{disk.random_id()}"
        self.steps.append(step)

    def require_unchanged(self) -> None:
        for path, status in self.checked.items():
            file_states.require_version(path, status)

    def drop_temps(self) -> None:
        for temp in self._temps:
            with suppress(OSError):
                os.unlink(temp)

    def _setting_aside(self, path: str) -> Step:
        """A folder's step comes after those of all that is in it."""
        before = state_of(path)
        step: Step = {"op": "remove", "path": path, "before": before, "after": None, "moved": False}
        if before and before["type"] == "dir":
            for name in sorted(os.listdir(path)):
                if f"{path}/{name}" not in self.checked:
                    self.add(SetAside(f"{path}/{name}"))
        elif before and before["type"] == "file":
            step["moved"] = self._content.can_adopt(path)
            self._keep_old_bytes(path, before, will_move=step["moved"])
        return step

    def _keep_old_bytes(self, path: str, before: FileState, *, will_move: bool) -> None:
        """Copy a file into the store now, unless its step will move it there."""
        if will_move:
            before["hash"] = hash_file(path)
        else:
            with open_file(path) as source:
                before["hash"] = self._batch.add_source(source, source.size).hash
        self.holds.add(before["hash"])

    def _writing(self, action: Write) -> Step:
        # Only an undo, which says what the file was like, puts one in a symlink's place.
        if os.path.islink(action.path) and action.like is None:
            raise InputError(f"{action.path} is not a regular file")
        before, will_move = self._keep_replaced(action.path)
        temp = self._write_temp(action, before)
        after = existing_state_of(temp)
        if after["size"] <= _LARGE_BYTES:
            after["hash"] = hash_file(temp)
        step: Step = {"op": "write", "path": action.path, "before": before, "after": after}
        step["temp"] = temp
        step["moved"] = will_move
        return step

    def _installing(self, action: Install) -> Step:
        before, will_move = self._keep_replaced(action.path)
        after = existing_state_of(action.temp)
        if after["type"] == "file":
            after["hash"] = action.hash
        elif after["type"] == "dir":
            after["members"] = file_states.signature_of_members(action.temp)
        step: Step = {"op": "write", "path": action.path, "before": before, "after": after}
        step["temp"] = action.temp
        step["moved"] = will_move
        return step

    def _keep_replaced(self, path: str) -> tuple[FileState | None, bool]:
        """What is at `path`, and whether its step will move it into the store."""
        before = state_of(path)
        if before is None or before["type"] == "link":
            return before, False
        if before["type"] != "file":
            raise InputError(f"{path} is not a regular file")
        will_move = before["size"] > _LARGE_BYTES and self._content.can_adopt(path)
        self._keep_old_bytes(path, before, will_move=will_move)
        return before, will_move

    def _link_temp(self, action: Recreate) -> str:
        temp = f"{os.path.dirname(action.path)}/{REPAIR_TEMP}{disk.random_id()}"
        self._temps.append(temp)
        os.symlink(action.like["target"], temp)
        return temp

    def _write_temp(self, action: Write, before: FileState | None) -> str:
        # An undo may bring back the file's own folder only after this.
        folder = next(filter(os.path.isdir, upwards(os.path.dirname(action.path))))
        if action.size_bytes > SMALL_BYTES:
            disk.require_space(folder, action.size_bytes, self._margin_bytes)
        temp = f"{folder}/{REPAIR_TEMP}{disk.random_id()}"
        self._temps.append(temp)
        with disk.new_file(temp, 0o600) as sink:
            self.details.update(action.produce(sink) or {})
            file_states.set_attributes(sink.fd, action.like or self._attributes(before, folder))
        return temp

    def _attributes(self, before: FileState | None, folder: str) -> FileState:
        """Keep the crash's mtime, so that liveness doesn't mistake this repair for the job."""
        if before:
            attributes = before.copy()
            attributes["mtime_ns"] += 10**9  # a replaced file must not look unchanged
            return attributes
        states = filter(None, map(state_of, self._neighbours))
        examples = [state for state in states if state["type"] == "file"]
        if not examples:
            examples = [existing_state_of(folder)]
        attributes = max(examples, key=lambda example: example["mtime_ns"]).copy()
        # A job's temps are private whatever its umask, so the most open mode is the one it means.
        attributes["mode"] = 0
        for example in examples:
            attributes["mode"] |= example["mode"] & 0o666
        return attributes

    def _editing(self, action: Edit) -> Step:
        before = existing_state_of(action.path)
        before["hash"] = hash_file(action.path)
        hasher = blake3()
        with open_file(action.path) as source:
            for block in source.blocks(0, action.offset):
                hasher.update(block)
            kept = hasher.hexdigest()
            cut = self._batch.add_stream(source.blocks(action.offset))
        added = self._batch.add_stream(action.blocks())
        for block in action.blocks():
            hasher.update(block)
        after = before.copy()
        after["size"] = action.offset + added.size
        after["hash"] = hasher.hexdigest()
        self.holds.update([cut.hash, added.hash])
        return {
            "op": "edit",
            "path": action.path,
            "before": before,
            "after": after,
            "offset": action.offset,
            "kept": kept,
            "cut": cut.hash,
            "added": added.hash,
        }


def _as_replacement(edit: Edit) -> Write:
    def produce(sink: disk.Sink) -> None:
        with open_file(edit.path) as source:
            sink.write_each(source.blocks(0, edit.offset))
        sink.write_each(edit.blocks())

    return Write(edit.path, produce, edit.offset)
