"""The free space that storing leaves to the jobs: twice the largest save that still exists."""

import os

from runstow.store.repository import Cache, Repository

LEAST_BYTES = 10**9
_MAX_SAVES = 1000


def note_save(repository: Repository, path: str, size_bytes: int) -> None:
    """Remember the size of the artifact at `path`, if it is large enough to set the margin."""
    saves = _saves(repository).read() or {}
    if 2 * size_bytes <= LEAST_BYTES and path not in saves:
        return
    saves[path] = size_bytes
    existing = [(known, size) for known, size in saves.items() if os.path.lexists(known)]
    existing.sort(key=lambda save: -save[1])
    _saves(repository).write(dict(existing[:_MAX_SAVES]))


def margin_bytes(repository: Repository, min_free: int | None) -> int:
    if min_free is not None:
        return min_free
    largest_first = (_saves(repository).read() or {}).items()
    largest = next((size for path, size in largest_first if os.path.lexists(path)), 0)
    return max(2 * largest, LEAST_BYTES)


def _saves(repository: Repository) -> Cache[dict[str, int]]:
    """The sizes of large artifacts by their paths, largest first."""
    return repository.cache("saves")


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
