"""Zip containers: finding and checking members, and writing them the same way every time."""

import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from zlib_ng.zlib_ng import crc32

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system import disk
from runstow.store.system.source import Source, check_range, read_in_blocks
from runstow.store.tensors.formats.tensor import Extra

MAX_DIRECTORY_BYTES = 32 << 20
MAX_EXPANSION = 1100  # deflate can do no better than 1032 to 1
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_UNKNOWN = 0xFFFFFFFF
_UTF8, _ZIP64, _DATE_1980 = 0x800, 45, 0x21
_END, _END_BYTES = b"PK\x05\x06", 22
_ZIP64_END_BYTES = 56
_ZIP64_LOCATOR = struct.Struct("<4sIQI")


class NotOneZipError(UnsupportedError):
    """The file ends in a zip, but that zip is only a part of it."""


def refuse_joined(source: Source) -> None:
    """Raise if the file is several of torch's zips, laid end to end.

    zipfile would read only the last of them or, in some releases, call the file corrupt.
    """
    locator_at = source.size - _END_BYTES - _ZIP64_LOCATOR.size
    if locator_at < 0:
        return
    magic, _, length, _ = _ZIP64_LOCATOR.unpack(source.read(locator_at, _ZIP64_LOCATOR.size))
    last_start = locator_at - _ZIP64_END_BYTES - length
    if magic != b"PK\x06\x07" or last_start < _END_BYTES:
        return
    seam = source.read(last_start - _END_BYTES, _END_BYTES + 4)
    if seam.startswith(_END) and seam.endswith(b"PK\x03\x04"):
        raise NotOneZipError(
            "it is several zips laid end to end, like a .distcp shard of"
            " torch.distributed.checkpoint"
        )


class _File(io.RawIOBase):
    """A source as the file object that zipfile wants."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._source.size - self._position)
        size = left if size is None or size < 0 else min(size, left)
        if size > MAX_DIRECTORY_BYTES:
            raise UnsupportedError(f"its zip directory is over {MAX_DIRECTORY_BYTES >> 20} MiB")
        data = self._source.read(self._position, size) if size else b""
        self._position += size
        return data


@contextmanager
def _as_format_errors() -> Iterator[None]:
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
        if isinstance(error, OSError) and error.errno:
            raise
        raise FormatError(f"it is not a whole zip ({str(error)[:80]})") from None


class Zip:
    def __init__(self, source: Source) -> None:
        if not source.size:
            raise FormatError("it is empty")
        self.source = source
        with _as_format_errors():
            self._file = zipfile.ZipFile(_File(source))
        self.members = {info.filename: info for info in self._file.infolist()}
        infos = self.members.values()
        if sum(info.compress_size for info in infos) > source.size:
            raise FormatError("its members claim more bytes than it has")
        for info in infos:
            if info.flag_bits & 1 or info.compress_type not in (0, zipfile.ZIP_DEFLATED):
                raise UnsupportedError("it is encrypted, or compressed by other means than deflate")
            most = info.compress_size * (MAX_EXPANSION if info.compress_type else 1)
            if info.file_size > most:
                raise FormatError(f"its member {info.filename!r} claims more bytes than it has")

    def refuse_prefix(self) -> None:
        """Raise if other data comes before the zip, which zipfile passes over in silence."""
        start = min((info.header_offset for info in self._file.infolist()), default=0)
        if start > 0:
            raise NotOneZipError(f"it is a zip with {start:,} bytes of other data before it")

    def extras(self, unread_members: Iterable[str]) -> list[Extra]:
        """The given members, less folders, and whatever follows the zip's end."""
        found = [
            Extra(f"the member {name}", name) for name in unread_members if not name.endswith("/")
        ]
        last_bytes = self.source.read(self.source.size - _END_BYTES, _END_BYTES)
        if not last_bytes.startswith(_END):
            # zipfile found the end record, so it lies within a comment's length of the end.
            start = max(0, self.source.size - _END_BYTES - (1 << 16))
            tail = self.source.read(start, self.source.size - start)
            end = min(start + tail.rfind(_END) + _END_BYTES, self.source.size)
            found.append(Extra("the bytes after the zip", None, end))
        return found

    def offset(self, name: str) -> int:
        """Where a member's stored bytes begin."""
        info = self.members[name]
        header = _LOCAL.unpack(self.source.read(info.header_offset, _LOCAL.size))
        if header[0] != b"PK\x03\x04":
            raise FormatError(f"its member {name!r} has no header")
        offset: int = info.header_offset + _LOCAL.size + header[-2] + header[-1]
        check_range(self.source, offset, info.compress_size)
        return offset

    def is_compressed(self, name: str) -> bool:
        return self.members[name].compress_type != zipfile.ZIP_STORED

    def open(self, name: str) -> Source:
        info = self.members[name]
        if self.is_compressed(name):
            return _Inflated(lambda: self._file.open(info), info.file_size)
        return _Slice(self.source, self.offset(name), info.file_size)

    def check_crcs(self) -> None:
        # torch writes zeros when it is told not to compute CRCs.
        if not any(info.CRC for info in self.members.values()):
            return
        for name, info in self.members.items():
            crc = 0
            for block in self.open(name).blocks():
                crc = crc32(block, crc)
            if crc != info.CRC:
                raise FormatError(f"its member {name!r} fails its CRC")


