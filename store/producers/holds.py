"""Holds and gates on run directories: how a job says that it lives, and who may repair."""

import fcntl
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from runstow.store.errors import ConflictError
from runstow.store.system import disk, locks, mounts

_FLOCK = struct.Struct("hhqqi4x")
SUPERVISED = 1 << 33
HOLD_FILE, GATE_FILE = ".runstow-hold", ".runstow-gate"


def _open_folder_lock(folder: str, name: str) -> int:
    # A lock on the directory itself leaves no trace in a run, but doesn't cross hosts.
    if mounts.mount_of(folder).is_network:
        return os.open(os.path.join(folder, name), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    return os.open(folder, os.O_RDONLY | os.O_DIRECTORY)


@contextmanager
def gate(folder: str, wait: float | None = None) -> Iterator[None]:
    """The right to repair `folder`, which one process has at a time, whatever its store."""
    fd = _open_folder_lock(folder, GATE_FILE)
    try:
        with locks.locked(fd, folder, wait=wait):
            locks.require_exclusion(_open_folder_lock(folder, GATE_FILE), folder)
            yield
    finally:
        os.close(fd)


def hold(folder: str, claim: str = "") -> int:
    """Say that a job lives in `folder`, until every copy of the returned descriptor is closed.

    Only one holder has a given `claim`, such as a layer's name. For that, take the gate first.
    """
    fd = _open_folder_lock(folder, HOLD_FILE)
    try:
        for offset in (0, 1 + zlib.crc32(claim.encode())) if claim else (0,):
            if offset and _is_taken(fd, offset):
                raise ConflictError(f"another process is writing {claim} in {folder}")
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, offset, 1, 0))
    except BaseException:
        os.close(fd)
        raise
    return fd


def supervise(folder: str) -> int:
    """Say that a `runstow run` has recovered `folder` and is beside its job. Not for inheriting."""
    fd = _open_folder_lock(folder, HOLD_FILE)
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, SUPERVISED, 1, 0))
    return fd


def _is_taken(fd: int, offset: int) -> bool:
    answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, offset, 1, 0))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def is_held(folder: str, offset: int = 0) -> bool:
    for path in (folder, os.path.join(folder, HOLD_FILE)):
        with (
            suppress(OSError),
            disk.opened(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW) as fd,
        ):
            if _is_taken(fd, offset):
                return True
    return False
