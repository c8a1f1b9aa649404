"""Finding a directory that was repaired, after it has been renamed or moved.

Each repair records its directory's identity, which a rename keeps. After a move to another disk,
and for records without an identity, the size and mtime of a few of its files show where it went.
"""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from runstow.store.system import disk, progress
from runstow.store.system.paths import upwards

_TICK_NS = 12_000_000  # file times lag the clock by up to a tick of the kernel
_WITNESSES_AT_EACH_END = 3


class Origin(NamedTuple):
    """A directory, as the repairs that were made in it recorded it."""

    path: str
    identity: str

    def is_at_its_path(self) -> bool:
        """Whether this very directory is known to be where it was."""
        return bool(self.identity) and disk.identity_of(self.path) == self.identity

    def may_have_moved(self) -> bool:
        if self.identity:
            return not self.is_at_its_path()
        return not os.path.lexists(self.path)


class Witness(NamedTuple):
    """A file that was in a directory, by its path within it."""

    relative: str
    size_bytes: int
    mtime_ns: int

    def is_in(self, folder: str) -> bool:
        try:
            status = os.lstat(folder + self.relative)
        except OSError:
            return False
        return status.st_size == self.size_bytes and status.st_mtime_ns == self.mtime_ns


@dataclass
class Traces:
    """What shows a directory to be the one that was repaired, when its identity does not."""

    last_repair_ns: int
    witnesses: list[Witness]

    def are_in(self, folder: str) -> bool:
        return any(witness.is_in(folder) for witness in self.witnesses)


def witnesses_of(folder: str, files: dict[str, os.stat_result]) -> list[tuple[str, int, int]]:
    """A few files by which to know `folder` later. The oldest and the newest tend to last."""
    by_age = sorted(files, key=lambda path: files[path].st_mtime_ns)
    chosen = {*by_age[:_WITNESSES_AT_EACH_END], *by_age[-_WITNESSES_AT_EACH_END:]}
    return [
        Witness(path.removeprefix(folder), files[path].st_size, files[path].st_mtime_ns)
        for path in sorted(chosen)
    ]


class Search:
    """Looks for recorded directories among some folders, which are listed only if need be."""

    def __init__(self, list_candidates: Callable[[], Iterable[str]]) -> None:
        self._list_candidates = list_candidates

    @functools.cached_property
    def _candidates(self) -> list[str]:
        return list(self._list_candidates())

    @functools.cached_property
    def _by_identity(self) -> dict[str, str]:
        return {disk.identity_of(folder): folder for folder in self._candidates}

    def find(self, origin: Origin, traces: Traces) -> str | None:
        if origin.identity and origin.identity in self._by_identity:
            return self._by_identity[origin.identity]
        if os.path.lexists(origin.path):
            return None
        for folder in self._candidates:
            if traces.are_in(folder) and not _is_twin(folder, origin, traces):
                return folder
        return None


def _is_twin(folder: str, origin: Origin, traces: Traces) -> bool:
    """Whether a copy was made before the repair, and so has a history of its own."""
    birth_ns = disk.birth_ns(folder)
    return bool(origin.identity and birth_ns) and birth_ns + _TICK_NS < traces.last_repair_ns


def has_made_way(origin: Origin, traces: Traces) -> bool:
    """Whether another run has taken a directory's path. A restored copy of it is not another."""
    if not origin.identity or disk.identity_of(origin.path) in (origin.identity, ""):
        return False
    if find_nearby(origin):
        return True
    return bool(traces.witnesses) and not traces.are_in(origin.path)


def find_nearby(origin: Origin) -> str | None:
    """Where a directory is, if it or one above it was renamed within its parent."""
    for renamed in upwards(origin.path):
        inner = origin.path.removeprefix(renamed)
        for sibling in _subfolders(os.path.dirname(renamed)):
            if (
                os.path.isdir(sibling + inner)
                and disk.identity_of(sibling + inner) == origin.identity
            ):
                return sibling + inner
    return None


def around_and_below(folder: str, store: str) -> Iterator[str]:
    """The folders above `folder`, itself, and all below it but for the store."""
    yield from upwards(os.path.dirname(folder))
    todo = [folder]
    while todo:
        path = todo.pop()
        if path != store:
            yield path
            todo += _subfolders(path)


def _subfolders(folder: str) -> list[str]:
    progress.advance()
    try:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []
