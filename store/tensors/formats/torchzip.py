"""What `torch.save` writes: a zip of a pickle, and a member for each storage.

`torch.load` is not used, because it needs torch, and either runs the pickle or refuses the
classes that it does not know.
"""

from typing import Any, NamedTuple

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.tensors.formats import keypaths, pickles, plain, torchpickle
from runstow.store.tensors.formats.pickles import Call
from runstow.store.tensors.formats.tensor import (
    ITEM_BYTES,
    Contents,
    Tensor,
    c_order_strides,
    is_shape,
)
from runstow.store.tensors.formats.zips import Zip

_MAX_FIELDS = 1000
# The top-level fields share a budget evenly, but none gets less than a hundredth of it.
_FIELDS_BUDGET = 100_000
_MAX_BUDGET_SHARES = 100
# torch's other dtypes, whose values are not read. int1 to int7 take a whole byte each.
_UNREAD_ITEM_BYTES = {
    **dict.fromkeys(["qint8", "quint8", "quint4x2", "quint2x4", "float4_e2m1fn_x2"], 1),
    **dict.fromkeys(["bits8", "bits1x8", "bits2x4", "bits4x2"], 1),
    **{f"int{bits}": 1 for bits in range(1, 8)},
    **{f"uint{bits}": 1 for bits in range(1, 8)},
    "bits16": 2,
    "qint32": 4,
}
# The shape of these counts elements of which several share a byte.
_SUB_BYTE_DTYPES = ("quint4x2", "quint2x4")
_PICKLE_NAME = "data.pkl"
_PACKAGE_MEMBER = ".data/extern_modules"
# These members say how the file was written, and nothing of what it holds.
_BOOKKEEPING = (
    "version",
    "byteorder",
    ".format_version",
    ".storage_alignment",
    ".data/version",
    ".data/serialization_id",
)


class TorchFile(NamedTuple):
    """A torch zip's pickle, and the tensors that were found in it."""

    archive: Zip
    folder: str  # The prefix of every member's name, with its slash.
    pickle: pickles.Pickle
    is_big_endian: bool
    tensors: list[Tensor]
    # The name of each tensor whose values can be read, by the id of the arguments that rebuild it.
    names: dict[int, str]
    has_exact_names: bool  # No name was cut short, or numbered to tell it from another.
    storage_members: set[str]
    unlisted_storages: int


def pickle_member(archive: Zip) -> str | None:
    """The name of the member that holds torch's pickle, if there is one."""
    for member in archive.members:
        folder, _, name = member.partition("/")
        # A torch.package may have a pickle of this name too, but keeps its storages elsewhere.
        if name == _PICKLE_NAME and f"{folder}/{_PACKAGE_MEMBER}" not in archive.members:
            return member
    return None


def lacks_its_pickle(archive: Zip) -> bool:
    """Whether a zip has nothing but what torch writes beside a pickle.

    An object that can't be pickled leaves such a file.
    """
    names = [member.partition("/")[2] for member in archive.members]
    return bool(names) and all(name in _BOOKKEEPING for name in names)


def item_bytes_of(dtype: str) -> int | None:
    """The width of one of torch's dtypes, if it is known."""
    return ITEM_BYTES.get(dtype) or _UNREAD_ITEM_BYTES.get(dtype)


def storage_member(folder: str, storage: torchpickle.Storage) -> str:
    """The name of the member that holds a storage's bytes."""
    return f"{folder}data/{storage.key}"


def read(archive: Zip) -> Contents:
    """List a torch file's tensors, its top-level fields, and the members that are neither."""
    file = load(archive)
    fields, opaque = _top_level_fields(file.pickle.value)
    known = file.storage_members | {file.folder + name for name in (_PICKLE_NAME, *_BOOKKEEPING)}
    extras = []
    for extra in archive.extras(member for member in archive.members if member not in known):
        # The folder is named after the file, so it is not a part of what the file holds.
        label = extra.label.replace(f"member {file.folder}", "member ", 1)
        extras.append(extra._replace(label=label))
    return Contents(
        "torch", file.tensors, fields, tuple(opaque), tuple(extras), file.unlisted_storages
    )


def load(archive: Zip) -> TorchFile:
    """Parse the pickle, check that the zip has all that it refers to, and find its tensors."""
    member = pickle_member(archive)
    if member is None:
        raise FormatError("it is a zip without torch's data.pkl")
    source = archive.open(member)
    pickle = pickles.read(source, 0, source.size)
    folder = member.removesuffix(_PICKLE_NAME)
    storage_members = _storage_members(archive, folder, pickle.persistent_ids)
    if not {f"{folder}version", f"{folder}.data/version"} & archive.members.keys():
        raise FormatError("it lacks its last member, `version`")
    return _with_tensors(archive, folder, pickle, storage_members)


