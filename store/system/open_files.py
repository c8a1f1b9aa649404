"""Whether a file is open for writing, as a lease tells."""

import os

from runstow.store.errors import InputError
from runstow.store.system import disk, locks, mounts, progress


def is_being_written(path: str) -> bool | None:
    """Whether anyone has the file open for writing; None if that can't be told."""
    progress.advance()
    try:
        fd, _ = disk.open_regular(path)
    except (FileNotFoundError, InputError):
        return False
    except OSError:
        return None
    try:
        return locks.has_writer(fd)
    finally:
        os.close(fd)


def is_open_on_this_host(path: str) -> bool:
    """Whether a lease shows a writer. On a network filesystem one is refused without any."""
    return bool(is_being_written(path)) and not mounts.mount_of(path).is_network
