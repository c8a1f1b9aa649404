"""What `torch.save` writes: a zip of a pickle, and a member for each storage."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.tensors.formats import pickles
from runstow.store.tensors.formats.pickles import Call, Mapping, Name
from runstow.store.tensors.formats.tensor import ITEM_BYTES, MAX_TENSORS, Contents, Tensor, is_shape
from runstow.store.tensors.formats.zips import Zip

MAX_DEPTH = 64
_MAX_PLAIN_VALUES = 100_000
_MAX_NAME_CHARS = 1000
_MAX_REPEATED_PARTS = 20_000
_STORAGES = {
    "Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
    "QInt8": "qint8", "QUInt8": "quint8", "QInt32": "qint32",
    "QUInt4x2": "quint4x2", "QUInt2x4": "quint2x4",
}  # fmt: skip
# torch's other dtypes, whose values are not read. int1 to int7 take a whole byte each.
_UNREAD_ITEM_BYTES = {
    **dict.fromkeys(["qint8", "quint8", "quint4x2", "quint2x4", "float4_e2m1fn_x2"], 1),
    **dict.fromkeys(["bits8", "bits1x8", "bits2x4", "bits4x2"], 1),
    **{f"{kind}{bits}": 1 for kind in ("int", "uint") for bits in range(1, 8)},
    "bits16": 2,
    "qint32": 4,
}
_ELEMENTS_PER_BYTE = {"quint4x2": 2, "quint2x4": 4}
# The members that say how the file was written, and nothing of what it holds.
_BOOKKEEPING = (
    "version", "byteorder", ".format_version", ".storage_alignment",
    ".data/version", ".data/serialization_id",
)  # fmt: skip
_REBUILD = "torch._utils._rebuild_"
_DENSE = (f"{_REBUILD}tensor", f"{_REBUILD}tensor_v2", f"{_REBUILD}tensor_v3")
_QUANTIZED = f"{_REBUILD}qtensor"
PARAMETER = f"{_REBUILD}parameter"
_PARAMETER_WITH_STATE = f"{_REBUILD}parameter_with_state"
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_DEVICE_MESH = "torch.distributed.device_mesh.DeviceMesh"
_MODULE_KEYS = ("_modules", "_parameters", "_buffers")
NOT_PLAIN = object()


class TorchFile(NamedTuple):
    """A torch zip's pickle, and the tensors that were found in it."""

    archive: Zip
    folder: str
    pickle: pickles.Pickle
    is_big_endian: bool
    tensors: list[Tensor]
    # Each tensor whose values can be read, by the id of the arguments that rebuild it.
    names: dict[int, str]
    has_exact_names: bool  # no name was cut short, or numbered to tell it from another
    storage_members: set[str]
    unlisted_storages: int


class _Place(NamedTuple):
    """An object in the pickle, and how the search for tensors came to it."""

    name: str
    item: Any
    ancestor_ids: tuple[int, ...] = ()
    is_internal: bool = False  # within torch's own bookkeeping, such as a device mesh


def pickle_member(archive: Zip) -> str | None:
    return next((m for m in archive.members if m.partition("/")[2] == "data.pkl"), None)


def load(archive: Zip) -> TorchFile:
    member = pickle_member(archive)
    if member is None:
        raise FormatError("it is a zip without torch's data.pkl")
    source = archive.open(member)
    if source.size > pickles.MAX_BYTES:
        raise UnsupportedError(f"its pickle is over the limit of {pickles.MAX_BYTES >> 20} MiB")
    pickle = pickles.parse(source.read(0, source.size))
    folder = member.removesuffix("data.pkl")
    storage_members = _storage_members(archive, folder, pickle.persistent_ids)
    if not {f"{folder}version", f"{folder}.data/version"} & archive.members.keys():
        raise FormatError("it lacks its last member, `version`")
    is_big_endian = _is_big_endian(archive, folder)

    tensors: dict[str, Tensor] = {}
    names: dict[int, str] = {}
    has_exact_names = True
    unlisted = set(storage_members)
    for place in _tensor_places(pickle.value):
        call = place.item
        storage = _storage_behind(call)
        if storage is None:
            continue
        dtype, key, _ = storage
        member = f"{folder}data/{key}"
        if member not in storage_members:
            continue
        unlisted.discard(member)
        if place.is_internal:
            continue
        name = unused_name(place.name or "tensor", tensors)
        if name not in (place.name, "tensor") or len(name) >= _MAX_NAME_CHARS:
            has_exact_names = False
        tensor = _tensor(archive, member, name, dtype, call)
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
    """An exception while saving leaves a valid zip that lacks some of these."""
    members = set()
    for identity in persistent_ids:
        storage = storage_of(identity)
        if storage is None:
            continue
        dtype, key, elements = storage
        info = archive.members.get(f"{folder}data/{key}")
        if info is None or info.file_size < elements * ITEM_BYTES.get(dtype, 1):
            raise FormatError(f"its storage {key[:40]!r} is missing or short")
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


