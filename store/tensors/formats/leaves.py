"""Everything in a torch file that is not a tensor, by path: the fields of `show` and `diff`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from runstow.store.tensors.formats import keypaths, pickles, plain, torchpickle, torchzip
from runstow.store.tensors.formats.digests import Digester
from runstow.store.tensors.formats.pickles import CONTAINERS, Call, Mapping
from runstow.store.tensors.formats.zips import Zip

MAX_LEAVES = 100_000
_MAX_PARTS_OF_A_LEAF = 2000
_MAX_PARTS_OF_ALL_LEAVES = 2 * pickles.MAX_OBJECTS
_DIGEST_CHARS = 8
_MAX_CLASS_CHARS = 60
_MAX_ATTRIBUTES_OF_AN_OBJECT = 2000

_NamedParts = list[tuple[str, Any]]


class PickledObject(NamedTuple):
    """An object that is not plain data, such as an argparse.Namespace."""

    path: str  # Its name in the file; empty if it is all that the file holds.
    read_attributes: Callable[[], dict[str, Any]]


class Leaves(NamedTuple):
    """A file's values by name, and the objects that some of them stand for."""

    values: dict[str, Any]
    objects: dict[str, PickledObject]


def read(archive: Zip) -> Leaves:
    """List plain values as they are, and any other object as `<its class and a digest>`."""
    file = torchzip.load(archive)
    digester = Digester(file, reads_storages=False)
    converter = _Converter(digester)
    expander = _Expander()
    found: dict[str, Any] = {}
    objects: dict[str, PickledObject] = {}
    stack: _NamedParts = [("", file.pickle.value)]
    while stack and len(found) < MAX_LEAVES:
        name, item = stack.pop()
        if isinstance(item, Call) and id(item.args) in file.names:
            continue
        unique_name = keypaths.unused_name(name or "value", found)
        value = converter.to_plain(item)
        is_top_level_dict = isinstance(value, dict) and not name
        if value is plain.NOT_PLAIN or is_top_level_dict:
            parts = expander.expand(name, item)
            if parts is not None:
                stack.extend(reversed(parts))
                continue
            value = converter.to_label(item)
            read_attributes = functools.partial(converter.attributes, item)
            objects[unique_name] = PickledObject(name, read_attributes)
        found[unique_name] = value
    if stack:
        rest = f"<{len(stack):,} more {digester.hexdigest(stack)[:_DIGEST_CHARS]}>"
        found[keypaths.unused_name("...", found)] = rest
    return Leaves(found, objects)


class _Converter:
    """Turns one file's objects into values to show, and bounds the work for all of them."""

    def __init__(self, digester: Digester) -> None:
        self._digester = digester
        self._remaining_parts = _MAX_PARTS_OF_ALL_LEAVES
        self._remaining_attributes = MAX_LEAVES

    def to_plain(self, item: Any) -> Any:
        """An object as JSON-like data, or NOT_PLAIN."""
        granted = min(_MAX_PARTS_OF_A_LEAF, self._remaining_parts)
        budget = plain.Budget(granted)
        value = plain.convert(item, budget)
        self._remaining_parts -= granted - max(0, budget.remaining)
        return value

    def to_label(self, item: Any) -> str:
        return f"<{_class_name(item)} {self._digester.hexdigest(item)[:_DIGEST_CHARS]}>"

    def attributes(self, item: Any) -> dict[str, Any]:
        """The attributes of an object that consists of nothing else."""
        if not isinstance(item, Call) or item.args or item.items:
            return {}
        if not isinstance(item.state, dict) or not all(type(key) is str for key in item.state):
            return {}
        if len(item.state) > min(_MAX_ATTRIBUTES_OF_AN_OBJECT, self._remaining_attributes):
            return {}
        self._remaining_attributes -= len(item.state)
        attributes = {}
        for key, part in item.state.items():
            value = self.to_plain(part)
            attributes[key] = self.to_label(part) if value is plain.NOT_PLAIN else value
        return attributes


class _Expander:
    """Takes objects apart, and bounds how often it does so for one that is met again."""

    def __init__(self) -> None:
        self._expanded: dict[int, Any] = {}  # It keeps each alive, so that no id is used again.
        self._repeated_parts = 0

    def expand(self, name: str, item: Any) -> _NamedParts | None:
        """What an object holds, by name; None if it is to be shown as one value."""
        is_repeat = id(item) in self._expanded
        # What is met again is shown as a digest, except for a tied parameter or subclass.
        if is_repeat and (not isinstance(item, Call) or self._repeated_parts >= MAX_LEAVES):
            return None
        parts = _parts(name, item)
        if parts is None:
            return None
        self._expanded[id(item)] = item
        if is_repeat:
            self._repeated_parts += len(parts)
        return parts


def _parts(name: str, item: Any) -> _NamedParts | None:
    """What an object holds, by name; None if it is not of a kind that is taken apart."""
    if isinstance(item, Call):
        return _wrapped_parts(name, item)
    if isinstance(item, dict):
        parts = _named_items(name, item)
        if isinstance(item, Mapping) and isinstance(item.state, dict):
            attributes = {key: part for key, part in item.state.items() if key != "_metadata"}
            parts += _named_items(name, attributes)
        return parts
    if not isinstance(item, list | tuple):
        return None
    # A long list of numbers is one value, not thousands.
    if not any(isinstance(part, CONTAINERS) for part in item):
        return None
    return [(keypaths.join(name, index), part) for index, part in enumerate(item)]


def _wrapped_parts(name: str, call: Call) -> _NamedParts | None:
    """The tensor and the attributes of a parameter or a subclass; None for any other object."""
    unwrapped = torchpickle.unwrap(call)
    if unwrapped is None:
        return None
    inner, states = unwrapped
    parts = []
    # A wrapper subclass, such as DTensor, has all its data in its attributes.
    is_wrapper = isinstance(inner, Call) and inner.name == torchpickle.WRAPPER_SUBCLASS
    if not (is_wrapper and states):
        parts.append((name, inner))
    for state in states:
        if isinstance(state, dict):
            parts += _named_items(name, state)
        else:
            parts.append((name, state))
    return parts


def _named_items(name: str, items: dict[Any, Any]) -> _NamedParts:
    return [(keypaths.join(name, key), part) for key, part in items.items()]


def _class_name(item: Any) -> str:
    """The short name of an object's class, or of the function that would build it."""
    full_name = item.name if isinstance(item, Call | Mapping) else type(item).__name__
    _, _, short_name = full_name.rpartition(".")
    return short_name[:_MAX_CLASS_CHARS].strip("_")
