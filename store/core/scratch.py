"""Folders in the store's tmp/, for writes that are not finished."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from runstow.store.core import locking
from runstow.store.core.root import Root
from runstow.store.system import disk, locks

# A symlink of this name in a live folder keeps the content whose hash is its target.
_HOLD = "holds"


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
            stack.callback(_discard, path, os.getpid())
            fd = disk.open_or_create(f"{path}/lock", root.log_mode)
            stack.callback(os.close, fd)
            # It is closed and never unlocked, which a forked child would do for its parent too.
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield Scratch(path, fd)


def _discard(path: str, owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # The process that forked this one still uses it.
        return
    with suppress(OSError):  # gc takes what is left
        disk.remove(path)


@contextmanager
def holding(root: Root, digest: str) -> Iterator[None]:
    """Keep some content from gc until the block or the process ends. It makes nobody wait."""
    with new_folder(root) as folder:
        with locking.keeping(root):
            os.symlink(digest, f"{folder.path}/{_HOLD}")
        yield


def held(root: Root) -> set[str]:
    """The hashes that live processes are `holding`."""
    found = set()
    for name in disk.list_names(root.at("tmp")):
        with suppress(OSError):
            digest = os.readlink(root.at(f"tmp/{name}/{_HOLD}"))
            if locks.is_locked(root.at(f"tmp/{name}/lock")):
                found.add(digest)
    return found


def leftovers(root: Root) -> Iterator[str]:
    """What killed writers left in tmp/."""
    for name in disk.list_names(root.at("tmp")):
        path = root.at(f"tmp/{name}")
        if not (os.path.isdir(path) and locks.is_locked(f"{path}/lock")):
            yield path
