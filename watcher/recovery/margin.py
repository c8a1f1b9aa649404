"""The free space that storing leaves to the jobs: twice the largest save of a run that exists."""

import os
from typing import TypedDict

from runstow.store.repository import Cache, Repository
from runstow.store.system import disk

LEAST_BYTES = 10**9
_MAX_SAVES = 1000


class _Save(TypedDict):
    """The size of a large file, or of the largest save in a directory."""

    size_bytes: int
    directory: str  # its identity, or "" for a file


def note_save(repository: Repository, path: str, size_bytes: int) -> None:
    """Remember the size of a save at or in `path`, if it is large enough to set the margin."""
    saves = _saves(repository).read() or {}
    known = saves.get(path)
    if 2 * size_bytes <= LEAST_BYTES and known is None:
        return
    directory = disk.identity_of(path) if os.path.isdir(path) else ""
    # A job that deletes its checkpoint before it saves the next needs the space most just then.
    if known and directory and known["directory"] == directory:
        size_bytes = max(size_bytes, known["size_bytes"])
    save = _Save(size_bytes=size_bytes, directory=directory)
    if save == known:
        return
    saves[path] = save
    existing = [item for item in saves.items() if os.path.lexists(item[0])]
    existing.sort(key=lambda item: -item[1]["size_bytes"])
    _saves(repository).write(dict(existing[:_MAX_SAVES]))


def margin_bytes(repository: Repository, min_free: int | None) -> int:
    if min_free is not None:
        return min_free
    largest_first = (_saves(repository).read() or {}).items()
    sizes = (save["size_bytes"] for path, save in largest_first if os.path.lexists(path))
    return max(2 * next(sizes, 0), LEAST_BYTES)


def _saves(repository: Repository) -> Cache[dict[str, _Save]]:
    """By their paths, largest first."""
    return repository.cache("largest-saves")


def note_shortage(repository: Repository, size_bytes: int) -> None:
    """Ask retention for room for a file or a folder that was refused for lack of it."""
    _shortages(repository).write(size_bytes, str(size_bytes))


def take_shortages(repository: Repository) -> list[int]:
    """The sizes that were refused since the last call."""
    shortages = _shortages(repository)
    sizes = []
    for key in shortages.list_keys():
        size_bytes = shortages.read(key)
        shortages.remove(key)
        if size_bytes is not None:
            sizes.append(size_bytes)
    return sizes


def _shortages(repository: Repository) -> Cache[int]:
    """Each size has its own key, so that one which can never fit hides no other."""
    return repository.cache("shortages")
