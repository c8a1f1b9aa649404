"""Files of checksummed JSON lines: ref logs and the repair journal."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from blake3 import blake3

from runstow.store.core import checksums
from runstow.store.core.checksums import MAX_LINE_BYTES, Record
from runstow.store.core.root import Root
from runstow.store.system import disk, locks, progress


class BadLine(NamedTuple):
    path: str
    offset: int  # or, for an entry that is missing altogether, the negative of its number
    sum: str

    def __str__(self) -> str:
        if self.offset < 0:
            return f"{self.path} lacks its entry {-self.offset:,}"
        return f"{self.path} has a damaged line at byte {self.offset:,}"


def _lines_backward(fd: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Offsets and lines, last first. The first is what follows the last newline, even nothing."""
    rest, step = b"", 4096
    while end:
        start = max(0, end - step)
        block = os.pread(fd, end - start, start)
        lines = block.split(b"\n")
        position = start + len(block)
        for line in reversed(lines[1:]):
            position -= len(line) + 1
            yield position + 1, line + rest
            rest = b""
        rest = (lines[0] + rest)[:MAX_LINE_BYTES]  # a longer line is damaged either way
        end, step = start, min(step * 4, 4 << 20)
        progress.advance()
    yield 0, rest


def _is_torn(tail: bytes) -> bool:
    """A torn tail stops short of its sum. One that has it is whole, or else is damage."""
    at = tail.rfind(b',"sum":"')
    found, wanted = tail[max(at, 0) :].rstrip(b"\0"), checksums.ending_for(tail[:at])
    is_the_sum = at >= 0 and found[:16] == wanted[:16]  # and not some meta value of that name
    return not is_the_sum or (wanted.startswith(found) and found != wanted)


def _read(fd: int, path: str) -> Iterator[tuple[int, Record | BadLine]]:
    is_tail = True
    for offset, line in _lines_backward(fd, os.fstat(fd).st_size):
        if is_tail:
            is_tail, line = False, b"" if _is_torn(line) else line.rstrip(b"\0")
        if line.strip():
            yield (
                offset,
                checksums.decode(line) or BadLine(path, offset, blake3(line).hexdigest(16)),
            )


def backward(path: str) -> Iterator[tuple[int, Record | BadLine]]:
    """A file's records with their offsets, newest first. A missing file has none."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return
    try:
        before = os.fstat(fd).st_ctime_ns
        found = _read(fd, path)
        first = next(found, None)
        if first and isinstance(first[1], BadLine) and os.fstat(fd).st_ctime_ns != before:
            # A writer replaced a torn tail between two of our reads.
            found = _read(fd, path)
            first = next(found, None)
        if first:
            yield first
            yield from found
    finally:
        os.close(fd)


class Appender:
    def __init__(self, root: Root, path: str, fd: int) -> None:
        self._root, self._path, self._fd = root, path, fd

    def append(self, *records: Record) -> None:
        """Add the records durably. On an error, none is added."""
        self.append_lines(b"".join(map(checksums.encode, records)))

    def append_lines(self, data: bytes) -> None:
        fd = self._fd
        end, tail = next(_lines_backward(fd, os.fstat(fd).st_size))
        if not end:
            self._root.sync_upwards(os.path.dirname(self._path))
        if tail and not _is_torn(tail):
            end, data = end + len(tail.rstrip(b"\0")), b"\n" + data
        try:
            if tail:
                os.ftruncate(fd, end)
            disk.write_all(fd, data, end)
            disk.sync(fd)
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(fd, end)
            error.filename = self._path
            raise

    def sync(self) -> None:
        """For a caller that relies on a record whose writer may have died before its fsync."""
        disk.sync(self._fd)


@contextmanager
def appending(root: Root, path: str) -> Iterator[Appender]:
    """Lock the file against other writers, creating it if need be."""
    root.make_dirs(os.path.dirname(path))
    with locks.lock_file(path, root.log_mode, path) as fd:
        yield Appender(root, path, fd)
