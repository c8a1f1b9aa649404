"""The artifact store. The names in `__all__` are its public interface; submodules are not."""

from runstow.store.api import Store
from runstow.store.errors import (
    ConflictError,
    DamageError,
    ExpiredError,
    InputError,
    NoSpaceError,
    NotFoundError,
    RemoteError,
    RunstowError,
)
from runstow.store.history.entry import Entry

__all__ = [
    "ConflictError",
    "DamageError",
    "Entry",
    "ExpiredError",
    "InputError",
    "NoSpaceError",
    "NotFoundError",
    "RemoteError",
    "RunstowError",
    "Store",
]
