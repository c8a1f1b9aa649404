"""Durable writes. Every fsync and rename in runstow goes through this module."""

import errno
import fcntl
import functools
import os
import stat
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from runstow.store.errors import InputError, NoSpaceError
from runstow.store.system import mounts, progress
from runstow.store.system.text import show_size

Bytes = bytes | bytearray | memoryview
BLOCK_BYTES = 1 << 20
TEMP_PREFIX = ".runstow-tmp-"
_FLUSH_BYTES = 8 << 20
_FICLONE = 0x40049409
_NOFOLLOW = 0x100
_STATX_BTIME = 0x800
_SYNCFS_FROM = 48
_SYNCFS_TYPES = ("ext4", "xfs", "btrfs", "tmpfs")


@functools.cache
def _libc() -> Any:
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    libc.sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
    return libc


def _call(name: str, *arguments: int | bytes) -> None:
    import ctypes

    if getattr(_libc(), name)(*arguments) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def random_id() -> str:
    return os.urandom(8).hex()


def hand_over(made: int | str, folder: str) -> None:
    """What root makes in a user's folder becomes that user's: else one sudo would lock them out."""
    if not os.geteuid() and (status := os.stat(folder or ".")).st_uid:
        with suppress(PermissionError):
            os.chown(made, status.st_uid, status.st_gid)


def temp_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), TEMP_PREFIX + random_id())


def lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def list_names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


@contextmanager
def opened(path: str, flags: int = os.O_RDONLY, mode: int = 0o600) -> Iterator[int]:
    """A descriptor, whose errors name the file."""
    fd = os.open(path, flags, mode)
    try:
        yield fd
    except OSError as error:
        error.filename = error.filename or path
        raise
    finally:
        os.close(fd)


def open_regular(path: str, flags: int = os.O_RDONLY) -> tuple[int, os.stat_result]:
    """Open a file that someone else made, without following a link or waiting on a FIFO."""
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode):
        os.close(fd)
        raise InputError(f"{path} is not a regular file")
    return fd, status


def write_all(fd: int, data: Bytes, offset: int) -> None:
    done = os.pwrite(fd, data, offset)
    while done < len(data):
        done += os.pwrite(fd, memoryview(data)[done:], offset + done)


class Sink:
    """A file being written. The disk follows closely, so that the last fsync is short."""

    def __init__(self, fd: int, guard: Callable[[int], None] | None = None) -> None:
        self.fd, self.size, self._flushed, self._guard = fd, 0, 0, guard

    def write(self, data: Bytes) -> int:
        data = memoryview(data).cast("B")
        if self._guard:
            self._guard(len(data))
        write_all(self.fd, data, self.size)
        self.size += len(data)
        if self.size - self._flushed >= _FLUSH_BYTES:
            self.hurry()
        progress.advance(len(data))
        return len(data)

    def hurry(self) -> None:
        """Only a hint to start writing: it waits for nothing, so errors stay for fsync."""
        _libc().sync_file_range(self.fd, self._flushed, self.size - self._flushed, 2)
        self._flushed = self.size

    def write_each(self, blocks: Iterable[Bytes]) -> None:
        for block in blocks:
            self.write(block)

    def patch(self, offset: int, data: Bytes) -> None:
        write_all(self.fd, data, offset)

    def rewind(self, size: int) -> None:
        os.ftruncate(self.fd, size)
        self.size = self._flushed = size

    def raising(self, write: Callable[[], object]) -> None:
        """Run a library that writes here, and that would hide a full disk behind its own error."""
        try:
            write()
        except Exception as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, OSError):
                cause = cause.__context__
            raise cause or error from None

    def flush(self) -> None:
        """Nothing is buffered here; libraries that write to a file object call this."""


@contextmanager
def new_file(
    path: str, mode: int = 0o666, guard: Callable[[int], None] | None = None, sync: bool = True
) -> Iterator[Sink]:
    """Create `path` and sync its bytes, or leave nothing."""
    with opened(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode) as fd:
        try:
            yield Sink(fd, guard)
            if sync:
                os.fsync(fd)
        except BaseException:
            with suppress(OSError):
                os.unlink(path)
            raise


@contextmanager
def replacing(
    path: str, mode: int | None = None, sync: bool = True, temp: str = ""
) -> Iterator[Sink]:
    """Write `path` whole or not at all. Without `mode`, the umask decides."""
    temp = temp or temp_beside(path)
    try:
        with new_file(temp, 0o666 if mode is None else mode, sync=sync) as sink:
            if mode is not None:
                os.fchmod(sink.fd, mode)
                hand_over(sink.fd, os.path.dirname(path))
            yield sink
        os.rename(temp, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temp)
        raise
    if sync:
        sync_path(os.path.dirname(path))


def append(path: str, data: bytes) -> None:
    """Add to a log that has one writer, durably. On an error, none of it stays."""
    with opened(path, os.O_RDWR | os.O_CREAT, 0o666) as fd:
        if not (size := os.fstat(fd).st_size):
            sync_path(os.path.dirname(path))
        try:
            write_all(fd, data, size)
            os.fsync(fd)
        except OSError:
            with suppress(OSError):
                os.ftruncate(fd, size)
            raise


def swap_in(new: str, path: str, spare: str) -> None:
    """Put the folder `new` at `path`. What was there ends up at `new` or at `spare`."""
    if os.path.lexists(path):
        if exchange(new, path):
            return
        os.rename(path, spare)
    os.rename(new, path)


