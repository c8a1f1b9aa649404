"""Reading zip containers: finding their members as byte ranges, and checking them.

zipfile parses the directory. This module adds what it lacks: reading from any Source, the offset
of a member's bytes, limits on what a file may claim, and notice of the data around a zip.
"""

import io
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from zlib_ng.zlib_ng import crc32

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system.source import Source, check_range, read_in_blocks
from runstow.store.tensors.formats.tensor import Extra

MAX_DIRECTORY_BYTES = 32 << 20
MAX_EXPANSION = 1100  # Deflate can do no better than 1032 to 1.

# The records of a zip, as PKWARE's APPNOTE.TXT lays them out.
LOCAL_MAGIC = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<4s5H3I2H")
ZIP64_END_MAGIC = b"PK\x06\x06"
ZIP64_END = struct.Struct("<4sQ2H2I4Q")
ZIP64_LOCATOR_MAGIC = b"PK\x06\x07"
ZIP64_LOCATOR = struct.Struct("<4sIQI")
END_MAGIC = b"PK\x05\x06"
END = struct.Struct("<4s4H2IH")

_MAX_COMMENT_BYTES = 1 << 16
_ENCRYPTED_FLAG = 1
_READ_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class NotOneZipError(UnsupportedError):
    """The file ends in a zip, but that zip is only a part of it."""


def refuse_joined(source: Source) -> None:
    """Raise if the file is several of torch's zips, laid end to end.

    zipfile would read only the last of them or, in some releases, call the file corrupt.
    """
    start = start_of_torch_zip(source, source.size)
    if start is not None and _follows_a_zip(source, start):
        raise NotOneZipError(
            "it is several zips laid end to end, like a .distcp shard of"
            " torch.distributed.checkpoint"
        )


def start_of_torch_zip(source: Source, end: int) -> int | None:
    """Where the zip that ends at `end` begins, if it has the zip64 records that torch writes."""
    locator_offset = end - END.size - ZIP64_LOCATOR.size
    if locator_offset < 0:
        return None
    locator = source.read(locator_offset, ZIP64_LOCATOR.size)
    # The locator's offset of the zip64 end record counts from the start of its own zip.
    magic, _, relative_offset, _ = ZIP64_LOCATOR.unpack(locator)
    start: int = locator_offset - ZIP64_END.size - relative_offset
    return start if magic == ZIP64_LOCATOR_MAGIC and start >= 0 else None


def _follows_a_zip(source: Source, offset: int) -> bool:
    """Whether one zip ends at `offset`, and another begins there."""
    if not END.size <= offset <= source.size - len(LOCAL_MAGIC):
        return False
    boundary = source.read(offset - END.size, END.size + len(LOCAL_MAGIC))
    return boundary.startswith(END_MAGIC) and boundary.endswith(LOCAL_MAGIC)