def _with_tensors(
    archive: Zip, folder: str, pickle: pickles.Pickle, storage_members: set[str]
) -> TorchFile:
    """Complete `load` by naming and locating each tensor in the pickle."""
    is_big_endian = _is_big_endian(archive, folder)
    tensors: dict[str, Tensor] = {}
    names: dict[int, str] = {}
    has_exact_names = True
    unlisted = set(storage_members)
    for place in torchpickle.find_tensors(pickle.value):
        call = place.item
        storage = torchpickle.storage_behind(call)
        if storage is None:
            continue
        member = storage_member(folder, storage)
        if member not in storage_members:
            continue
        unlisted.discard(member)
        if place.is_internal:
            continue
        name = keypaths.unused_name(place.name or "tensor", tensors)
        if name not in (place.name, "tensor") or len(name) >= keypaths.MAX_NAME_CHARS:
            has_exact_names = False
        tensor = _tensor(archive, member, name, torchpickle.dtype_of(call, storage), call)
        tensors[name] = tensor._replace(is_big_endian=is_big_endian)
        if tensor.dtype in ITEM_BYTES:
            names.setdefault(id(call.args), name)
    return TorchFile(
        archive=archive,
        folder=folder,
        pickle=pickle,
        is_big_endian=is_big_endian,
        tensors=list(tensors.values()),
        names=names,
        has_exact_names=has_exact_names,
        storage_members=storage_members,
        unlisted_storages=len(unlisted),
    )


def _storage_members(archive: Zip, folder: str, persistent_ids: list[Any]) -> set[str]:
    """The members that hold the pickle's storages, each checked for its length.

    An exception while saving leaves a valid zip that lacks some of them.
    """
    members = set()
    for persistent_id in persistent_ids:
        storage = torchpickle.storage_of(persistent_id)
        if storage is None:
            continue
        info = archive.members.get(storage_member(folder, storage))
        if info is None or info.file_size < storage.elements * ITEM_BYTES.get(storage.dtype, 1):
            raise FormatError(f"its storage {storage.key[:40]!r} is missing or short")
        members.add(info.filename)
    return members


def _is_big_endian(archive: Zip, folder: str) -> bool:
    if f"{folder}byteorder" not in archive.members:
        return False
    source = archive.open(f"{folder}byteorder")
    order = source.read(0, min(source.size, 16))
    if order not in (b"little", b"big"):
        raise UnsupportedError(f"its byte order is {order!r}, neither little nor big")
    return order == b"big"


def _top_level_fields(value: Any) -> tuple[dict[str, Any], list[str]]:
    """The items of a pickled dict that are plain data, and the keys of those that are not."""
    fields: dict[str, Any] = {}
    opaque: list[str] = []
    if not isinstance(value, dict):
        return fields, opaque
    shares = min(len(value), _MAX_BUDGET_SHARES)
    for key, item in value.items():
        if len(fields) + len(opaque) >= _MAX_FIELDS:
            break
        if not isinstance(key, str):
            continue
        data = plain.convert(item, plain.Budget(_FIELDS_BUDGET // shares))
        if data is plain.NOT_PLAIN:
            opaque.append(key)
        else:
            fields[key] = data
    return fields, opaque


def _tensor(archive: Zip, member: str, name: str, dtype: str, call: Call) -> Tensor:
    """Locate the tensor that `call` rebuilds, and check that it lies within its storage."""
    _, start, shape, strides = call.args[: torchpickle.LOCATION_ARGUMENTS]
    is_valid = is_shape([start]) and is_shape(shape) and is_shape(strides)
    if not is_valid or len(shape) != len(strides):
        raise FormatError(f"its tensor {name!r} has no valid shape")
    shape = tuple(shape)
    strides = tuple(strides)
    storage_bytes = archive.members[member].file_size
    if archive.is_compressed(member):
        compressed_member = member
        offset = 0
    else:
        compressed_member = None
        offset = archive.offset(member)
    if dtype in _SUB_BYTE_DTYPES:
        whole = Tensor(name, dtype, shape, item_bytes=1, offset=offset, size=storage_bytes)
        return whole._replace(member=compressed_member, packed_bytes=storage_bytes)

    span = _span(shape, strides)
    item_bytes = item_bytes_of(dtype)
    if item_bytes is None:
        # The file doesn't state an unknown dtype's width, but most tensors fill their storage.
        item_bytes = max(1, storage_bytes // max(1, start + span))
    if span:
        if (start + span) * item_bytes > storage_bytes:
            raise FormatError(f"its tensor {name!r} reaches past its storage")
        offset += start * item_bytes
    if torchpickle.has_pending_sign_change(call):
        # Its stored signs are not those of its values, so it gets a dtype that is not read.
        dtype += " view"
    if not span or _is_c_order(shape, strides):
        strides = None
    size = span * item_bytes
    return Tensor(name, dtype, shape, item_bytes, offset, size, strides, compressed_member)


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements of the storage lie from a tensor's first to its last, gaps included."""
    if not all(shape):
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def _is_c_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    for length, stride, expected in zip(shape, strides, c_order_strides(shape), strict=True):
        # The stride of an axis with one element is never used.
        if length > 1 and stride != expected:
            return False
    return True
