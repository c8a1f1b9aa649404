"""Bytes that can be read at any offset: a file, a part of one, or packed content."""

import os
from collections.abc import Iterator
from contextlib import closing
from typing import BinaryIO, Protocol

from blake3 import blake3

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system import disk, progress

# A buffer of this size stays in the processor's cache.
_BUFFER_BYTES = 256 << 10


class Source(Protocol):
    """`size` bytes that can be read in any order."""

    size: int

    def read(self, offset: int, length: int) -> bytes:
        """Exactly `length` bytes, or FormatError."""

    def blocks(self, offset: int = 0, length: int | None = None) -> Iterator[bytes]:
        """The same bytes in pieces of bounded size; by default, all up to the end."""

    def close(self) -> None: ...


def check_range(source: Source, offset: int, length: int) -> None:
    """Raise FormatError unless all of the range lies inside `source`."""
    if offset < 0 or length < 0 or offset + length > source.size:
        raise FormatError(f"it ends at byte {source.size:,}, but should reach {offset + length:,}")


def read_in_blocks(source: Source, offset: int, length: int | None) -> Iterator[bytes]:
    """`Source.blocks`, for a source that has `read`."""
    end = source.size if length is None else offset + length
    for start in range(offset, end, disk.BLOCK_BYTES):
        progress.advance()
        yield source.read(start, min(disk.BLOCK_BYTES, end - start))


class FileSource:
    """A regular file as a `Source`.

    It is read with pread and never mapped, because a job may truncate its file at any moment.
    """

    def __init__(self, path: str) -> None:
        self.fd, self.status = disk.open_regular(path)
        self.size = self.status.st_size

    def read(self, offset: int, length: int) -> bytes:
        check_range(self, offset, length)
        data = os.pread(self.fd, length, offset)
        while len(data) < length:
            more = os.pread(self.fd, length - len(data), offset + len(data))
            if not more:
                raise FormatError("it shrank while it was read")
            data += more
        return data

    def blocks(self, offset: int = 0, length: int | None = None) -> Iterator[bytes]:
        return read_in_blocks(self, offset, length)

    def passing_blocks(self, length: int | None = None) -> Iterator[memoryview]:
        """Faster than `blocks`, but each is valid only until the next: the buffer is reused."""
        end = self.size if length is None else length
        buffer = memoryview(bytearray(min(end, _BUFFER_BYTES)))
        offset = 0
        while offset < end:
            progress.advance()
            read_bytes = os.preadv(self.fd, [buffer[: end - offset]], offset)
            if not read_bytes:
                raise FormatError("it shrank while it was read")
            yield buffer[:read_bytes]
            offset += read_bytes

    def close(self) -> None:
        os.close(self.fd)


def open_file(path: str) -> closing[FileSource]:
    return closing(FileSource(path))


def open_stream(path: str) -> BinaryIO:
    """A regular file as a file object, for libraries that want one."""
    fd, _ = disk.open_regular(path)
    return open(fd, "rb")


def read_small(path: str, limit_bytes: int = 64 << 20) -> bytes:
    """All of a regular file. One that is over the limit is refused unread."""
    with open_file(path) as source:
        if source.size > limit_bytes:
            raise UnsupportedError(f"{path} is over the limit of {limit_bytes >> 20} MiB")
        return source.read(0, source.size)


def digest_of(source: Source) -> str:
    """The hash of all of its bytes."""
    blocks = source.passing_blocks() if isinstance(source, FileSource) else source.blocks()
    hasher = blake3()
    for block in blocks:
        hasher.update(block)
    return hasher.hexdigest()


def hash_file(path: str) -> str:
    with open_file(path) as source:
        return digest_of(source)
