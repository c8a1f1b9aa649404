"""The cache `names`: a file name for each hash, so that `resolve HASH` keeps its suffix.

Without it, every log would have to be read. Each name is the target of a symlink.
"""

import os
from contextlib import suppress

from runstow.store.core.caches import SYMLINK_CACHE, Cache
from runstow.store.core.names import part_problem
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.system import disk

COMPLETE = "names-complete"
_AREA = f"cache/{SYMLINK_CACHE}"


def note_name(root: Root, node: Node) -> None:
    """Remember the name of `node`, if it has one. It is no error if this fails."""
    if not node.name or name_of(root, node.hash) == node.name:
        return
    path = root.object_path(_AREA, node.hash)
    folder = os.path.dirname(path)
    with suppress(OSError):
        if not os.path.isdir(folder):
            root.make_dirs(root.at(_AREA))
            disk.make_dir(folder, root.dir_mode)
        disk.remove(path)
        os.symlink(node.name, path)


def name_of(root: Root, digest: str) -> str:
    """The name last noted for a hash, or "" if there is none."""
    try:
        name = os.readlink(root.object_path(_AREA, digest))
    except OSError:
        return ""
    return "" if part_problem(name) else name


def forget(root: Root, digest: str) -> None:
    """Drop the name of an object that is being deleted."""
    disk.remove(root.object_path(_AREA, digest))


def is_complete(root: Root) -> bool:
    """Whether every name in the logs has been noted. After the cache was deleted, it has not."""
    return Cache[bool](root, COMPLETE).has()


def mark_complete(root: Root) -> None:
    Cache[bool](root, COMPLETE).write(True)
