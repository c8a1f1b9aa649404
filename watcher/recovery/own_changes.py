"""The marks that repairs leave on file times, so that they are not taken for a job's writes.

A repair moves the ctime of each file that it writes, and both times of that file's folder. For
each such inode, a note in the store's cache has the version that the repair left and the times
from before. A note that is lost only makes a wait start over.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypedDict

from runstow.store.repository import Cache, Repository
from runstow.store.system import disk
from runstow.store.system.versions import FileVersion


class Times(NamedTuple):
    """When a file or a folder was last changed, by each of its two timestamps."""

    mtime_ns: int
    ctime_ns: int


NEVER = Times(0, 0)


class _Note(TypedDict):
    """What a repair did to one inode's times."""

    path: str
    left: tuple[int, int, int, int]  # its FileVersion afterwards
    earlier: tuple[int, int]  # its Times before


class OwnChanges:
    """Tells file times as they would be without runstow's repairs."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._notes: Cache[_Note] = repository.cache("repaired")
        self._in_progress: dict[str, Times] = {}

    def times_of(self, path: str, status: os.stat_result) -> Times:
        earlier = self._in_progress.get(path) or self._noted(status)
        if earlier is None:
            return Times(status.st_mtime_ns, status.st_ctime_ns)
        if stat.S_ISDIR(status.st_mode):
            return earlier
        # A repair gives its files the crash's mtime, so a later one is always the job's.
        return Times(status.st_mtime_ns, earlier.ctime_ns)

    def expect(self, path: str, earlier: Times | None = None) -> Times:
        """Say that a repair is about to change `path`. Returns its times until now."""
        if earlier is None:
            status = disk.lstat(path)
            earlier = self.times_of(path, status) if status else NEVER
        return self._in_progress.setdefault(path, earlier)

    def expect_with_folders(self, paths: Iterable[str]) -> dict[str, Times]:
        """Like `expect`, for files and the folders that they are in."""
        affected = set()
        for path in paths:
            affected.add(path)
            affected.add(os.path.dirname(path))
        return {path: self.expect(path) for path in sorted(affected)}

    @contextmanager
    def noting(self) -> Iterator[None]:
        """At the end, write a note for each path that was expected to change."""
        try:
            yield
        finally:
            for path, earlier in self._in_progress.items():
                status = disk.lstat(path)
                if status and self._repository.exists():
                    note: _Note = {"path": path, "left": FileVersion.of(status), "earlier": earlier}
                    self._notes.write(note, _key_of(status))
            self._in_progress = {}

    def _noted(self, status: os.stat_result) -> Times | None:
        note = self._notes.read(_key_of(status))
        if note and tuple(note["left"]) == FileVersion.of(status):
            return Times(*note["earlier"])
        return None


def _key_of(status: os.stat_result) -> str:
    return f"{status.st_dev}-{status.st_ino}"
