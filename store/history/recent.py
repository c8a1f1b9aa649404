"""cache/recent: the refs that have just got records, so that a pusher need not look at all logs.

It is only a hint. A killed writer, a full disk and version 0.1 add nothing to it, so its reader
also compares `listing.versions` from time to time. Nothing is written until a reader has made it.
"""

import os
from contextlib import suppress

from runstow.store.core.root import Root
from runstow.store.errors import RunstowError
from runstow.store.history import listing
from runstow.store.system import disk

_FILE = "cache/recent"
_MAX_BYTES = 1 << 20


def note(root: Root, log_path: str) -> None:
    """Say that a log was appended to. It is no error if this fails."""
    escaped = listing.escaped_name_of(root, log_path)
    if escaped is None:
        return
    path = root.at(_FILE)
    flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(OSError), disk.opened(path, flags) as fd:
        os.write(fd, os.fsencode(escaped) + b"\n")
        if os.fstat(fd).st_size > _MAX_BYTES:
            os.unlink(path)  # Its readers, if there still are any, make a new one.


class Reader:
    """One reader's place in the file."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._path = root.at(_FILE)
        # The file's first line is random, which tells it from the one before.
        self._first_line = b""
        self._offset = 0

    def take(self) -> set[str] | None:
        """The escaped names that were noted since the last call, or None if that isn't known."""
        try:
            return self._read_on()
        except (OSError, RunstowError):
            self._first_line = b""
            return None

    def _read_on(self) -> set[str] | None:
        if not os.path.exists(self._path):
            self._root.make_dirs(os.path.dirname(self._path))
            with disk.replacing(self._path, self._root.log_mode, sync=False) as sink:
                sink.write(disk.random_id().encode() + b"\n")
        with open(self._path, "rb") as file:
            first_line = file.readline()
            if not first_line or first_line != self._first_line:
                self._first_line = first_line
                self._offset = file.seek(0, os.SEEK_END)
                return None
            file.seek(self._offset)
            *lines, unfinished = file.read().split(b"\n")
            self._offset = file.tell() - len(unfinished)
        names = set(map(os.fsdecode, lines))
        return names if all(map(_is_inside_refs, names)) else None


def _is_inside_refs(escaped: str) -> bool:
    """A power cut may leave zeros in the file, which is never synced."""
    return "\0" not in escaped and {"", ".", ".."}.isdisjoint(escaped.split("/"))