class Zip:
    """A zip whose directory has been read, and whose members' sizes are plausible."""

    def __init__(self, source: Source) -> None:
        if not source.size:
            raise FormatError("it is empty")
        self.source = source
        with _as_format_errors():
            self._file = zipfile.ZipFile(_SourceFile(source))
        self.members = {info.filename: info for info in self._file.infolist()}
        self._check_directory()

    def _check_directory(self) -> None:
        """Raise if a member can't be read, or claims more bytes than the file could hold."""
        if sum(info.compress_size for info in self.members.values()) > self.source.size:
            raise FormatError("its members claim more bytes than it has")
        for info in self.members.values():
            if info.flag_bits & _ENCRYPTED_FLAG or info.compress_type not in _READ_METHODS:
                raise UnsupportedError("it is encrypted, or compressed by other means than deflate")
            expansion = 1 if info.compress_type == zipfile.ZIP_STORED else MAX_EXPANSION
            if info.file_size > info.compress_size * expansion:
                raise FormatError(f"its member {info.filename!r} claims more bytes than it has")

    def refuse_prefix(self) -> None:
        """Raise if other data comes before the zip, which zipfile passes over in silence."""
        start = min((info.header_offset for info in self._file.infolist()), default=0)
        if start <= 0:
            return
        # A zip may hold zips. If it has lost its end, zipfile finds that of a member instead.
        is_in_a_zip = self.source.read(0, len(LOCAL_MAGIC)) == LOCAL_MAGIC
        if is_in_a_zip and not _follows_a_zip(self.source, start):
            raise FormatError("it is not a whole zip (it is cut short)")
        raise NotOneZipError(f"it is a zip with {start:,} bytes of other data before it")

    def extras(self, unread_members: Iterable[str]) -> list[Extra]:
        """The given members, less folders, and whatever follows the zip's end."""
        found = []
        for name in unread_members:
            if not name.endswith("/"):
                found.append(Extra(f"the member {name}", member=name))
        size = self.source.size
        last_bytes = self.source.read(size - END.size, END.size)
        if not last_bytes.startswith(END_MAGIC):
            # zipfile found the end record, so it lies within a comment's length of the end.
            start = max(0, size - END.size - _MAX_COMMENT_BYTES)
            tail = self.source.read(start, size - start)
            end = min(start + tail.rfind(END_MAGIC) + END.size, size)
            found.append(Extra("the bytes after the zip", member=None, offset=end))
        return found

    def offset(self, name: str) -> int:
        """Where a member's stored bytes begin."""
        info = self.members[name]
        header = self.source.read(info.header_offset, LOCAL_HEADER.size)
        magic, *_, name_bytes, extra_bytes = LOCAL_HEADER.unpack(header)
        if magic != LOCAL_MAGIC:
            raise FormatError(f"its member {name!r} has no header")
        offset: int = info.header_offset + LOCAL_HEADER.size + name_bytes + extra_bytes
        check_range(self.source, offset, info.compress_size)
        return offset

    def is_compressed(self, name: str) -> bool:
        return self.members[name].compress_type != zipfile.ZIP_STORED

    def open(self, name: str) -> Source:
        """A member's uncompressed bytes."""
        info = self.members[name]
        if self.is_compressed(name):
            return _CompressedMember(self._file, info)
        return Slice(self.source, self.offset(name), info.file_size)

    def check_crcs(self) -> None:
        """Read every member, and raise FormatError if one does not match its CRC."""
        # torch writes zeros when it is told not to compute CRCs.
        if not any(info.CRC for info in self.members.values()):
            return
        for name, info in self.members.items():
            crc = 0
            for block in self.open(name).blocks():
                crc = crc32(block, crc)
            if crc != info.CRC:
                raise FormatError(f"its member {name!r} fails its CRC")


class _SourceFile(io.RawIOBase):
    """A source as the file object that zipfile wants."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset
        if whence == io.SEEK_CUR:
            position += self._position
        elif whence == io.SEEK_END:
            position += self._source.size
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        remaining = max(0, self._source.size - self._position)
        if size is None or size < 0 or size > remaining:
            size = remaining
        if size > MAX_DIRECTORY_BYTES:
            raise UnsupportedError(f"its zip directory is over {MAX_DIRECTORY_BYTES >> 20} MiB")
        if not size:
            return b""
        data = self._source.read(self._position, size)
        self._position += size
        return data


class Slice:
    """A range of another source's bytes, such as a zip's uncompressed member."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        self._source = source
        self._start = start
        self.size = size

    def read(self, offset: int, length: int) -> bytes:
        check_range(self, offset, length)
        return self._source.read(self._start + offset, length)

    def blocks(self, offset: int = 0, length: int | None = None) -> Iterator[bytes]:
        if length is None:
            length = self.size - offset
        return self._source.blocks(self._start + offset, length)

    def close(self) -> None:
        """Do nothing: the other source is closed by whoever opened it."""


class _CompressedMember:
    """A deflated member. Reading backwards starts over, so read it in order."""

    def __init__(self, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> None:
        self.size = info.file_size
        with _as_format_errors():
            self._stream = archive.open(info)

    def read(self, offset: int, length: int) -> bytes:
        check_range(self, offset, length)
        with _as_format_errors():
            self._stream.seek(offset)
            data = self._stream.read(length)
        if len(data) < length:
            raise FormatError("a compressed member is shorter than it claims")
        return data

    def blocks(self, offset: int = 0, length: int | None = None) -> Iterator[bytes]:
        return read_in_blocks(self, offset, length)

    def close(self) -> None:
        self._stream.close()


@contextmanager
def _as_format_errors() -> Iterator[None]:
    """Turn whatever zipfile raises on a malformed zip into a FormatError."""
    outer = sys.exception()  # A caller may be in the middle of handling an error of its own.
    try:
        yield
    except (FormatError, UnsupportedError):
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        struct.error,
        ValueError,
        EOFError,
        OverflowError,
        NotImplementedError,
        OSError,
    ) as error:
        # An error with an errno is a failure of the system, and says nothing about the file.
        if isinstance(error, OSError) and error.errno:
            raise
        # zipfile turns one in its search for the end record into "File is not a zip file".
        hidden = error.__context__
        if isinstance(hidden, OSError) and hidden.errno and hidden is not outer:
            raise hidden from None
        raise FormatError(f"it is not a whole zip ({str(error)[:80]})") from None