def read(archive: Zip) -> Contents:
    file = load(archive)
    value = file.pickle.value
    fields, opaque = dict[str, Any](), list[str]()
    for key, item in value.items() if isinstance(value, dict) else ():
        if isinstance(key, str) and len(fields) + len(opaque) < 1000:
            data = plain(item, [_MAX_PLAIN_VALUES // min(len(value), 100)], 0)
            if data is NOT_PLAIN:
                opaque.append(key)
            else:
                fields[key] = data
    known = file.storage_members | {file.folder + name for name in ("data.pkl", *_BOOKKEEPING)}
    extras = [
        # The folder is named after the file, so it is no part of what the file holds.
        extra._replace(label=extra.label.replace(f"member {file.folder}", "member ", 1))
        for extra in archive.extras(member for member in archive.members if member not in known)
    ]
    return Contents(
        "torch", file.tensors, fields, tuple(opaque), tuple(extras), file.unlisted_storages
    )


def storage_of(identity: Any) -> tuple[str, str, int] | None:
    match identity:
        case ("storage", Name() as kind, str() as key, _, int() as elements):
            label = kind.rpartition(".")[2].removesuffix("Storage")
            return _STORAGES.get(label, "uint8" if label == "Untyped" else label), key, elements
    return None


def _storage_behind(call: Call) -> tuple[str, str, int] | None:
    if len(call.args) < 4 or not isinstance(call.args[0], Call):
        return None
    return storage_of(call.args[0].args)


def key_label(key: Any) -> str:
    """A key as a part of a name."""
    if isinstance(key, tuple):
        return "(" + ", ".join(key_label(part) for part in key) + ")"
    if isinstance(key, str | bytes):
        return str(key[:_MAX_NAME_CHARS])
    return "?" if isinstance(key, Call) else str(key)


def is_kept_in_names(key: Any) -> bool:
    """Whether the names of the tensors under `key` say what it is."""
    return type(key) is str and key != "" and key not in _MODULE_KEYS


def join(name: str, key: Any) -> str:
    label = key_label(key)
    return (f"{name}.{label}" if name else label)[:_MAX_NAME_CHARS]


def unused_name(name: str, taken: dict[str, Any]) -> str:
    while name in taken:
        name = f"{name}#{len(taken)}"
    return name


def unwrap(call: Call) -> tuple[Any, list[Any]] | None:
    """The tensor inside a parameter or a tensor subclass, and the dicts of its attributes."""
    if call.name == PARAMETER and call.args:
        return call.args[0], []
    if call.name not in (_PARAMETER_WITH_STATE, _SUBCLASS) or len(call.args) < 4:
        return None
    inner, _, arguments, state = call.args[:4]
    if call.name == _SUBCLASS:
        if not (isinstance(inner, Name) and isinstance(arguments, tuple)):
            return None
        inner = Call(inner, arguments)
    # A class with slots has a pair of dicts, of which either may be None.
    states = state if isinstance(state, tuple) and len(state) == 2 else (state,)
    return inner, [part for part in states if part is not None]


def _parts(item: Any) -> list[tuple[Any, Any]]:
    """What an object holds, with a key for each part. The key None adds nothing to a name."""
    if isinstance(item, list | tuple):
        return list(enumerate(item))
    if isinstance(item, dict):
        parts: list[tuple[Any, Any]] = [
            (None if key in _MODULE_KEYS else key_label(key), part) for key, part in item.items()
        ]
        if isinstance(item, Mapping):
            parts.append((None, item.state))
        return parts
    wrapped = unwrap(item)
    if wrapped:
        inner, states = wrapped
        return [(None, part) for part in (inner, *states)]
    if item.name == f"{_REBUILD}nested_tensor":
        return list(zip(("values", "sizes", "strides", "offsets"), item.args, strict=False))
    if item.name == f"{_REBUILD}sparse_tensor":
        match item.args:
            case (_, (indices, Call() as values, Call(name="torch.Size"), *_)):
                return [("indices", indices), ("values", values)]
            case (_, (compressed, indices, values, _)):
                return [
                    ("compressed_indices", compressed),
                    ("indices", indices),
                    ("values", values),
                ]
    return [(None, part) for part in (*item.args, item.state, item.items)]


def _tensor_places(value: Any) -> Iterator[_Place]:
    """Each call that rebuilds a tensor from a storage, in the order of the pickle."""
    stack = [_Place("", value)]
    visited: dict[int, Any] = {}  # it keeps each object alive, so that no id is used again
    found = repeated_parts = 0
    while stack:
        place = stack.pop()
        item = place.item
        if not isinstance(item, Call | dict | list | tuple):
            continue
        if isinstance(item, Call) and item.name in (*_DENSE, _QUANTIZED):
            found += 1
            if found > MAX_TENSORS:
                raise UnsupportedError(f"it is over the limit of {MAX_TENSORS:,} tensors")
            yield place
            if item.name != _QUANTIZED:
                continue
        if id(item) in place.ancestor_ids or len(place.ancestor_ids) > MAX_DEPTH:
            continue
        is_repeat = id(item) in visited
        if is_repeat and (repeated_parts > _MAX_REPEATED_PARTS or not _is_listed_again(item)):
            continue
        visited[id(item)] = item
        parts = _parts(item)
        if is_repeat:
            repeated_parts += len(parts)
        ancestor_ids = (*place.ancestor_ids, id(item))
        # A mesh's ranks and a quantizer's zero points are often all zeros, and rightly so.
        is_internal = place.is_internal or (
            isinstance(item, Call) and item.name in (_DEVICE_MESH, _QUANTIZED)
        )
        for key, part in reversed(parts):
            if isinstance(part, Call | dict | list | tuple):
                name = place.name if key is None else join(place.name, key)
                stack.append(_Place(name, part, ancestor_ids, is_internal))


def _is_listed_again(item: Any) -> bool:
    """Containers and tensors appear under each of their names. Other objects, which tend to
    refer to each other, appear under the first.
    """
    return not isinstance(item, Call) or item.name.startswith((_REBUILD, _SUBCLASS))


def _tensor(archive: Zip, member: str, name: str, dtype: str, call: Call) -> Tensor:
    start, shape, strides = call.args[1:4]
    is_valid = is_shape([start]) and is_shape(shape) and is_shape(strides)
    if not is_valid or len(shape) != len(strides):
        raise FormatError(f"its tensor {name!r} has no valid shape")
    if call.name.endswith("_v3") and len(call.args) > 6 and isinstance(call.args[6], Name):
        dtype = call.args[6].removeprefix("torch.")
    storage_bytes = archive.members[member].file_size
    compressed = member if archive.is_compressed(member) else None
    offset = 0 if compressed else archive.offset(member)
    if dtype in _ELEMENTS_PER_BYTE:
        whole = Tensor(name, dtype, tuple(shape), 1, offset, storage_bytes, member=compressed)
        return whole._replace(packed_bytes=storage_bytes)

    pairs = list(zip(shape, strides, strict=True))
    span = 1 + sum((length - 1) * stride for length, stride in pairs) if all(shape) else 0
    item = ITEM_BYTES.get(dtype) or _UNREAD_ITEM_BYTES.get(dtype)
    if item is None:
        # The file doesn't state an unknown dtype's width, but most tensors fill their storage.
        item = max(1, storage_bytes // max(1, start + span))
    if span and (start + span) * item > storage_bytes:
        raise FormatError(f"its tensor {name!r} reaches past its storage")
    if any(
        isinstance(flags, dict) and (flags.get("conj") or flags.get("neg"))
        for flags in call.args[6:]
    ):
        dtype += " view"  # its stored signs are not its values', so it is not read
    is_c_order = all(n <= 1 or s == math.prod(shape[i + 1 :]) for i, (n, s) in enumerate(pairs))
    if span:
        offset += start * item
    order = None if is_c_order or not span else tuple(strides)
    return Tensor(name, dtype, tuple(shape), item, offset, span * item, order, compressed)


def plain(value: Any, budget: list[int], depth: int) -> Any:
    """`value` as JSON-like data, if that is all it is, and it is small."""
    budget[0] -= 1 + (len(value) // 100 if isinstance(value, str) else 0)
    if budget[0] < 0 or depth > 16 or isinstance(value, Name):
        return NOT_PLAIN
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Call) and value.name == "torch.torch_version.TorchVersion" and value.args:
        return plain(value.args[0], budget, depth + 1)
    if not isinstance(value, dict | list | tuple):
        return NOT_PLAIN
    items = []
    for item in value.values() if isinstance(value, dict) else value:
        items.append(plain(item, budget, depth + 1))
        if items[-1] is NOT_PLAIN:
            return NOT_PLAIN
    if not isinstance(value, dict):
        return items
    is_keyed = all(isinstance(key, str | int) for key in value)
    return dict(zip(value, items, strict=True)) if is_keyed else NOT_PLAIN
