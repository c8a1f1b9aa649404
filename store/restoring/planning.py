"""How a directory differs from the listing that it is to have. Nothing here changes it."""

import os
import stat
from dataclasses import dataclass, field

from runstow.store.core import file_notes
from runstow.store.core.file_notes import Notes
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.history import checkpoint_names
from runstow.store.history.snapshots import Listing
from runstow.store.system import disk, progress
from runstow.store.system.source import hash_file


class Directory:
    """Compares the files in `top` with stored ones. A file is read once at most."""

    def __init__(self, root: Root, top: str) -> None:
        self.top = top
        self._root = root
        self._notes: dict[str, Notes] = {}
        self._hashes: dict[str, str] = {}

    def at(self, path: str) -> str:
        return os.path.join(self.top, path) if path else self.top

    def has(self, path: str, node: Node) -> bool:
        """Whether `path` is that file or symlink, or for a tree, any folder."""
        status = disk.lstat(self.at(path))
        if status is None:
            return False
        if node.type == "tree":
            return stat.S_ISDIR(status.st_mode)
        if node.type == "link":
            return stat.S_ISLNK(status.st_mode) and os.readlink(self.at(path)) == node.target
        if not stat.S_ISREG(status.st_mode) or status.st_size != node.size:
            return False
        if path not in self._hashes:
            self._hashes[path] = self._noted_hash(path, status) or hash_file(self.at(path))
        return self._hashes[path] == node.hash

    def _noted_hash(self, path: str, status: os.stat_result) -> str | None:
        folder, name = os.path.split(self.at(path))
        if folder not in self._notes:
            self._notes[folder] = file_notes.read(self._root, folder)
        note = self._notes[folder].get(name)
        return note.hash if note and note.describes(status) else None


@dataclass
class Plan:
    """Relative paths, each folder before what is in it."""

    to_write: list[str] = field(default_factory=list)
    # Those of `to_write` whose folder exists. The rest move into place inside these.
    to_move: list[str] = field(default_factory=list)
    in_the_way: list[str] = field(default_factory=list)  # those of `to_move` that exist
    same: list[str] = field(default_factory=list)


def plan(directory: Directory, listing: Listing) -> Plan:
    """It never looks through a symlink: below one, everything is yet to be written."""
    result = Plan()
    new_folders = set()
    for path in sorted(filter(None, listing)):
        progress.advance()
        node = listing[path].node
        is_in_new_folder = os.path.dirname(path) in new_folders
        if not is_in_new_folder and directory.has(path, node):
            result.same.append(path)
            continue
        result.to_write.append(path)
        if node.type == "tree":
            new_folders.add(path)
        if not is_in_new_folder:
            result.to_move.append(path)
            if os.path.lexists(directory.at(path)):
                result.in_the_way.append(path)
    return result


def later_checkpoints(directory: Directory, listing: Listing) -> list[str]:
    """What the directory has beside the listing's checkpoints, with a higher step than theirs."""
    last_steps: dict[str, int] = {}
    for path in listing:
        folder, name = os.path.split(path)
        step = _step_of(name, os.path.basename(directory.at(folder)))
        if step is not None:
            last_steps[folder] = max(step, last_steps.get(folder, step))
    found = []
    for folder, last_step in last_steps.items():
        real_folder = directory.at(folder)
        for name in disk.list_names(real_folder):
            step = _step_of(name, os.path.basename(real_folder))
            if step is not None and step > last_step:
                found.append(os.path.join(folder, name))
    return sorted(found)


def _step_of(name: str, folder_name: str) -> int | None:
    if checkpoint_names.is_checkpoint_file(name):
        return checkpoint_names.step_in(name)
    return checkpoint_names.step_of_folder(name, folder_name, ())
