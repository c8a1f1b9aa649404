"""Writing zips whose bytes depend on nothing but their members.

zipfile is not used, because its bytes differ between Python releases, and equal chunks must give
equal hashes.
"""

import struct
import zipfile
from collections.abc import Iterable

from zlib_ng.zlib_ng import crc32

from runstow.store.system import disk
from runstow.store.tensors.formats import zips

_CENTRAL_MAGIC = b"PK\x01\x02"
_CENTRAL_HEADER = struct.Struct("<4s6H3I5H2I")
# An extra field starts with its id and the length of its data.
_EXTRA_HEADER = struct.Struct("<2H")
_ZIP64_EXTRA_ID = 1
_PADDING_EXTRA_ID = 0xD935
_ALIGNMENT_BYTES = 64
_ZIP64_VERSION = 45
_MADE_ON_UNIX = 0x300
_UTF8_FLAG = 0x800
_MIDNIGHT = 0
_JANUARY_1_1980 = 0x21
_REGULAR_FILE_ATTRIBUTES = 0o100644 << 16
# In a 16-bit or 32-bit field, these say that the true value is in a zip64 record.
_SEE_ZIP64_16 = 0xFFFF
_SEE_ZIP64_32 = 0xFFFFFFFF


class ZipWriter:
    """A writer of uncompressed zip64, with each member aligned so that it can be mapped."""

    def __init__(self, sink: disk.Sink) -> None:
        self._sink = sink
        self._directory: list[bytes] = []

    def add(self, name: str, blocks: Iterable[disk.Bytes]) -> None:
        """Append a member.

        If `blocks` raises an ArithmeticError, as a cast may, the zip is as it was before.
        """
        sink = self._sink
        start = sink.size
        encoded_name = name.encode()
        sink.write(_local_header(encoded_name, start, crc=0, size=0))
        crc = 0
        size = 0
        try:
            for block in blocks:
                crc = crc32(block, crc)
                size += sink.write(block)
        except ArithmeticError:
            sink.rewind(start)
            raise
        sink.patch(start, _local_header(encoded_name, start, crc, size))
        self._directory.append(_central_header(encoded_name, start, crc, size))

    def finish(self) -> None:
        """Write the directory and the end records."""
        start = self._sink.size
        directory = b"".join(self._directory)
        self._sink.write(directory + _end_records(len(self._directory), start, len(directory)))


def _extra_field(field_id: int, data: bytes) -> bytes:
    return _EXTRA_HEADER.pack(field_id, len(data)) + data


def _member_fields(crc: int) -> tuple[int, ...]:
    """The fields that a member's local header and its entry in the directory share."""
    return (
        _ZIP64_VERSION,
        _UTF8_FLAG,
        zipfile.ZIP_STORED,
        _MIDNIGHT,
        _JANUARY_1_1980,
        crc,
        _SEE_ZIP64_32,  # compressed size
        _SEE_ZIP64_32,  # uncompressed size
    )


def _local_header(name: bytes, start: int, crc: int, size: int) -> bytes:
    """The header of a member that begins at `start`, padded to end on a 64-byte boundary."""
    extra = _extra_field(_ZIP64_EXTRA_ID, struct.pack("<2Q", size, size))
    unpadded_end = start + zips.LOCAL_HEADER.size + len(name) + len(extra) + _EXTRA_HEADER.size
    extra += _extra_field(_PADDING_EXTRA_ID, bytes(-unpadded_end % _ALIGNMENT_BYTES))
    fixed = zips.LOCAL_HEADER.pack(zips.LOCAL_MAGIC, *_member_fields(crc), len(name), len(extra))
    return fixed + name + extra


def _central_header(name: bytes, start: int, crc: int, size: int) -> bytes:
    """A member's entry in the directory."""
    extra = _extra_field(_ZIP64_EXTRA_ID, struct.pack("<3Q", size, size, start))
    fixed = _CENTRAL_HEADER.pack(
        _CENTRAL_MAGIC,
        _MADE_ON_UNIX | _ZIP64_VERSION,
        *_member_fields(crc),
        len(name),
        len(extra),
        0,  # comment length
        0,  # disk number
        0,  # internal attributes
        _REGULAR_FILE_ATTRIBUTES,
        _SEE_ZIP64_32,  # offset of the local header
    )
    return fixed + name + extra


def _end_records(members: int, directory_start: int, directory_bytes: int) -> bytes:
    """The three records that close a zip64, and say where its directory is."""
    zip64_end = zips.ZIP64_END.pack(
        zips.ZIP64_END_MAGIC,
        zips.ZIP64_END.size - struct.calcsize("<4sQ"),  # length of the rest of this record
        _ZIP64_VERSION,  # made by
        _ZIP64_VERSION,  # needed to extract
        0,  # this disk
        0,  # disk of the directory
        members,  # on this disk
        members,  # in all
        directory_bytes,
        directory_start,
    )
    locator = zips.ZIP64_LOCATOR.pack(
        zips.ZIP64_LOCATOR_MAGIC,
        0,  # disk of the zip64 end record
        directory_start + directory_bytes,
        1,  # number of disks
    )
    end = zips.END.pack(
        zips.END_MAGIC,
        0,  # this disk
        0,  # disk of the directory
        _SEE_ZIP64_16,  # members on this disk
        _SEE_ZIP64_16,  # members in all
        _SEE_ZIP64_32,  # size of the directory
        _SEE_ZIP64_32,  # offset of the directory
        0,  # comment length
    )
    return zip64_end + locator + end
