"""News of writes to files that exist already, such as an overwritten checkpoint.

An event for every write would cost too much, so a folder's alarm rings once, and must be set again.
"""

import os
from contextlib import suppress

from inotify_simple import INotify, flags  # type: ignore[import-untyped]

# Each takes a place in the user's inotify table, which the watches need more.
MAX_FOLDERS = 1000
_ONE_WRITE = flags.MODIFY | flags.ONESHOT | flags.ONLYDIR | flags.DONT_FOLLOW


class WriteAlarms:
    """Alarms on the folders that were written to most recently."""

    def __init__(self) -> None:
        self._inotify = INotify(nonblocking=True)
        self._folders: dict[int, str] = {}  # by watch descriptor
        self._written: dict[int, float] = {}

    def fileno(self) -> int:
        return int(self._inotify.fileno())

    def set(self, folder: str, written: float) -> None:
        """`written` is when the folder was last written to, in seconds since 1970."""
        if len(self._folders) >= MAX_FOLDERS:
            oldest = min(self._written, key=self._written.__getitem__)
            if self._written[oldest] >= written:
                return
            self._forget(oldest)
            with suppress(OSError):
                self._inotify.rm_watch(oldest)
        with suppress(OSError):  # It has gone, or the table is full.
            descriptor = self._inotify.add_watch(folder, _ONE_WRITE)
            self._folders[descriptor] = folder
            self._written[descriptor] = written

    def take(self) -> list[str]:
        """The files whose writes have rung an alarm."""
        paths = []
        for event in self._inotify.read(timeout=0):
            folder = self._forget(event.wd)
            if folder and event.name:
                paths.append(os.path.join(folder, event.name))
        return paths

    def _forget(self, descriptor: int) -> str | None:
        self._written.pop(descriptor, None)
        return self._folders.pop(descriptor, None)

    def close(self) -> None:
        self._inotify.close()
