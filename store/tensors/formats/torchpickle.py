"""How torch pickles storages, tensors and parameters, and the search for them in a pickle.

A tensor is pickled as a call of one of the `_rebuild_*` functions in `torch._utils`, whose
arguments start with `(storage, storage_offset, shape, strides)`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from runstow.store.errors import UnsupportedError
from runstow.store.tensors.formats import keypaths
from runstow.store.tensors.formats.pickles import CONTAINERS, Call, Mapping, Name
from runstow.store.tensors.formats.tensor import MAX_TENSORS

MAX_DEPTH = 64
_MAX_REPEATED_PARTS = 20_000

# How many of a tensor's arguments say where its values lie.
LOCATION_ARGUMENTS = 4
# The later arguments are requires_grad and the hooks, then the dtype (only in v3) and the flags.
_OPTIONS_START = LOCATION_ARGUMENTS + 2

_REBUILD = "torch._utils._rebuild_"
PARAMETER = f"{_REBUILD}parameter"
WRAPPER_SUBCLASS = f"{_REBUILD}wrapper_subclass"
_PARAMETER_WITH_STATE = f"{_REBUILD}parameter_with_state"
_NESTED = f"{_REBUILD}nested_tensor"
_SPARSE = f"{_REBUILD}sparse_tensor"
_QUANTIZED = f"{_REBUILD}qtensor"
_TENSOR_V3 = f"{_REBUILD}tensor_v3"
_FROM_STORAGE = (f"{_REBUILD}tensor", f"{_REBUILD}tensor_v2", _TENSOR_V3, _QUANTIZED)
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
_DEVICE_MESH = "torch.distributed.device_mesh.DeviceMesh"

# The dtype of each of torch's storage classes, by its name without "Storage".
_STORAGE_DTYPES = {
    "Untyped": "uint8",
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    "QUInt4x2": "quint4x2",
    "QUInt2x4": "quint2x4",
}


class Storage(NamedTuple):
    """A flat array that tensors are views of. Its bytes are in the zip member `data/KEY`."""

    dtype: str
    key: str
    elements: int


class Unwrapped(NamedTuple):
    """The tensor inside a parameter or a tensor subclass, and the dicts of its attributes."""

    tensor: Any
    states: list[Any]


class Place(NamedTuple):
    """An object in the pickle, and how the search for tensors came to it."""

    name: str
    item: Any
    ancestor_ids: tuple[int, ...] = ()
    is_internal: bool = False  # Whether it is in torch's own bookkeeping, such as a device mesh.


def storage_of(persistent_id: Any) -> Storage | None:
    """The storage that a persistent id refers to, or None if it refers to something else."""
    match persistent_id:
        case ("storage", Name() as class_name, str() as key, _, int() as elements):
            label = class_name.rpartition(".")[2].removesuffix("Storage")
            return Storage(_STORAGE_DTYPES.get(label, label), key, elements)
    return None


def storage_behind(tensor: Call) -> Storage | None:
    """The storage that a tensor is a view of."""
    if len(tensor.args) < LOCATION_ARGUMENTS:
        return None
    storage = tensor.args[0]
    if not isinstance(storage, Call):
        return None
    return storage_of(storage.args)


def dtype_of(tensor: Call, storage: Storage) -> str:
    """A tensor's dtype. Newer dtypes have no storage class, so the tensor states them itself."""
    if tensor.name == _TENSOR_V3 and len(tensor.args) > _OPTIONS_START:
        dtype = tensor.args[_OPTIONS_START]
        if isinstance(dtype, Name):
            return dtype.removeprefix("torch.")
    return storage.dtype


def has_pending_sign_change(tensor: Call) -> bool:
    """Whether a tensor is a lazily conjugated or negated view of its storage."""
    for flags in tensor.args[_OPTIONS_START:]:
        if isinstance(flags, dict) and (flags.get("conj") or flags.get("neg")):
            return True
    return False


def requires_grad(call: Call) -> bool:
    """Whether a tensor or a parameter was saved as requiring gradients."""
    # A parameter's arguments start with `(data, requires_grad)`.
    position = 1 if call.name == PARAMETER else LOCATION_ARGUMENTS
    return len(call.args) > position and call.args[position] is True


