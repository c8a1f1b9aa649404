"""Folders in the store's tmp/, for writes that are not finished."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from runstow.store.core import locking
from runstow.store.core.root import Root
from runstow.store.system import disk, locks


class Scratch(NamedTuple):
    """A writer's own folder, and the locked descriptor that tells gc that the writer lives."""

    path: str
    fd: int


@contextmanager
def new_folder(root: Root) -> Iterator[Scratch]:
    path = root.at(f"tmp/{disk.random_id()}")
    with ExitStack() as stack:
        with locking.keeping(root):
            root.make_dirs(root.at("tmp"))
            disk.make_dir(path, root.dir_mode)
            stack.callback(_discard, path)
            fd = stack.enter_context(locks.lock_file(f"{path}/lock", root.log_mode, path))
        yield Scratch(path, fd)


def _discard(path: str) -> None:
    with suppress(OSError):  # gc takes what is left
        disk.remove(path)


def leftovers(root: Root) -> Iterator[str]:
    """What killed writers left in tmp/."""
    for name in disk.list_names(root.at("tmp")):
        path = root.at(f"tmp/{name}")
        if not (os.path.isdir(path) and locks.is_locked(f"{path}/lock")):
            yield path
