"""A cache from hash to file name, so that `resolve HASH` keeps a suffix without reading logs."""

import os
from contextlib import suppress

from runstow.store.core.caches import Cache
from runstow.store.core.names import part_problem
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.system import disk

COMPLETE = "names-complete"


def note_name(root: Root, node: Node) -> None:
    path = root.object_path("cache/names", node.hash)
    if node.name and name_of(root, node.hash) != node.name:
        with suppress(OSError):
            if not os.path.isdir(os.path.dirname(path)):
                root.make_dirs(root.at("cache/names"))
                disk.make_dir(os.path.dirname(path), root.dir_mode)
            disk.remove(path)
            os.symlink(node.name, path)


def name_of(root: Root, digest: str) -> str:
    try:
        name = os.readlink(root.object_path("cache/names", digest))
    except OSError:
        return ""
    return "" if part_problem(name) else name


def is_complete(root: Root) -> bool:
    """Whether every name in the logs has been noted. After the cache was deleted, it has not."""
    return Cache[bool](root, COMPLETE).has()


def mark_complete(root: Root) -> None:
    Cache[bool](root, COMPLETE).write(True)
