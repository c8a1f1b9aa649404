"""Choosing the reader for a file, and the one format check that all of runstow uses."""

import os
from typing import Any

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system.source import Source, open_file
from runstow.store.tensors.formats import leaves, npy, npz, safetensors, torchzip, zips
from runstow.store.tensors.formats.tensor import Contents
from runstow.store.tensors.formats.zips import Zip


def read(source: Source) -> Contents | None:
    """List a file's tensors, going by its bytes; None if it is not a tensor file.

    Only the headers are read.
    """
    start = source.read(0, min(9, source.size))
    if start.startswith(npy.MAGIC):
        return npy.read(source)
    # A safetensors file starts with its header's length in eight bytes, and then the JSON.
    # That length may happen to spell "PK", so this test comes before the one for zips.
    if start[4:] == b"\0\0\0\0{":
        return safetensors.read(source)
    if not start.startswith(b"PK"):
        return None
    zips.refuse_joined(source)
    archive = Zip(source)
    archive.refuse_prefix()
    if torchzip.pickle_member(archive):
        return torchzip.read(archive)
    if any(member.endswith(".npy") for member in archive.members):
        return npz.read(archive)
    return None


def read_if_sound(source: Source) -> Contents | None:
    """Like `read`, but a file that is damaged or unsupported also gives None."""
    try:
        return read(source)
    except (FormatError, UnsupportedError):
        return None


def values_of(source: Source, contents: Contents) -> dict[str, Any]:
    """All that a file holds beside its tensors, nested values too."""
    if contents.format == "torch":
        return leaves.read(Zip(source))
    return contents.fields


def check(path: str) -> Contents:
    """Check a file as what its name says it is, CRCs included.

    FormatError means damage. UnsupportedError means that no more can be said.
    """
    suffix = os.path.splitext(path)[1]
    with open_file(path) as source:
        if suffix == ".safetensors":
            return safetensors.read(source)
        if suffix == ".npy":
            return npy.read(source)
        if suffix == ".npz":
            return npz.read(_checked_zip(source))
        if not _could_be_zip(source):
            # torch's format before 1.6 is a bare pickle, and others use these suffixes too.
            raise UnsupportedError("it is not a torch zip")
        return torchzip.read(_checked_zip(source))


def damage(path: str) -> str | None:
    """What is wrong with a tensor file, if anything is known to be."""
    try:
        check(path)
    except FormatError as error:
        return str(error)
    except UnsupportedError:
        pass
    return None


def is_sound(path: str) -> bool | None:
    """Whether a file of any name is whole, going by its first bytes. None if they don't tell.

    Only headers are read. They show a file that was cut short, and not one with a flipped bit.
    """
    try:
        with open_file(path) as source:
            start = source.read(0, min(4, source.size))
            is_known = read(source) is not None or start == zips.LOCAL_MAGIC
    except FormatError:
        return False
    except UnsupportedError:
        return None
    return True if is_known else None


def _could_be_zip(source: Source) -> bool:
    """Whether the file starts like a zip, or like one that a crash cut short or left as zeros."""
    start = source.read(0, min(8, source.size))
    is_blank = not start.strip(b"\0")
    return is_blank or zips.LOCAL_MAGIC.startswith(start[:4])


def _checked_zip(source: Source) -> Zip:
    """Open a file that must be exactly one zip, and check its CRCs."""
    zips.refuse_joined(source)
    archive = Zip(source)
    archive.check_crcs()
    # This comes after the CRCs, because a damaged offset would otherwise pass for a prefix.
    archive.refuse_prefix()
    return archive
