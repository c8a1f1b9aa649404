"""What `ls` lists: the refs that a prefix or a glob matches, and the order of their entries."""

import fnmatch
import re
from collections.abc import Iterator

from runstow.store.core.root import Root
from runstow.store.history import metrics, refs
from runstow.store.history.entry import Entry
from runstow.store.history.refs import Ref

_WILDCARD = re.compile(r"[*?\[]")


def matching(root: Root, pattern: str, *, pins: bool) -> Iterator[Ref]:
    """The refs whose names start with `pattern`. Only if none has content is it read as a glob."""
    literal = list(refs.each(root, pattern, pins))
    wildcard = _WILDCARD.search(pattern)
    if not wildcard or any(ref.live_tip() for ref in literal):
        return iter(literal)
    parts = pattern.split("/")
    if pattern.endswith("/"):  # It stands for all below: one part, or more.
        parts[-1:] = ["*", "**"]
    candidates = refs.each(root, pattern[: wildcard.start()], pins)
    return (ref for ref in candidates if _matches(ref.name.split("/"), parts))


def _matches(name: list[str], pattern: list[str]) -> bool:
    """`**` is any number of parts. A part also matches itself, as `lr[0.1]` must."""
    ends = {0}  # how many of the name's parts the pattern so far can have taken
    for part in pattern:
        if part == "**":
            ends = set(range(min(ends), len(name) + 1))
        else:
            ends = {end + 1 for end in ends if end < len(name) and _is_match(name[end], part)}
        if not ends:
            return False
    return len(name) in ends


def _is_match(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def entries_of(ref: Ref, best_by: str | None, *, highest: bool) -> list[Entry]:
    """A ref's tips, or its best entry by the key `best_by` if any has that key."""
    tips_by_hash = {tip.hash: tip for tip in ref.tips() if tip.is_live}
    if tips_by_hash and best_by is not None:
        from runstow.store.history.ranking import Ranking

        leader = Ranking(ref).leader(best_by, highest=highest)
        if leader:
            return [leader]
    return list(tips_by_hash.values())


def in_order(entries: list[Entry], key: str | None, *, reverse: bool) -> list[Entry]:
    """By name, or by the number under `key`. Those without one are last in either direction."""
    if key is None:
        return sorted(entries, key=lambda entry: entry.ref, reverse=reverse)
    scored = []
    others = []
    for entry in sorted(entries, key=lambda entry: entry.ref):
        value = metrics.value_of(entry, key)
        if value is None:
            others.append(entry)
        else:
            scored.append((value, entry))
    scored.sort(key=lambda pair: pair[0], reverse=reverse)
    return [entry for _, entry in scored] + others
