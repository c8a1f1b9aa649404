"""The store's bytes, as repairs and layouts use them."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from runstow.store.core import batch, file_notes, objects, reserve
from runstow.store.core.batch import Batch
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.history import search
from runstow.store.system import disk
from runstow.store.system.source import Source


class Content:
    """Stored bytes, by their hashes."""

    def __init__(self, root: Root) -> None:
        self._root = root

    def kind_of(self, digest: str) -> str | None:
        """Either "file" or "tree", or None if the store lacks it."""
        return objects.kind_of(self._root, digest)

    def intact_file(self, digest: str) -> Node | None:
        """The stored file, if it is here and all of its bytes are right."""
        if not objects.is_intact(self._root, "file", digest):
            return None
        return objects.node_of(self._root, digest)

    def read(self, digest: str) -> Iterator[bytes]:
        """A file's blocks. If they are damaged, it raises before the last one."""
        return objects.read_blob(self._root, digest)

    def open(self, digest: str) -> AbstractContextManager[Source]:
        return objects.open_blob(self._root, digest)

    def hash_when_stored(self, path: str, status: os.stat_result) -> str | None:
        """The hash that `path` had when it was stored with this inode, size and mtime."""
        return file_notes.hash_when_stored(self._root, path, status)

    def hash_of_folder(self, path: str) -> str:
        """The hash that a folder would have with its symlinks followed. Stores nothing."""
        return search.identify(self._root, path, follow_links=True).hash

    def batch(self) -> Batch:
        """For content that the repair journal will name, and no ref."""
        return Batch(self._root)

    def can_adopt(self, path: str) -> bool:
        """Whether a file can be renamed into the store, which takes no space."""
        status = os.lstat(path)
        if status.st_nlink > 1 or os.geteuid() != status.st_uid:
            return False
        # Two mounts of one filesystem share st_dev. The kernel says EXDEV before it seeks the name.
        try:
            os.rename(disk.temp_beside(path), self._root.at("tmp/probe"))
        except OSError as error:
            return error.errno == errno.ENOENT and status.st_dev == os.stat(self._root.path).st_dev
        return False

    def adopt(self, path: str, digest: str) -> None:
        """Rename a file, whose hash is known, into the store."""
        batch.adopt(self._root, path, digest)

    def even_if_full(self, change: Callable[[], object]) -> None:
        """Make a small, repeatable change; on a full disk, give up the store's reserve for it."""
        reserve.even_if_full(self._root, change)
