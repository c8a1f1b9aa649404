"""Telling a file's format from its first bytes.

Raw arrays, such as token ids, can begin with any two or three bytes. So a signature is either
long enough to rule out chance, or is marked as one that needs the file's name to agree.
"""

import enum
import re

from runstow.store.tensors.formats import npy, zips

START_BYTES = 512


class Signature(enum.Enum):
    """What a file's first bytes say that it is."""

    EMPTY = enum.auto()
    ZEROS = enum.auto()
    LFS_POINTER = enum.auto()
    NPY = enum.auto()
    SAFETENSORS = enum.auto()
    ZIP = enum.auto()
    LEGACY_TORCH = enum.auto()
    PICKLE = enum.auto()
    PERHAPS_PICKLE = enum.auto()
    UNKNOWN = enum.auto()


# From protocol 4 on, a pickle begins with a frame, whose length takes eight bytes.
_FRAMED = rb"\x80[\x04\x05]\x95...\0{5}"
_TORCH_MAGIC_NUMBER = re.escape(b"\x8a\x0a" + 0x1950A86A20F9469CFC6C.to_bytes(10, "little"))
_PATTERNS = {
    Signature.EMPTY: rb"\Z",
    Signature.ZEROS: rb"\0{8}|\0+\Z",
    Signature.LFS_POINTER: rb"version https://git-lfs\.github\.com/spec/",
    Signature.NPY: re.escape(npy.MAGIC),
    # The header's length, which may happen to spell "PK", and then JSON, which has no NUL.
    Signature.SAFETENSORS: rb'....\0{4}\{\s*("[^\0]{16}|\}\s*\Z)',
    Signature.ZIP: re.escape(zips.LOCAL_MAGIC) + b"|" + re.escape(zips.END_MAGIC),
    Signature.LEGACY_TORCH: rb"(\x80[\x02\x03]|" + _FRAMED + b")" + _TORCH_MAGIC_NUMBER,
    Signature.PICKLE: _FRAMED,
    # Protocols 0 and 1 have no header, but nearly always begin with a dict, a list or an object.
    Signature.PERHAPS_PICKLE: rb"\x80([\x02-\x05]|\Z)|\([dl]p[01]\n|[}\]]q[\0\1]|ccopy_reg\n",
}
_MATCHERS = {signature: re.compile(each, re.DOTALL) for signature, each in _PATTERNS.items()}
# torch pads each member's header with an extra field of this id, to align the data.
_TORCH_PADDING = b"FB"
# The first member of what stable-baselines3 saves, and of what torch.export saved before 2.8.
_FIRST_MEMBERS = (b"data", b"serialized_exported_program.json")


def signature_of(start: bytes) -> Signature:
    """The format of a file whose first START_BYTES bytes are these."""
    for signature, matcher in _MATCHERS.items():
        if matcher.match(start):
            return signature
    return Signature.UNKNOWN


def is_zip_of_state(start: bytes) -> bool:
    """Whether a zip's first member shows that torch, numpy or stable-baselines3 wrote it."""
    if len(start) < zips.LOCAL_HEADER.size:
        return False
    *_, name_bytes, extra_bytes = zips.LOCAL_HEADER.unpack_from(start)
    name_end = zips.LOCAL_HEADER.size + name_bytes
    name = start[zips.LOCAL_HEADER.size : name_end]
    extra = start[name_end : name_end + extra_bytes]
    if name in _FIRST_MEMBERS or name.endswith((b"/data.pkl", b".npy")):
        return True
    return extra.startswith(_TORCH_PADDING)
