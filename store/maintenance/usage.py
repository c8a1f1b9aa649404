"""How much disk the store takes, and how much it saves."""

import os
from typing import TypedDict

from runstow.store.core import objects
from runstow.store.core.caches import Cache, is_settled
from runstow.store.core.root import Root
from runstow.store.system import disk

# A store with fewer has few objects.
_MIN_CACHED_FOLDERS = 64


class Space(TypedDict):
    """The store's use of its disk, as `status` gives it.

    `saved_bytes` is how much more a copy of each unexpired entry would take.
    """

    stored_bytes: int
    saved_bytes: int
    free_bytes: int


def area_bytes(root: Root, area: str, prefix: str = "") -> int:
    """The size of the objects in an area such as `pieces`, or in its subfolder `prefix`."""
    total = 0
    for digest in objects.each(root, area, prefix):
        status = disk.lstat(root.object_path(area, digest))
        if status:
            total += status.st_size
    return total


def stored_bytes(root: Root) -> int:
    return sum(area_bytes(root, area) for area in (*objects.AREAS, "pieces"))


def _stored_bytes_from_cache(root: Root) -> int:
    """Like `stored_bytes`. Objects only come and go, which moves the ctime of their folder."""
    # By folder, its inode and ctime, and the size of its objects.
    cache: Cache[dict[str, list[int]]] = Cache(root, "sizes")
    earlier = cache.read() or {}
    started = root.clock.now()
    settled = {}
    total = 0
    for area in (*objects.AREAS, "pieces"):
        for prefix in disk.list_names(root.at(area)):
            folder = f"{area}/{prefix}"
            try:
                status = os.stat(root.at(folder))
            except FileNotFoundError:
                continue
            inode, ctime_ns, size_bytes = earlier.get(folder, [0, 0, 0])
            if (inode, ctime_ns) != (status.st_ino, status.st_ctime_ns):
                size_bytes = area_bytes(root, area, prefix)
            if is_settled(status.st_ctime_ns, started):
                settled[folder] = [status.st_ino, status.st_ctime_ns, size_bytes]
            total += size_bytes
    if settled != earlier and len(settled) >= _MIN_CACHED_FOLDERS:
        cache.write(settled)
    return total


def space(root: Root, entry_bytes: int) -> Space:
    """`entry_bytes` is the size of all unexpired entries."""
    stored = _stored_bytes_from_cache(root)
    filesystem = os.statvfs(root.path)
    return Space(
        stored_bytes=stored,
        saved_bytes=max(0, entry_bytes - stored),
        free_bytes=filesystem.f_bavail * filesystem.f_frsize,
    )
