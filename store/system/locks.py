"""Locks that die with their process: flock, and leases on files."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from runstow.store.errors import ConflictError, RunstowError
from runstow.store.system import disk, mounts, progress
from runstow.store.system.clock import SYSTEM_CLOCK

_SIGURG = 23  # The signal module is slow to import.
_FIRST_PAUSE_SECONDS = 0.0005
_MAX_PAUSE_SECONDS = 0.02
# Mount options under which a network filesystem's flock holds on one host only.
_LOCAL_ONLY = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}


class BusyError(ConflictError):
    """Someone else held a lock for longer than the caller would wait."""


class UnsafeError(RunstowError):
    """This filesystem's flock excludes nobody, or nobody on another host."""


@contextmanager
def locked(
    fd: int, what: str, *, shared: bool = False, wait: float | None = None
) -> Iterator[None]:
    """Hold flock on `fd`, waiting `wait` seconds at most, or for ever. Errors call it `what`."""
    _acquire(fd, what, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, wait)
    try:
        yield
    finally:
        # Closing is not enough: a child forked meanwhile would keep the lock.
        fcntl.flock(fd, fcntl.LOCK_UN)


def _acquire(fd: int, what: str, operation: int, wait: float | None) -> None:
    """Poll for the lock, so that the wait reports progress and can be stopped."""
    # The pauses are real ones, so only the system's clock can time them.
    started = SYSTEM_CLOCK.monotonic()
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            fcntl.flock(fd, operation | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if wait is not None and SYSTEM_CLOCK.monotonic() - started >= wait:
                raise BusyError(f"{what} is in use by another process; try again") from None
            progress.advance()
            time.sleep(pause)
            pause = min(pause * 1.5, _MAX_PAUSE_SECONDS)
        except OSError as error:
            raise _unsafe(what, f"has no flock ({error.strerror})") from None


def _unsafe(what: str, why: str) -> UnsafeError:
    return UnsafeError(f"{what} can't be changed safely: its filesystem {why}; see docs/fleet.md")


def require_exclusion(second_fd: int, path: str) -> None:
    """Raise UnsafeError unless flock on `path` really excludes others.

    The caller holds a lock on `path`, so `second_fd` must be refused one. This closes `second_fd`.
    """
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
    path: str, mode: int, what: str, *, shared: bool = False, wait: float | None = None
) -> Iterator[int]:
    """Like `locked`, on a file that is created if need be. Yields its descriptor."""
    fd = disk.open_or_create(path, mode)
    try:
        with locked(fd, what, shared=shared, wait=wait):
            yield fd
    finally:
        os.close(fd)


def is_locked(path: str) -> bool:
    """Whether anyone holds an exclusive lock on `path` now."""
    try:
        with disk.opened(path) as fd, locked(fd, path, shared=True, wait=0):
            return False
    except FileNotFoundError:
        return False
    except BusyError:
        return True


def take_lease(fd: int, kind: int) -> bool | None:
    """Ask for a lease of the kind F_RDLCK or F_WRLCK.

    True if it is granted, False if another open forbids it, None if this file can't have one.
    """
    try:
        # A broken lease would send SIGIO, which kills; SIGURG is ignored.
        fcntl.fcntl(fd, fcntl.F_SETSIG, _SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, kind)
    except OSError as error:
        if error.errno == errno.EAGAIN:
            return False
        return None
    return True


def has_writer(fd: int) -> bool | None:
    """Whether anyone has this file open or mapped for writing; None if that can't be told."""
    granted = take_lease(fd, fcntl.F_RDLCK)
    if granted is None:
        return None
    if granted:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return not granted
