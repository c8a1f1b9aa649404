"""What `torch.save` wrote before 1.6, and still does on request: five pickles, then the storages.

The pickles are a magic number, a version, facts about the machine, the saved object, and the keys
of its storages. Each storage is its number of elements, in eight bytes, and then the elements.
"""

from typing import Any

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system.source import Source, check_range
from runstow.store.tensors.formats import pickles, picklewalk, torchpickle, torchzip

_HEADER_PICKLES = 3
_COUNT_BYTES = 8


def check(source: Source) -> None:
    """Raise unless the file has all the storages that its object refers to, at their full size."""
    walker = picklewalk.Walker(source)
    object_offset = 0
    for _ in range(_HEADER_PICKLES):
        object_offset = walker.end_of(object_offset)
    keys_offset = walker.end_of(object_offset)
    offset = walker.end_of(keys_offset)
    storages = _storages(pickles.read(source, object_offset, keys_offset).persistent_ids)
    keys = pickles.read(source, keys_offset, offset).value
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise FormatError("its list of storages is malformed")
    for key in keys:
        if key not in storages:
            raise UnsupportedError(f"its storage {key[:40]!r} is of a kind that is not read")
        offset = _end_of_storage(source, offset, storages[key])
    check_range(source, 0, offset)


def _storages(persistent_ids: list[Any]) -> dict[str, torchpickle.Storage]:
    """The storages by key. If one is named twice, torch writes it as it was first named."""
    storages: dict[str, torchpickle.Storage] = {}
    for persistent_id in persistent_ids:
        # These ids have a sixth part, which describes a view and does not change the storage.
        is_long = isinstance(persistent_id, tuple) and len(persistent_id) == 6
        storage = torchpickle.storage_of(persistent_id[:5]) if is_long else None
        if storage:
            storages.setdefault(storage.key, storage)
    return storages


def _end_of_storage(source: Source, offset: int, storage: torchpickle.Storage) -> int:
    item_bytes = torchzip.item_bytes_of(storage.dtype)
    if item_bytes is None:
        raise UnsupportedError(f"it has a storage of the unknown type {storage.dtype[:40]!r}")
    elements = int.from_bytes(source.read(offset, _COUNT_BYTES), "little")
    if elements != storage.elements:
        raise FormatError(f"its storage {storage.key[:40]!r} has the wrong size")
    return offset + _COUNT_BYTES + elements * item_bytes
