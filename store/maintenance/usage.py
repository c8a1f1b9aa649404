"""How much disk the store takes, and how much it saves."""

import os

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.history import refs
from runstow.store.system import disk


def stored_bytes(root: Root) -> int:
    paths = (
        root.object_path(a, d) for a in (*objects.AREAS, "pieces") for d in objects.each(root, a)
    )
    return sum(status.st_size for status in map(disk.lstat, paths) if status)


def space(root: Root) -> dict[str, int]:
    """Saved bytes are those by which a copy of each unexpired entry would be larger."""
    moves = (move for ref in refs.each(root, pins=True) for move in ref.moves())
    entries = sum(move.size or 0 for move in moves if not move.expired)
    stored, disk_usage = stored_bytes(root), os.statvfs(root.path)
    free = disk_usage.f_bavail * disk_usage.f_frsize
    return {"stored_bytes": stored, "saved_bytes": max(0, entries - stored), "free_bytes": free}
