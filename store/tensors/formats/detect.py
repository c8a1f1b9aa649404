"""Choosing the reader for a file, and the one format check that all of runstow uses."""

import os

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system.source import Source, open_file
from runstow.store.tensors.formats import (
    distcp,
    leaves,
    names,
    npy,
    npz,
    picklewalk,
    safetensors,
    signatures,
    torchlegacy,
    torchzip,
    zips,
)
from runstow.store.tensors.formats.signatures import Signature
from runstow.store.tensors.formats.tensor import Contents
from runstow.store.tensors.formats.zips import Zip

_SIGNATURES_OF_STATE = (
    Signature.NPY,
    Signature.SAFETENSORS,
    Signature.LEGACY_TORCH,
    Signature.PICKLE,
)
# No other format uses these suffixes, so such a file without a signature has lost it.
_FORMAT_BY_SUFFIX = {
    ".npy": Signature.NPY,
    ".npz": Signature.ZIP,
    ".safetensors": Signature.SAFETENSORS,
}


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


def leaves_of(source: Source, contents: Contents) -> leaves.Leaves:
    """All that a file holds beside its tensors, nested values too."""
    if contents.format == "torch":
        return leaves.read(Zip(source))
    return leaves.Leaves(contents.fields, objects={})


def holds_state(path: str) -> bool:
    """Whether a file holds weights or a job's other state, or by its name should.

    At most its first bytes are read.
    """
    name = os.path.basename(path)
    if names.is_state_name(name):
        return True
    with open_file(path) as source:
        start = _start_of(source)
    signature = signatures.signature_of(start)
    if signature is Signature.ZIP:
        return signatures.is_zip_of_state(start)
    if signature in (Signature.EMPTY, Signature.LFS_POINTER):
        return names.is_model_name(name)
    return signature in _SIGNATURES_OF_STATE


def check(path: str) -> Contents:
    """Check a file of any name, CRCs included, and list it.

    FormatError means damage. UnsupportedError means that no more can be said.
    """
    contents = _examine(path, crcs=True)
    if contents is None:
        raise UnsupportedError("it is whole, but in a format whose tensors are not listed")
    return contents


def damage(path: str) -> str | None:
    """What is wrong with a file of any name, if anything is known to be."""
    try:
        check(path)
    except FormatError as error:
        return str(error)
    except UnsupportedError:
        pass
    return None


def is_sound(path: str) -> bool | None:
    """Whether a file of any name is whole; None if that can't be told.

    It is `damage` without the CRCs, so it shows a file that was cut short, and not a flipped bit.
    """
    try:
        _examine(path, crcs=False)
    except FormatError:
        return False
    except UnsupportedError:
        return None
    return True


def _start_of(source: Source) -> bytes:
    return source.read(0, min(signatures.START_BYTES, source.size))


def _examine(path: str, *, crcs: bool) -> Contents | None:
    """Check a file as what its first bytes say it is. None if it is whole, but can't be listed."""
    name = os.path.basename(path)
    with open_file(path) as source:
        match _format_of(name, _start_of(source)):
            case Signature.NPY:
                return npy.read(source)
            case Signature.SAFETENSORS:
                return safetensors.read(source)
            case Signature.ZIP if names.is_shard_name(name):
                distcp.check_shard(source, crcs=crcs)
            case Signature.ZIP:
                return _examine_zip(source, name, crcs=crcs)
            case Signature.LEGACY_TORCH:
                torchlegacy.check(source)
            case Signature.PICKLE:
                picklewalk.check(source)
            case Signature.EMPTY:
                raise FormatError("it is empty")
            case Signature.ZEROS:
                raise FormatError("it begins with zeros")
            case Signature.LFS_POINTER:
                raise FormatError("it is a git-lfs pointer, and `git lfs pull` fetches the file")
            case _:
                raise UnsupportedError("it is in no format that runstow checks")
    return None


def _format_of(name: str, start: bytes) -> Signature:
    """What to check a file as. The name decides only where the first bytes leave a doubt."""
    signature = signatures.signature_of(start)
    if signature is Signature.ZIP or signature in _SIGNATURES_OF_STATE:
        return signature
    if signature is Signature.EMPTY and names.may_be_empty(name):
        return Signature.UNKNOWN
    if signature in (Signature.EMPTY, Signature.LFS_POINTER):
        is_expected = names.is_state_name(name) or names.is_model_name(name)
        return signature if is_expected else Signature.UNKNOWN
    if not names.is_state_name(name):
        return Signature.UNKNOWN
    if signature is Signature.PERHAPS_PICKLE and not name.lower().endswith(".safetensors"):
        return Signature.PICKLE
    if zips.LOCAL_MAGIC.startswith(start):
        return Signature.ZIP
    return _FORMAT_BY_SUFFIX.get(os.path.splitext(name.lower())[1], signature)


def _examine_zip(source: Source, name: str, *, crcs: bool) -> Contents | None:
    """`_examine` for a file that must be exactly one zip."""
    zips.refuse_joined(source)
    archive = Zip(source)
    if crcs:
        archive.check_crcs()
    # This comes after the CRCs, because a damaged offset would otherwise pass for a prefix.
    archive.refuse_prefix()
    if torchzip.pickle_member(archive) or torchzip.lacks_its_pickle(archive):
        return torchzip.read(archive)
    is_all_arrays = all(member.endswith(".npy") for member in archive.members)
    if is_all_arrays or name.lower().endswith(".npz"):
        return npz.read(archive)
    return None
