"""How much disk the store takes, and how much it saves."""

import os
from typing import TypedDict

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.history import refs
from runstow.store.system import disk


class Space(TypedDict):
    """The store's use of its disk, as `status` gives it.

    `saved_bytes` is how much more a copy of each unexpired entry would take.
    """

    stored_bytes: int
    saved_bytes: int
    free_bytes: int


def area_bytes(root: Root, area: str) -> int:
    """The size of all objects in one of the store's folders, such as `pieces`."""
    total = 0
    for digest in objects.each(root, area):
        status = disk.lstat(root.object_path(area, digest))
        if status:
            total += status.st_size
    return total


def stored_bytes(root: Root) -> int:
    return sum(area_bytes(root, area) for area in (*objects.AREAS, "pieces"))


def space(root: Root) -> Space:
    entry_bytes = 0
    for ref in refs.each(root, pins=True):
        entry_bytes += sum(move.size or 0 for move in ref.moves() if not move.expired)
    stored = stored_bytes(root)
    filesystem = os.statvfs(root.path)
    return Space(
        stored_bytes=stored,
        saved_bytes=max(0, entry_bytes - stored),
        free_bytes=filesystem.f_bavail * filesystem.f_frsize,
    )
