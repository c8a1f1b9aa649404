"""Which reader a file takes, and the one format check that all of runstow uses."""

import os
from typing import Any

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system.source import Source, open_file
from runstow.store.tensors.formats import leaves, npy, npz, safetensors, torchzip, zips
from runstow.store.tensors.formats.tensor import Contents
from runstow.store.tensors.formats.zips import Zip


def read(source: Source) -> Contents | None:
    """A file's tensors, going by its bytes; None if it is no tensor file. Reads headers only."""
    start = source.read(0, min(9, source.size))
    if start.startswith(npy.MAGIC):
        return npy.read(source)
    # Before the zips, because a safetensors header's length may happen to spell "PK".
    if start[4:] == b"\0\0\0\0{":
        return safetensors.read(source)
    if not start.startswith(b"PK"):
        return None
    zips.refuse_joined(source)
    archive = Zip(source)
    archive.refuse_prefix()
    if torchzip.pickle_member(archive):
        return torchzip.read(archive)
    return npz.read(archive) if any(m.endswith(".npy") for m in archive.members) else None


def values_of(source: Source, contents: Contents) -> dict[str, Any]:
    """All that a file holds beside its tensors, nested values too."""
    return leaves.read(Zip(source)) if contents.format == "torch" else contents.fields


def read_if_sound(source: Source) -> Contents | None:
    try:
        return read(source)
    except (FormatError, UnsupportedError):
        return None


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
        start = source.read(0, min(8, source.size))
        if suffix != ".npz" and start.strip(b"\0") and not b"PK\x03\x04".startswith(start[:4]):
            # torch's format before 1.6 is a bare pickle, and others use these suffixes too.
            raise UnsupportedError("it is not a torch zip")
        zips.refuse_joined(source)
        archive = Zip(source)
        archive.check_crcs()
        archive.refuse_prefix()  # only now, or a damaged offset would pass for a prefix
        if suffix == ".npz":
            return npz.read(archive)
        return torchzip.read(archive)


def damage(path: str) -> str | None:
    """What is wrong with a tensor file, if anything is known to be."""
    try:
        check(path)
    except FormatError as error:
        return str(error)
    except UnsupportedError:
        pass
    return None
