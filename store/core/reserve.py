"""A little disk space that the store holds back, to write a record when the disk is full."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from runstow.store.core.root import Root
from runstow.store.errors import FULL, NoSpaceError
from runstow.store.system import disk

_RESERVE_BYTES = 256 << 10
_T = TypeVar("_T")


def refill(root: Root) -> None:
    with suppress(OSError):
        fd = disk.open_or_create(root.at("reserve"), root.log_mode)
        try:
            os.posix_fallocate(fd, 0, _RESERVE_BYTES)
        finally:
            os.close(fd)


def even_if_full(root: Root, write: Callable[[], _T]) -> _T:
    """Run a small, repeatable write; on a full disk, give up the reserve for it."""
    try:
        return write()
    except (OSError, NoSpaceError) as error:
        if isinstance(error, OSError) and error.errno not in FULL:
            raise
        status = disk.lstat(root.at("reserve"))
        if status is None or not status.st_size:
            raise
    with disk.opened(root.at("reserve"), os.O_RDWR) as fd:
        os.ftruncate(fd, 0)
        disk.sync(fd)  # freed blocks can be used again only once the filesystem's journal has them
    return write()
