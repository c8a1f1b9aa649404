"""All in a torch file that is no tensor, by path: what `show` and `diff` list as fields."""

from typing import Any

from runstow.store.tensors.formats import pickles, torchzip
from runstow.store.tensors.formats.digests import Digester
from runstow.store.tensors.formats.pickles import Call, Mapping
from runstow.store.tensors.formats.zips import Zip

MAX_LEAVES = 100_000
_MAX_PARTS_OF_A_LEAF = 2000
_WRAPPER_SUBCLASS = "torch._utils._rebuild_wrapper_subclass"


def read(archive: Zip) -> dict[str, Any]:
    """Plain values as they are; any other object as `<its class and a digest of its data>`."""
    file = torchzip.load(archive)
    digester = Digester(file, reads_storages=False)
    found: dict[str, Any] = {}
    stack = [("", file.pickle.value)]
    expanded: dict[int, Any] = {}  # it keeps each object alive, so that no id is used again
    repeated_parts = 0
    budget = 2 * pickles.MAX_OBJECTS
    while stack and len(found) < MAX_LEAVES:
        name, item = stack.pop()
        if isinstance(item, Call) and id(item.args) in file.names:
            continue
        granted = min(_MAX_PARTS_OF_A_LEAF, budget)
        allowance = [granted]
        value = torchzip.plain(item, allowance, 0)
        budget -= granted - max(0, allowance[0])
        if value is torchzip.NOT_PLAIN or (isinstance(value, dict) and not name):
            # What is met again is shown as a digest, except a tied parameter or subclass.
            is_repeat = id(item) in expanded
            may_expand = not is_repeat or (isinstance(item, Call) and repeated_parts < MAX_LEAVES)
            parts = _parts(name, item) if may_expand else None
            if parts is not None:
                expanded[id(item)] = item
                if is_repeat:
                    repeated_parts += len(parts)
                stack.extend(reversed(parts))
                continue
            value = f"<{_kind(item)} {digester.hexdigest(item)[:8]}>"
        found[torchzip.unused_name(name or "value", found)] = value
    if stack:
        rest = f"<{len(stack):,} more {digester.hexdigest(stack)[:8]}>"
        found[torchzip.unused_name("...", found)] = rest
    return found


def _parts(name: str, item: Any) -> list[tuple[str, Any]] | None:
    """What an object holds, by name; None if it is shown as one value."""
    if isinstance(item, Call):
        wrapped = torchzip.unwrap(item)
        if wrapped is None:
            return None
        inner, states = wrapped
        parts = []
        # A wrapper subclass, such as DTensor, has all its data in its attributes.
        if not (states and isinstance(inner, Call) and inner.name == _WRAPPER_SUBCLASS):
            parts.append((name, inner))
        for state in states:
            parts += _items(name, state) if isinstance(state, dict) else [(name, state)]
        return parts
    if isinstance(item, dict):
        parts = _items(name, item)
        if isinstance(item, Mapping) and isinstance(item.state, dict):
            attributes = {key: part for key, part in item.state.items() if key != "_metadata"}
            parts += _items(name, attributes)
        return parts
    if not isinstance(item, list | tuple):
        return None
    # A long list of numbers is one value, not thousands.
    if not any(isinstance(part, Call | dict | list | tuple) for part in item):
        return None
    return [(torchzip.join(name, index), part) for index, part in enumerate(item)]


def _items(name: str, items: dict[Any, Any]) -> list[tuple[str, Any]]:
    return [(torchzip.join(name, key), part) for key, part in items.items()]


def _kind(item: Any) -> str:
    kind = item.name if isinstance(item, Call | Mapping) else type(item).__name__
    return kind.rpartition(".")[2][:60].strip("_")
