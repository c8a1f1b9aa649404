"""What a reader of all refs needs of each group of logs, cached until one of those logs changes.

Each use looks at the inode, size and ctime of every log, so writers need not know of the cache.
"""

import marshal
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypedDict, TypeVar

from blake3 import blake3

from runstow.store.core.caches import Cache, is_settled
from runstow.store.core.root import Root
from runstow.store.history import listing, refs
from runstow.store.history.listing import Folder, LogState
from runstow.store.history.refs import Ref
from runstow.store.system import progress
from runstow.store.system.paths import path_key

_T = TypeVar("_T")
# One new record has this many logs read again, at most and on average.
_LOGS_PER_GROUP = 128
# Less than this is read about as quickly as its summary would be.
_MIN_CACHED_BYTES = 8192


class Group(NamedTuple):
    """Some refs of one folder, and the state that their logs were in before anything was read."""

    folder: str
    number: int
    logs: list[LogState]

    def escaped_names(self) -> set[str]:
        return {listing.escaped_name(self.folder, file_name) for file_name, _, _, _ in self.logs}

    def refs(self, root: Root) -> list[Ref]:
        return [refs.at(root, escaped) for escaped in sorted(self.escaped_names())]


def groups_in(root: Root, folder: Folder) -> list[Group]:
    """A large folder is split by the hashes of its names, so that a new ref changes one group."""
    logs = listing.states(root, folder)
    if len(logs) <= _LOGS_PER_GROUP:
        return [Group(folder.escaped, 0, logs)]
    count = 1 << (len(logs) // _LOGS_PER_GROUP).bit_length()
    groups = [Group(folder.escaped, number, []) for number in range(count)]
    for log in logs:
        groups[zlib.crc32(os.fsencode(log[0])) % count].logs.append(log)
    return groups


def all_groups(root: Root) -> Iterator[Group]:
    """Those of all refs and pins."""
    for folder in listing.folders(root, "", pins=True):
        yield from groups_in(root, folder)


class _Cached(TypedDict, Generic[_T]):
    """A summary, and a hash of the state of the logs that it was made from."""

    logs: str
    summary: _T


class Summaries(Generic[_T]):
    """One kind of summary. `summarize` reads nothing but the refs' logs, and returns plain JSON.

    If what it returns is ever changed, so must `name` be.
    """

    def __init__(self, root: Root, name: str, summarize: Callable[[list[Ref]], _T]) -> None:
        self._root = root
        self._cache: Cache[_Cached[_T]] = Cache(root, name)
        self._summarize = summarize
        self._started = root.clock.now()

    def of(self, group: Group) -> _T:
        progress.advance()
        if sum([size_bytes for _, _, size_bytes, _ in group.logs]) < _MIN_CACHED_BYTES:
            return self._summarize(group.refs(self._root))
        key = path_key(f"{group.folder}/{group.number}")
        # Version 2 is the last in which equal values always give equal bytes.
        state = blake3(marshal.dumps(group.logs, 2)).hexdigest(16)
        cached = self._cache.read(key)
        if cached and cached["logs"] == state:
            return cached["summary"]
        summary = self._summarize(group.refs(self._root))
        ctimes_ns = (ctime_ns for _, _, _, ctime_ns in group.logs)
        if all(is_settled(ctime_ns, self._started) for ctime_ns in ctimes_ns):
            self._cache.write({"logs": state, "summary": summary}, key)
        return summary
