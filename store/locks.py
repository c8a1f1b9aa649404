"""Locks that die with their process: flock, leases, and holds on run directories."""

import errno
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager

from runstow.store import disk, mounts, pulse
from runstow.store.errors import ConflictError, RunstowError

_SIGURG = 23
_FLOCK = struct.Struct("hhqqi4x")
HOLD_FILE, GATE_FILE = ".runstow-hold", ".runstow-gate"


class BusyError(ConflictError):
    """A lock was not to be had in time."""


@contextmanager
def locked(fd: int, what: str, shared: bool = False, wait: float | None = None) -> Iterator[None]:
    """flock `fd`, waiting `wait` seconds at most, or for ever."""
    operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    started, pause = time.monotonic(), 0.0005
    while True:
        try:
            fcntl.flock(fd, operation | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if wait is not None and time.monotonic() - started >= wait:
                raise BusyError(f"{what} is in use by another process; try again") from None
            pulse.beat()
            time.sleep(pause)
            pause = min(pause * 1.5, 0.02)
        except OSError as error:
            raise RunstowError(f"can't flock {what}: {error.strerror}") from None
    try:
        yield
    finally:
        # Closing is not enough: a child forked meanwhile would keep the lock.
        fcntl.flock(fd, fcntl.LOCK_UN)


@contextmanager
def lock_file(
    path: str, mode: int, what: str, shared: bool = False, wait: float | None = None
) -> Iterator[int]:
    fd = disk.open_or_create(path, mode)
    try:
        with locked(fd, what, shared, wait):
            yield fd
    finally:
        os.close(fd)


def is_locked(path: str) -> bool:
    try:
        with disk.opened(path) as fd, locked(fd, path, shared=True, wait=0):
            return False
    except FileNotFoundError:
        return False
    except BusyError:
        return True


def take_lease(fd: int, kind: int) -> bool | None:
    """True if granted, False if another open forbids it, None if this file can't have one."""
    try:
        # A broken lease would send SIGIO, which kills; SIGURG is ignored.
        fcntl.fcntl(fd, fcntl.F_SETSIG, _SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, kind)
    except OSError as error:
        return False if error.errno == errno.EAGAIN else None
    return True


def has_writer(fd: int) -> bool | None:
    """Whether anyone has this file open or mapped for writing; None if that can't be told."""
    granted = take_lease(fd, fcntl.F_RDLCK)
    if granted:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return None if granted is None else not granted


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
        with locked(fd, folder, wait=wait):
            yield
    finally:
        os.close(fd)


def hold(folder: str) -> int:
    """Say that a job lives in `folder`, until every copy of the returned descriptor is closed."""
    fd = _open_folder_lock(folder, HOLD_FILE)
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, 0, 1, 0))
    except OSError as error:
        os.close(fd)
        raise RunstowError(f"can't lock {folder}: {error.strerror}") from None
    return fd


def is_held(folder: str) -> bool:
    for path in (folder, os.path.join(folder, HOLD_FILE)):
        try:
            with disk.opened(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW) as fd:
                answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 1, 0))
        except OSError:
            continue
        if _FLOCK.unpack(answer)[0] != fcntl.F_UNLCK:
            return True
    return False
