"""Holds and gates on run directories: how a job says that it lives, and who may repair.

A gate is an exclusive lock on the whole directory. A hold is a shared lock on one byte of it,
which belongs to the open descriptor, so children inherit it and the kernel drops it when the last
of them dies. No such byte exists or is written: its offset only says what the hold means.

    0            HELD         a job lives here
    1 to 2**32   a claim      a writer has this layer or dataset; the offset is 1 + its name's CRC
    2**33        SUPERVISED   a `runstow run` is beside the job

Other versions of runstow look for the same offsets, so they can't change.
"""

import fcntl
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from runstow.store.errors import ConflictError
from runstow.store.system import disk, locks, mounts

HELD = 0
_FIRST_CLAIM = 1
SUPERVISED = 1 << 33
# On a network filesystem, these files are locked in place of the directory.
HOLD_FILE = ".runstow-hold"
GATE_FILE = ".runstow-gate"
# This names a job's folder, for a job that runs runstow itself, as a sweep does.
HELD_VARIABLE = "RUNSTOW_HELD"
# C's `struct flock`: the type, whence, start, length and pid of a lock.
_FLOCK = struct.Struct("hhqqi4x")


@contextmanager
def gate(folder: str, wait: float | None = None) -> Iterator[None]:
    """The right to repair `folder`, which one process has at a time, whatever its store."""
    fd = _open_for_locking(folder, GATE_FILE)
    try:
        with locks.locked(fd, folder, wait=wait):
            second_fd = _open_for_locking(folder, GATE_FILE)
            locks.require_exclusion(second_fd, folder)
            yield
    finally:
        os.close(fd)


def hold(folder: str, claim: str = "") -> int:
    """Say that a job lives in `folder`, until every copy of the returned descriptor is closed.

    Only one holder has a given `claim`, such as a layer's name. For that, take the gate first:
    a directory can't be opened for an exclusive byte lock, so a claim is tested and then taken.
    """
    fd = _open_for_locking(folder, HOLD_FILE)
    try:
        _lock_byte(fd, HELD)
        if claim:
            offset = _FIRST_CLAIM + zlib.crc32(claim.encode())
            if _is_locked_by_another(fd, offset):
                raise ConflictError(f"another process is writing {claim} in {folder}")
            _lock_byte(fd, offset)
    except BaseException:
        os.close(fd)
        raise
    return fd


def supervise(folder: str) -> int:
    """Say that a `runstow run` has recovered `folder` and is beside its job.

    The job must not inherit the returned descriptor, or it would say so after `run` has died.
    """
    fd = _open_for_locking(folder, HOLD_FILE)
    _lock_byte(fd, SUPERVISED)
    return fd


def is_held(folder: str, offset: int = HELD) -> bool:
    """Whether any process has a hold on `folder`, of the kind that `offset` stands for."""
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
    for path in (folder, os.path.join(folder, HOLD_FILE)):
        with suppress(OSError), disk.opened(path, flags) as fd:
            if _is_locked_by_another(fd, offset):
                return True
    return False


def _open_for_locking(folder: str, lock_file: str) -> int:
    # A lock on the directory itself leaves no trace in a run, but other hosts don't see it.
    if mounts.mount_of(folder).is_network:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        return os.open(os.path.join(folder, lock_file), flags, 0o666)
    return os.open(folder, os.O_RDONLY | os.O_DIRECTORY)


def _lock_byte(fd: int, offset: int) -> None:
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _byte_lock(fcntl.F_RDLCK, offset))


def _is_locked_by_another(fd: int, offset: int) -> bool:
    """Ask what would stand in the way of an exclusive lock, without taking one."""
    answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _byte_lock(fcntl.F_WRLCK, offset))
    lock_type, *_ = _FLOCK.unpack(answer)
    return bool(lock_type != fcntl.F_UNLCK)


def _byte_lock(lock_type: int, offset: int) -> bytes:
    length = 1
    pid = 0  # The kernel demands 0 for a lock that belongs to a descriptor.
    return _FLOCK.pack(lock_type, os.SEEK_SET, offset, length, pid)
