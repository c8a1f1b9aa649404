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