class _Slice:
    def __init__(self, source: Source, start: int, size: int) -> None:
        self._source, self._start, self.size = source, start, size

    def read(self, offset: int, length: int) -> bytes:
        check_range(self, offset, length)
        return self._source.read(self._start + offset, length)

    def blocks(self, offset: int = 0, length: int | None = None) -> Iterator[bytes]:
        length = self.size - offset if length is None else length
        return self._source.blocks(self._start + offset, length)

    def close(self) -> None:
        """The zip's source is closed by whoever opened it."""


class _Inflated:
    """A compressed member. Reading backwards starts over, so read it in order."""

    def __init__(self, open_member: Callable[[], Any], size: int) -> None:
        self.size = size
        with _as_format_errors():
            self._stream = open_member()

    def read(self, offset: int, length: int) -> bytes:
        check_range(self, offset, length)
        with _as_format_errors():
            self._stream.seek(offset)
            data: bytes = self._stream.read(length)
        if len(data) < length:
            raise FormatError("a compressed member is shorter than it claims")
        return data

    def blocks(self, offset: int = 0, length: int | None = None) -> Iterator[bytes]:
        return read_in_blocks(self, offset, length)

    def close(self) -> None:
        self._stream.close()


class ZipWriter:
    """Uncompressed zip64, with each member on a 64-byte boundary so that it can be mapped.

    zipfile's bytes differ between Python releases, and equal chunks must give equal hashes.
    """

    def __init__(self, sink: disk.Sink) -> None:
        self._sink = sink
        self._directory: list[bytes] = []

    def add(self, name: str, blocks: Iterable[disk.Bytes]) -> None:
        """If `blocks` raises an ArithmeticError, as a cast may, the zip is as it was before."""
        sink, start, encoded = self._sink, self._sink.size, name.encode()
        padding = -(start + _LOCAL.size + len(encoded) + 24) % 64

        def local_header(crc: int, size: int) -> bytes:
            extra = struct.pack("<2H2Q2H", 1, 16, size, size, 0xD935, padding) + bytes(padding)
            fixed = (_ZIP64, _UTF8, 0, 0, _DATE_1980, crc, _UNKNOWN, _UNKNOWN)
            return _LOCAL.pack(b"PK\x03\x04", *fixed, len(encoded), len(extra)) + encoded + extra

        sink.write(local_header(0, 0))
        crc = size = 0
        try:
            for block in blocks:
                crc = crc32(block, crc)
                size += sink.write(block)
        except ArithmeticError:
            sink.rewind(start)
            raise
        sink.patch(start, local_header(crc, size))
        extra = struct.pack("<2H3Q", 1, 24, size, size, start)
        fixed = (0x300 | _ZIP64, _ZIP64, _UTF8, 0, 0, _DATE_1980, crc, _UNKNOWN, _UNKNOWN)
        tail = (len(encoded), len(extra), 0, 0, 0, 0o100644 << 16, _UNKNOWN)
        self._directory.append(_CENTRAL.pack(b"PK\x01\x02", *fixed, *tail) + encoded + extra)

    def finish(self) -> None:
        start, number, listing = self._sink.size, len(self._directory), b"".join(self._directory)
        totals = (number, number, len(listing), start)
        self._sink.write(
            listing
            + struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, _ZIP64, _ZIP64, 0, 0, *totals)
            + struct.pack("<4sIQI", b"PK\x06\x07", 0, start + len(listing), 1)
            + struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 0xFFFF, 0xFFFF, _UNKNOWN, _UNKNOWN, 0)
        )
