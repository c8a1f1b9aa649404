"""What `ls` lists: the refs that a prefix or a glob matches, and the order of their entries."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from typing import TypedDict

from runstow.store.core import names
from runstow.store.core.checksums import Record
from runstow.store.core.root import Root
from runstow.store.errors import DamageError
from runstow.store.history import listing, metrics, refs, summaries
from runstow.store.history.entry import Entry, Move
from runstow.store.history.refs import Ref

_WILDCARD = re.compile(r"[*?\[]")


class _Tips(TypedDict):
    """What `ls` needs of a group of refs."""

    records: list[Record]
    damaged: list[str]  # by their escaped names


def listed(root: Root, pattern: str, *, pins: bool) -> tuple[list[Entry], Iterable[Ref]]:
    """The tips of the refs that `matching` gives, and those refs whose logs are yet to be read."""
    if _WILDCARD.search(pattern):
        return [], matching(root, pattern, pins=pins)
    above, _, _ = pattern.rpartition("/")
    top = names.escape(above) + "/" if above else ""
    all_tips = summaries.Summaries(root, "tips", _tips_of)
    entries: list[Entry] = []
    unread: list[str] = []
    for folder in listing.folders(root, top, pins=pins):
        # It is None where only the records have the names.
        start = None if folder.escaped.startswith(listing.PINS) else names.unescape(folder.escaped)
        if not pattern or (start and start.startswith(pattern)):
            for group in summaries.groups_in(root, folder):
                tips = all_tips.of(group)
                entries += map(Move, tips["records"])
                unread += tips["damaged"]
        elif start is None or pattern.startswith(start):
            unread += listing.names_in(folder)
    others = (refs.at(root, escaped) for escaped in sorted(unread))
    return entries, (ref for ref in others if ref.name.startswith(pattern))


def _tips_of(group: list[Ref]) -> _Tips:
    tips = _Tips(records=[], damaged=[])
    for ref in group:
        try:
            tips["records"] += [tip.record for tip in _live_tips(ref)]
        except DamageError:
            tips["damaged"].append(ref.escaped)
    return tips


def _live_tips(ref: Ref) -> list[Move]:
    """One for each content."""
    return list({tip.hash: tip for tip in ref.tips() if tip.is_live}.values())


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
    tips = _live_tips(ref)
    if tips and best_by is not None:
        from runstow.store.history.ranking import Ranking

        leader = Ranking(ref).leader(best_by, highest=highest)
        if leader:
            return [leader]
    return list(tips)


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
