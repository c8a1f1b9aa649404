"""Reflinks of blobs: files that share a blob's blocks, and that can't harm it if written to."""

import os
import weakref
from contextlib import suppress

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.system import disk

_answers: "weakref.WeakKeyDictionary[Root, bool]" = weakref.WeakKeyDictionary()


def are_possible(root: Root) -> bool:
    """Whether the store's filesystem has reflinks. False while the store is read-only or full."""
    if root not in _answers:
        try:
            _answers[root] = disk.can_clone(root.path)
        except OSError:
            return False
    return _answers[root]


def try_making(root: Root, node: Node, target: str, mode: int) -> bool:
    """Make `target` a sealed reflink of a blob, or return False and leave nothing.

    It needs no sync: the filesystem's journal has the blocks before it has the seal.
    """
    blob = root.object_path("blobs", node.hash)
    with (
        suppress(FileNotFoundError),  # It has just been packed.
        disk.opened(blob) as source,
        disk.opened(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd,
    ):
        if disk.clone(source, fd):
            os.fchmod(fd, mode)
            objects.seal(fd, node.size)
            disk.hand_over(fd, root.path)
            return True
        os.unlink(target)
    return False


def is_current(root: Root, path: str, node: Node) -> bool:
    """Whether `path` is a sealed file of its own, made since its blob was last touched.

    A reflink shares the rot of its blob, but not the broken seal that marks it, nor the cure.
    """
    status = disk.lstat(path)
    if not status or not objects.is_sealed(status) or status.st_size != node.size:
        return False
    if status.st_nlink > 1 or objects.is_suspect(root, node.hash):
        return False
    blob = disk.lstat(root.object_path("blobs", node.hash))
    return blob is None or (objects.is_sealed(blob) and blob.st_ctime_ns <= status.st_ctime_ns)