def exchange(one: str, other: str) -> bool:
    """Swap two names in one step. False, with nothing done, where the filesystem can't."""
    try:
        _call("renameat2", -100, os.fsencode(one), -100, os.fsencode(other), 2)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOSYS):  # NFS lacks RENAME_EXCHANGE
            return False
        error.filename = other
        raise
    return True


def birth_ns(path: str) -> int:
    """When a file or a folder was made, or 0 where the system does not say."""
    import ctypes

    answer = ctypes.create_string_buffer(256)
    statx = getattr(_libc(), "statx", None)
    if statx is None or statx(-100, os.fsencode(path), _NOFOLLOW, _STATX_BTIME, answer) != 0:
        return 0
    if not struct.unpack_from("I", answer)[0] & _STATX_BTIME:
        return 0
    seconds, nanoseconds = struct.unpack_from("qI", answer, 80)
    return int(seconds * 10**9 + nanoseconds)


def rename(source: str, target: str) -> None:
    """Replace `target`. The caller syncs its directory, once for many renames."""
    os.rename(source, target)


def rename_new(source: str, target: str) -> None:
    """Like `rename`, but raise FileExistsError where `target` exists."""
    try:
        _call("renameat2", -100, os.fsencode(source), -100, os.fsencode(target), 1)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS):  # NFS lacks RENAME_NOREPLACE
            error.filename = target
            raise
        if os.path.isdir(source):
            os.mkdir(target)
            os.rename(source, target)
        else:
            os.link(source, target)
            os.unlink(source)


def sync(fd: int) -> None:
    os.fsync(fd)


def sync_path(path: str) -> None:
    with opened(path or ".", os.O_RDONLY | os.O_NONBLOCK) as fd:
        os.fsync(fd)


def sync_many(paths: Iterable[str], anchor: int) -> None:
    """Sync files or folders. `anchor` is a descriptor on their filesystem, older than the writes.

    One syncfs stands for many fsyncs where it waits for the disk and reports write errors.
    """
    paths = list(paths)
    if len(paths) >= _SYNCFS_FROM and _syncfs_is_sound(paths[0]):
        _call("syncfs", anchor)
        return
    for path in paths:
        sync_path(path)
        progress.advance()


def start_syncing(folder: str) -> None:
    """Let the disk begin on many small files while more are written. Errors wait for a sync."""

    def write_out() -> None:
        with suppress(OSError), opened(folder) as fd:
            _libc().syncfs(fd)

    if _syncfs_is_sound(folder):
        threading.Thread(target=write_out, daemon=True).start()


def _syncfs_is_sound(path: str) -> bool:
    major, minor = os.uname().release.replace("-", ".").split(".")[:2]
    return (int(major), int(minor)) >= (5, 17) and mounts.mount_of(path).type in _SYNCFS_TYPES


def make_dirs(path: str, mode: int | None = None) -> None:
    """Create `path` and its parents, durably. With `mode`, the umask has no say."""
    if os.path.isdir(path):
        return
    parent = os.path.dirname(path)
    if parent and parent != path and not os.path.lexists(parent):
        make_dirs(parent, mode)
    make_dir(path, mode)
    sync_path(parent)


def make_dir(path: str, mode: int | None = None) -> None:
    try:
        if mode is None or not mode & 0o070:
            os.mkdir(path, 0o777 if mode is None else mode)
            if mode is not None:
                hand_over(path, os.path.dirname(path))
            return
        if os.path.isdir(path):
            return
        # Another user must never meet the folder with the mode that our umask gave it.
        temp = temp_beside(path)
        os.mkdir(temp)
        try:
            os.chmod(temp, mode)
            rename_new(temp, path)
        except OSError:
            os.rmdir(temp)
            raise
    except FileExistsError:
        if not os.path.isdir(path):
            raise


def open_or_create(path: str, mode: int) -> int:
    """Open a log or a lock file for writing. A new one appears with exactly `mode`."""
    with suppress(FileNotFoundError):
        return os.open(path, os.O_RDWR)
    if mode & 0o070:
        temp = temp_beside(path)
        with new_file(temp, sync=False) as sink:
            os.fchmod(sink.fd, mode)
        try:
            rename_new(temp, path)
        except FileExistsError:
            os.unlink(temp)
    hand_over(fd := os.open(path, os.O_RDWR | os.O_CREAT, mode), os.path.dirname(path))
    return fd


def clone(source_fd: int, target_fd: int) -> bool:
    """Share the source's blocks, where the filesystem can."""
    try:
        fcntl.ioctl(target_fd, _FICLONE, source_fd)
    except OSError:
        os.ftruncate(target_fd, 0)
        return False
    return True


def remove(path: str) -> int:
    """Delete a file or a folder of runstow's own, read-only or not. Returns the bytes freed."""
    status = lstat(path)
    if status is None:
        return 0
    with suppress(FileNotFoundError):
        if not stat.S_ISDIR(status.st_mode):
            os.unlink(path)
            return status.st_size if status.st_nlink == 1 else 0
        if not status.st_mode & stat.S_IWUSR:
            os.chmod(path, 0o700)
        freed = sum(remove(os.path.join(path, name)) for name in os.listdir(path))
        os.rmdir(path)
        return freed
    return 0


def require_space(folder: str, size_bytes: int, margin_bytes: int = 0) -> None:
    usage = os.statvfs(folder)
    free = usage.f_bavail * usage.f_frsize
    if usage.f_blocks and free < size_bytes + margin_bytes:
        margin = f" and min_free is {show_size(margin_bytes)}" if margin_bytes else ""
        raise NoSpaceError(
            f"no space in {folder}: {show_size(size_bytes)} is needed{margin},"
            f" but {show_size(free)} is free"
        )
