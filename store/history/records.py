"""Files of checksummed JSON lines: ref logs and the repair journal."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from blake3 import blake3

from runstow.store.core import checksums
from runstow.store.core.checksums import MAX_LINE_BYTES, Record
from runstow.store.core.root import Root
from runstow.store.history import recent
from runstow.store.system import disk, locks, progress
from runstow.store.system.clock import Clock

_FIRST_READ_BYTES = 4096
_MAX_READ_BYTES = 4 << 20
_SUM_FIELD = b',"sum":"'
# The field's name and eight digits: enough to tell the checksum from a meta value called "sum".
_TELLING_BYTES = len(_SUM_FIELD) + 8


class BadLine(NamedTuple):
    """A line of a log that is damaged, or that is gone without a trace."""

    path: str
    sum: str  # what a `void` record calls it
    offset: int | None = None  # where a damaged line starts
    missing_entry: int | None = None  # the number of an entry that is gone

    @classmethod
    def gap(cls, path: str, number: int) -> "BadLine":
        return cls(path, f"gap at {number}", missing_entry=number)

    def __str__(self) -> str:
        if self.missing_entry is not None:
            return f"{self.path} lacks its entry {self.missing_entry:,}"
        return f"{self.path} has a damaged line at byte {self.offset:,}"


def stamp(moment: datetime) -> str:
    """A time as records write it. Such texts sort in the order of their times."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def now(clock: Clock, after: str = "") -> str:
    """The time for a new record. It is later than `after`, even if the clock was set back."""
    moment = datetime.fromtimestamp(clock.now(), UTC)
    if after:
        moment = max(moment, datetime.fromisoformat(after) + timedelta(microseconds=1))
    return stamp(moment)


def _lines_backward(fd: int) -> Iterator[tuple[int, bytes]]:
    """Offsets and lines, last first. The first is what follows the last newline, even nothing."""
    end = os.fstat(fd).st_size
    read_bytes = _FIRST_READ_BYTES
    carried = b""  # the end of a line that starts in an earlier block
    while end:
        start = max(0, end - read_bytes)
        block = os.pread(fd, end - start, start)
        before_first_newline, *lines = block.split(b"\n")
        position = start + len(block)
        for line in reversed(lines):
            position -= len(line) + 1
            yield position + 1, line + carried
            carried = b""
        # A longer line is damaged either way, so the rest of it need not be kept.
        carried = (before_first_newline + carried)[:MAX_LINE_BYTES]
        end = start
        read_bytes = min(read_bytes * 4, _MAX_READ_BYTES)
        progress.advance()
    yield 0, carried


def _is_torn(tail: bytes) -> bool:
    """Whether a last line stops short of its checksum. One that has it is whole, or damaged."""
    start = tail.rfind(_SUM_FIELD)
    if start < 0:
        return True
    found = tail[start:].rstrip(b"\0")
    wanted = checksums.ending_for(tail[:start])
    if found[:_TELLING_BYTES] != wanted[:_TELLING_BYTES]:
        return True
    return found != wanted and wanted.startswith(found)


def _read(fd: int, path: str) -> Iterator[tuple[int, Record | BadLine]]:
    is_tail = True
    for offset, line in _lines_backward(fd):
        if is_tail:
            is_tail = False
            if _is_torn(line):
                continue
            line = line.rstrip(b"\0")
        if not line.strip():
            continue
        record = checksums.decode(line)
        if record:
            yield offset, record
        else:
            yield offset, BadLine(path, blake3(line).hexdigest(16), offset)


def backward(path: str) -> Iterator[tuple[int, Record | BadLine]]:
    """A file's records with their offsets, newest first. A missing file has none."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return
    try:
        ctime_ns = os.fstat(fd).st_ctime_ns
        items = _read(fd, path)
        first = next(items, None)
        if first is None:
            return
        _, newest = first
        if isinstance(newest, BadLine) and os.fstat(fd).st_ctime_ns != ctime_ns:
            # A writer replaced a torn tail between two of our reads.
            items = _read(fd, path)
        else:
            yield first
        yield from items
    finally:
        os.close(fd)


class Appender:
    """A log that is open for writing, and locked against other writers."""

    def __init__(self, root: Root, path: str, fd: int, *, sync: bool) -> None:
        self._root = root
        self._path = path
        self._fd = fd
        self._must_sync = sync

    def append(self, *records: Record) -> None:
        """Add the records durably. On an error, none is added."""
        self.append_lines(b"".join(map(checksums.encode, records)))

    def append_lines(self, data: bytes) -> None:
        """Like `append`, for records that are already encoded. They replace a torn tail."""
        fd = self._fd
        end, tail = next(_lines_backward(fd))
        if self._must_sync and not end:
            # The file is new, so its name must be durable before its first record is.
            self._root.sync_upwards(os.path.dirname(self._path))
        if tail and not _is_torn(tail):
            # The last line lacks only its newline, so it stays.
            end += len(tail.rstrip(b"\0"))
            data = b"\n" + data
        try:
            if tail:
                os.ftruncate(fd, end)
            disk.write_all(fd, data, end)
            self.sync()
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(fd, end)
            error.filename = self._path
            raise

    def sync(self) -> None:
        """Sync the log, for a caller that relies on a record whose writer may have died first."""
        if self._must_sync:
            disk.sync(self._fd)


@contextmanager
def syncing_together(root: Root, paths: Collection[str]) -> Iterator[None]:
    """Do the syncs for a block that appends to these logs without any, and with far fewer."""
    folders = set(map(os.path.dirname, paths))
    for folder in folders:
        root.make_dirs(folder)
    for path in paths:
        os.close(disk.open_or_create(path, root.log_mode))
        progress.advance()
    # As for one file, each name must be durable before the first record under it is written.
    for folder in folders:
        root.sync_upwards(folder)
    with disk.opened(root.at("refs")) as anchor:
        try:
            yield
        finally:
            disk.sync_many(paths, anchor)


@contextmanager
def appending(root: Root, path: str, *, sync: bool = True) -> Iterator[Appender]:
    """Lock the file against other writers, creating it if need be.

    Only a caller within `syncing_together` may turn `sync` off.
    """
    root.make_dirs(os.path.dirname(path))
    with locks.lock_file(path, root.log_mode, path) as fd:
        yield Appender(root, path, fd, sync=sync)
    recent.note(root, path)
