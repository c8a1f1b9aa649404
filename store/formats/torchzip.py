"""What `torch.save` writes: a zip of a pickle, and a member for each storage."""

import math
from collections.abc import Iterator
from typing import Any

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.formats import pickles
from runstow.store.formats.pickles import Call, Name
from runstow.store.formats.tensor import ITEM_BYTES, MAX_TENSORS, Contents, Tensor, is_shape
from runstow.store.formats.zips import Zip

MAX_DEPTH = 64
_MAX_PLAIN_VALUES = 100_000
_MAX_NAME_CHARS = 1000
_STORAGES = {
    "Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
}  # fmt: skip
NOT_PLAIN = object()


def pickle_member(archive: Zip) -> str | None:
    return next((m for m in archive.members if m.partition("/")[2] == "data.pkl"), None)


def parse(archive: Zip) -> tuple[Any, list[Any], str]:
    """The pickle's value, the storages that it names, and the folder that has them."""
    member = pickle_member(archive)
    if member is None:
        raise FormatError("it is a zip without torch's data.pkl")
    source = archive.open(member)
    if source.size > pickles.MAX_BYTES:
        raise UnsupportedError(f"its pickle is over the limit of {pickles.MAX_BYTES >> 20} MiB")
    return *pickles.parse(source.read(0, source.size)), member.removesuffix("data.pkl")


def read(archive: Zip) -> Contents:
    value, storages, folder = parse(archive)
    # An exception while saving leaves a valid zip that lacks members.
    for storage in storages:
        if described := storage_of(storage):
            dtype, key, elements = described
            info = archive.members.get(f"{folder}data/{key}")
            if info is None or info.file_size < elements * ITEM_BYTES.get(dtype, 1):
                raise FormatError(f"its storage {key[:40]!r} is missing or short")
    if not {f"{folder}version", f"{folder}.data/version"} & archive.members.keys():
        raise FormatError("it lacks its last member, `version`")
    tensors: dict[str, Tensor] = {}
    for name, call in _tensor_calls(value):
        if tensor := _tensor(archive, folder, name, call):
            name = f"{name}#{len(tensors)}" if name in tensors else name
            tensors[name] = tensor._replace(name=name)
    fields, opaque = dict[str, Any](), list[str]()
    for key, item in value.items() if isinstance(value, dict) else ():
        if isinstance(key, str) and len(fields) + len(opaque) < 1000:
            data = plain(item, [_MAX_PLAIN_VALUES // min(len(value), 100)], 0)
            if data is NOT_PLAIN:
                opaque.append(key)
            else:
                fields[key] = data
    return Contents("torch", list(tensors.values()), fields, tuple(opaque))


def storage_of(identity: Any) -> tuple[str, str, int] | None:
    match identity:
        case ("storage", Name() as kind, str() as key, _, int() as elements):
            label = kind.rpartition(".")[2].removesuffix("Storage")
            return _STORAGES.get(label, "uint8" if label == "Untyped" else label), key, elements
    return None


def _tensor_calls(value: Any) -> Iterator[tuple[str, Call]]:
    stack, seen, found = [("", value, 0)], set(), 0
    while stack:
        name, item, depth = stack.pop()
        if isinstance(item, Call) and item.name.startswith("torch._utils._rebuild_tensor"):
            if (found := found + 1) > MAX_TENSORS:
                raise UnsupportedError(f"it is over the limit of {MAX_TENSORS:,} tensors")
            yield name or "tensor", item
            continue
        if id(item) in seen or depth > MAX_DEPTH:
            continue
        seen.add(id(item))
        children: list[tuple[Any, Any]]
        if isinstance(item, Call):  # a parameter, a module or another wrapper adds no name
            is_subclass = item.name == "torch._tensor._rebuild_from_type_v2" and len(item.args) > 2
            inner = [Call(item.args[0], item.args[2])] if is_subclass else item.args[:16]
            children = [(None, child) for child in (*inner, item.state, item.items)]
        else:
            children = (
                list(item.items() if isinstance(item, dict) else enumerate(item))
                if isinstance(item, dict | list | tuple)
                else []
            )
        for key, child in reversed(children):
            if isinstance(child, Call | dict | list | tuple):
                is_named = isinstance(key, str | int) and key not in (
                    "_modules",
                    "_parameters",
                    "_buffers",
                )
                path = (
                    f"{name}.{str(key)[:_MAX_NAME_CHARS]}".removeprefix(".") if is_named else name
                )
                stack.append((path[:_MAX_NAME_CHARS], child, depth + 1))


def _tensor(archive: Zip, folder: str, name: str, call: Call) -> Tensor | None:
    if len(call.args) < 4 or not isinstance(call.args[0], Call):
        return None
    storage, (start, shape, strides) = storage_of(call.args[0].args), call.args[1:4]
    member = f"{folder}data/{storage[1]}" if storage else ""
    if not storage or member not in archive.members:
        return None
    if not (is_shape([start]) and is_shape(shape) and is_shape(strides)) or len(shape) != len(
        strides
    ):
        raise FormatError(f"its tensor {name!r} has no valid shape")
    dtype = storage[0]
    if call.name.endswith("_v3") and len(call.args) > 6 and isinstance(call.args[6], Name):
        dtype = call.args[6].removeprefix("torch.")
    item, pairs = ITEM_BYTES.get(dtype, 1), list(zip(shape, strides, strict=True))
    span = 1 + sum((length - 1) * stride for length, stride in pairs) if all(shape) else 0
    if span and (start + span) * item > archive.members[member].file_size:
        raise FormatError(f"its tensor {name!r} reaches past its storage")
    if any(
        isinstance(flags, dict) and (flags.get("conj") or flags.get("neg"))
        for flags in call.args[6:]
    ):
        dtype += " view"  # its stored signs are not its values', so it is not read
    is_c_order = all(n <= 1 or s == math.prod(shape[i + 1 :]) for i, (n, s) in enumerate(pairs))
    compressed = member if archive.is_compressed(member) else None
    offset = (0 if compressed else archive.offset(member)) + (start * item if span else 0)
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
