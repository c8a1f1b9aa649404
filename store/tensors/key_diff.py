"""The keys that differ between two JSON values, however deep they lie."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

# One line of `diff --json`. Which keys it has depends on what changed.
Change = dict[str, Any]

# A list with more changes than this, such as a log of losses, counts as one value.
_MAX_CHANGES_IN_A_LIST = 10
_PLAIN_KEY = re.compile(r'[^\s.\[\]"]+')
_ABSENT = object()


def changes(old: Any, new: Any, name: str = "") -> Iterator[Change]:
    """The changes at `name` and below it, named like `optimizer.betas[1]`."""
    if old is _ABSENT or new is _ABSENT:
        yield _change(name, old, new)
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from changes(old.get(key, _ABSENT), new.get(key, _ABSENT), _join(name, key))
    elif isinstance(old, list) and isinstance(new, list):
        first = list(itertools.islice(_item_changes(old, new, name), _MAX_CHANGES_IN_A_LIST + 1))
        if len(first) > _MAX_CHANGES_IN_A_LIST:
            yield _change(name, old, new)
        else:
            yield from first
    elif not are_equal(old, new):
        yield _change(name, old, new)


def are_equal(one: Any, other: Any) -> bool:
    """Unlike ==, it tells 1 from 1.0 and True, and 0.0 from -0.0."""
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def _item_changes(old: list[Any], new: list[Any], name: str) -> Iterator[Change]:
    pairs = itertools.zip_longest(old, new, fillvalue=_ABSENT)
    for index, (before, after) in enumerate(pairs):
        yield from changes(before, after, f"{name}[{index}]")


def _join(name: str, key: str) -> str:
    if not _PLAIN_KEY.fullmatch(key):
        return f"{name}[{json.dumps(key, ensure_ascii=False)}]"
    return f"{name}.{key}" if name else key


def _change(name: str, old: Any, new: Any) -> Change:
    change = {"what": "key", "name": name or "."}
    if old is _ABSENT:
        return change | {"change": "added", "new": new}
    if new is _ABSENT:
        return change | {"change": "removed", "old": old}
    return change | {"change": "changed", "old": old, "new": new}