def unwrap(call: Call) -> Unwrapped | None:
    """Take a parameter or a tensor subclass apart; None if `call` is neither."""
    if call.name == PARAMETER and call.args:
        return Unwrapped(call.args[0], states=[])
    if call.name not in (_PARAMETER_WITH_STATE, _SUBCLASS) or len(call.args) < 4:
        return None
    # The arguments are `(data, requires_grad, hooks, state)` for a parameter, and
    # `(function, type, arguments, state)` for a subclass.
    inner, _, arguments, state = call.args[:4]
    if call.name == _SUBCLASS:
        if not (isinstance(inner, Name) and isinstance(arguments, tuple)):
            return None
        inner = Call(inner, arguments)
    # A class with slots has a pair of dicts, of which either may be None.
    is_pair = isinstance(state, tuple) and len(state) == 2
    states = state if is_pair else (state,)
    return Unwrapped(inner, [part for part in states if part is not None])


def find_tensors(value: Any) -> Iterator[Place]:
    """Each call that rebuilds a tensor from a storage, in the order of the pickle."""
    stack = [Place("", value)]
    visited: dict[int, Any] = {}  # It keeps each object alive, so that no id is used again.
    found = 0
    repeated_parts = 0
    while stack:
        place = stack.pop()
        item = place.item
        if not isinstance(item, CONTAINERS):
            continue
        if isinstance(item, Call) and item.name in _FROM_STORAGE:
            found += 1
            if found > MAX_TENSORS:
                raise UnsupportedError(f"it is over the limit of {MAX_TENSORS:,} tensors")
            yield place
            # Only a quantized tensor holds further tensors: its scales and zero points.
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
        stack.extend(reversed(_places_within(place, parts)))


def _places_within(place: Place, parts: list[tuple[Any, Any]]) -> list[Place]:
    """A place for each of an object's parts that could hold a tensor."""
    item = place.item
    ancestor_ids = (*place.ancestor_ids, id(item))
    # A mesh's ranks and a quantizer's zero points are often all zeros, and rightly so.
    is_bookkeeping = isinstance(item, Call) and item.name in (_DEVICE_MESH, _QUANTIZED)
    is_internal = place.is_internal or is_bookkeeping
    places = []
    for key, part in parts:
        if isinstance(part, CONTAINERS):
            name = place.name if key is None else keypaths.join(place.name, key)
            places.append(Place(name, part, ancestor_ids, is_internal))
    return places


def _is_listed_again(item: Any) -> bool:
    """Whether an object that is met a second time is searched again, under its new name.

    Containers and tensors appear under each of their names. Other objects, which tend to refer
    to each other, appear under the first.
    """
    return not isinstance(item, Call) or item.name.startswith((_REBUILD, _SUBCLASS))


def _parts(item: Any) -> list[tuple[Any, Any]]:
    """What an object holds, with a key for each part. The key None adds nothing to a name."""
    if isinstance(item, list | tuple):
        return list(enumerate(item))
    if not isinstance(item, dict):
        return _call_parts(item)
    parts: list[tuple[Any, Any]] = []
    for key, part in item.items():
        label = None if key in keypaths.MODULE_KEYS else keypaths.key_label(key)
        parts.append((label, part))
    if isinstance(item, Mapping):
        parts.append((None, item.state))
    return parts


def _call_parts(call: Call) -> list[tuple[Any, Any]]:
    """`_parts` of an object that is not a list, a tuple or a dict."""
    unwrapped = unwrap(call)
    if unwrapped is not None:
        return [(None, part) for part in (unwrapped.tensor, *unwrapped.states)]
    if call.name == _NESTED:
        return list(zip(("values", "sizes", "strides", "offsets"), call.args, strict=False))
    if call.name == _SPARSE:
        match call.args:
            case (_, (indices, Call() as values, Call(name="torch.Size"), *_)):
                return [("indices", indices), ("values", values)]
            case (_, (compressed, indices, values, _)):
                return [
                    ("compressed_indices", compressed),
                    ("indices", indices),
                    ("values", values),
                ]
    return [(None, part) for part in (*call.args, call.state, call.items)]
