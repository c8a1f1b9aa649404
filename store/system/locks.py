"""Locks that die with their process: flock, leases, and holds on run directories."""

import errno
import fcntl
import os
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from runstow.store.errors import ConflictError, RunstowError
from runstow.store.system import disk, mounts, progress

_SIGURG = 23
_FLOCK = struct.Struct("hhqqi4x")
_LOCAL_ONLY = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}
SUPERVISED = 1 << 33
HOLD_FILE, GATE_FILE = ".runstow-hold", ".runstow-gate"


class BusyError(ConflictError):
    """A lock was not to be had in time."""


class UnsafeError(RunstowError):
    """This filesystem's flock excludes nobody, or nobody on another host."""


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
            progress.advance()
            time.sleep(pause)
            pause = min(pause * 1.5, 0.02)
        except OSError as error:
            raise _unsafe(what, f"has no flock ({error.strerror})") from None
    try:
        yield
    finally:
        # Closing is not enough: a child forked meanwhile would keep the lock.
        fcntl.flock(fd, fcntl.LOCK_UN)


def _unsafe(what: str, why: str) -> UnsafeError:
    return UnsafeError(f"{what} can't be changed safely: its filesystem {why}; see docs/fleet.md")


def require_exclusion(second_fd: int, path: str) -> None:
    """While the caller holds a lock on `path`, a second descriptor must be refused. Closes it."""
    try:
        with locked(second_fd, path, wait=0):
            raise _unsafe(path, "grants flock to everyone")
    except BusyError:
        local = mounts.mount_of(path).options & _LOCAL_ONLY
        if local and os.environ.get("RUNSTOW_SINGLE_HOST") != "1":
            why = f"is mounted {min(local)}, so that flock holds on one host only"
            why += " (if no other uses it, set RUNSTOW_SINGLE_HOST=1)"
            raise _unsafe(path, why) from None
    finally:
        os.close(second_fd)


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
            require_exclusion(_open_folder_lock(folder, GATE_FILE), folder)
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
