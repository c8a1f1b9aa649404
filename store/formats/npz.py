"""The .npz format: a zip of .npy members."""

from runstow.store.errors import FormatError
from runstow.store.formats import npy
from runstow.store.formats.tensor import Contents
from runstow.store.formats.zips import Zip


def headers(archive: Zip) -> dict[str, npy.Header]:
    """By array name. Offsets count from the start of the array's member."""
    found = {}
    for member in archive.members:
        if member.endswith(".npy"):
            try:
                found[member.removesuffix(".npy")] = npy.read_header(archive.open(member))
            except FormatError as error:
                raise FormatError(f"its member {member!r}: {error}") from None
    return found


def read(archive: Zip) -> Contents:
    tensors = []
    for name, header in headers(archive).items():
        member = f"{name}.npy"
        if archive.is_compressed(member):
            tensors.append(npy.as_tensor(name, header, member=member))
        else:
            tensors.append(npy.as_tensor(name, header, archive.offset(member)))
    return Contents("npz", tensors, {})
