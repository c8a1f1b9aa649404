"""Finding the processes that have files open for writing. An event doesn't say who wrote."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from runstow.store.system import disk, processes
from runstow.store.system.processes import identity_of


class Sighting(NamedTuple):
    """A process that has a file open for writing."""

    pid: int
    path: str


def writers_of(paths: Iterable[str], pids: Iterable[int]) -> Iterator[Sighting]:
    """For each file, the first of `pids` that has it open.

    Files are compared by their inodes, because a process in a container sees other paths.
    """
    statuses = {path: disk.lstat(path) for path in paths}
    wanted = {identity_of(status): path for path, status in statuses.items() if status}
    names = set(map(os.path.basename, wanted.values()))
    for pid in pids:
        if not wanted:
            return
        for link, seen_path in processes.open_for_writing(pid):
            if os.path.basename(seen_path) in names:
                with suppress(OSError, KeyError):
                    yield Sighting(pid, wanted.pop(identity_of(os.stat(link))))


def all_writers(is_wanted: Callable[[str], bool]) -> Iterator[Sighting]:
    """Each process that has a wanted file open under the path by which this process knows it."""
    for pid in youngest_first():
        for link, path in processes.open_for_writing(pid):
            with suppress(OSError):
                if is_wanted(path) and os.path.isfile(path) and os.path.samefile(link, path):
                    yield Sighting(pid, path)


def youngest_first() -> list[int]:
    """All pids. A job is more often among the high ones."""
    return sorted(map(int, processes.pids()), reverse=True)
