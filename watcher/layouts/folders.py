"""One listing of a directory, taken once and shared by all that look at it."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from runstow.store.errors import InputError
from runstow.store.repairs.file_states import is_own as is_own
from runstow.store.system import disk, progress
from runstow.store.system.versions import FileVersion

MAX_DEPTH = 100


class Folder:
    """A directory as it was listed. Its subfolders are listed when they are first asked for.

    `files` has the regular files and `dirs` the subfolders, by name. Symlinks and special files
    are in `others`, and are never followed or opened.
    """

    def __init__(self, path: str, skip: Callable[[str], bool], depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise InputError(f"it is nested past the limit of {MAX_DEPTH} levels")
        self.path = path
        self.name = os.path.basename(path)
        self.files: dict[str, os.stat_result] = {}
        self.others: dict[str, os.stat_result] = {}
        self.dirs: set[str] = set()
        self.own_temps: list[str] = []
        self.skipped: list[str] = []
        self._skip = skip
        self._depth = depth
        self._subfolders: dict[str, Folder] = {}
        progress.advance()
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as entries:
            for entry in entries:
                self._add(entry)

    def _add(self, entry: os.DirEntry[str]) -> None:
        if is_own(entry.name):
            if entry.name.startswith(disk.TEMP_PREFIX):
                self.own_temps.append(entry.path)
            return
        if self._skip(entry.path):
            self.skipped.append(entry.path)
            return
        if entry.is_dir(follow_symlinks=False):
            self.dirs.add(entry.name)
            return
        try:
            status = entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            return
        if stat.S_ISREG(status.st_mode):
            self.files[entry.name] = status
        else:
            self.others[entry.name] = status

    def at(self, name: str) -> str:
        return os.path.join(self.path, name)

    def sub(self, name: str) -> "Folder":
        if name not in self._subfolders:
            self._subfolders[name] = Folder(self.at(name), self._skip, self._depth + 1)
        return self._subfolders[name]

    def peek(self, name: str) -> dict[str, os.stat_result]:
        """The files of a subfolder that may be absent, or closed to us."""
        if name not in self.dirs:
            return {}
        try:
            return self.sub(name).files
        except (PermissionError, InputError):
            return {}

    def release(self, name: str) -> "Folder":
        """Like `sub`, but not kept, so that a scan holds one branch at a time."""
        self.sub(name)
        return self._subfolders.pop(name)

    def again(self) -> "Folder":
        """A new listing of the same directory."""
        return Folder(self.path, self._skip, self._depth)

    def has_changed(self) -> bool:
        """Whether a name has come or gone, or a file was written, since it was listed."""
        now = self.again()
        return now.dirs != self.dirs or now._versions() != self._versions()

    def _versions(self) -> dict[str, FileVersion]:
        return {name: FileVersion.of(status) for name, status in (self.files | self.others).items()}

    def descend(self) -> Iterator["Folder"]:
        """This folder and every one below it."""
        yield self
        for name in sorted(self.dirs):
            yield from self.sub(name).descend()

    def walk(self) -> Iterator[tuple[str, os.stat_result]]:
        """Every regular file here and below, by its path."""
        for folder in self.descend():
            for name, status in folder.files.items():
                yield f"{folder.path}/{name}", status
