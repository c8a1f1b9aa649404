"""The .npz format: a zip of .npy members."""

from runstow.store.errors import FormatError
from runstow.store.tensors.formats import npy
from runstow.store.tensors.formats.tensor import Contents, Extra
from runstow.store.tensors.formats.zips import Zip


def headers(archive: Zip) -> dict[str, npy.Header]:
    """Each array's header, by the array's name. Offsets count from the start of its member."""
    found = {}
    for member in archive.members:
        if not member.endswith(".npy"):
            continue
        try:
            found[member.removesuffix(".npy")] = npy.read_header(archive.open(member))
        except FormatError as error:
            raise FormatError(f"its member {member!r}: {error}") from None
    return found


def read(archive: Zip) -> Contents:
    """List an .npz file's arrays, and the bytes that belong to none of them."""
    tensors = []
    extras = archive.extras(member for member in archive.members if not member.endswith(".npy"))
    for name, header in headers(archive).items():
        member = f"{name}.npy"
        member_bytes = archive.members[member].file_size
        tensor = npy.as_tensor(name, header, member_bytes)
        if archive.is_compressed(member):
            tensors.append(tensor._replace(member=member))
        else:
            tensors.append(tensor._replace(offset=archive.offset(member) + tensor.offset))
        end = npy.end_of_array(header, member_bytes)
        if end < member_bytes:
            extras.append(Extra(f"the bytes after the array in {member}", member, end))
    return Contents("npz", tensors, fields={}, extras=tuple(extras))
