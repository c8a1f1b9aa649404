"""Dotted names, such as `model.layers.0.weight`, for the things inside a pickle."""

from collections.abc import Collection
from typing import Any

from runstow.store.tensors.formats.pickles import Call

MAX_NAME_CHARS = 1000
# A pickled nn.Module keeps its parts under these keys. Names leave them out, as a state_dict does.
MODULE_KEYS = ("_modules", "_parameters", "_buffers")


def key_label(key: Any) -> str:
    """A key as a part of a name."""
    if isinstance(key, tuple):
        return "(" + ", ".join(key_label(part) for part in key) + ")"
    if isinstance(key, str | bytes):
        return str(key[:MAX_NAME_CHARS])
    if isinstance(key, Call):
        return "?"
    return str(key)


def is_kept_in_names(key: Any) -> bool:
    """Whether the names of the tensors under `key` say what it is."""
    return type(key) is str and key != "" and key not in MODULE_KEYS


def join(name: str, key: Any) -> str:
    """The name of what lies under `key` in the object called `name`, cut to a bounded length."""
    joined = key_label(key)
    if name:
        joined = f"{name}.{joined}"
    return joined[:MAX_NAME_CHARS]


def unused_name(name: str, taken: Collection[str]) -> str:
    """`name`, with a number added if it is already taken."""
    while name in taken:
        name = f"{name}#{len(taken)}"
    return name
