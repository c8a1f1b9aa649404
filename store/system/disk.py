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
# From this many paths on, one syncfs is quicker than an fsync for each.
_SYNCFS_FROM = 48
_SYNCFS_TYPES = ("ext4", "xfs", "btrfs", "tmpfs")

# Constants of Linux that Python does not name.
_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_FICLONE = 0x40049409
_RENAME_NOREPLACE = 1
_RENAME_EXCHANGE = 2
_STATX_BTIME = 0x800
_STATX_BTIME_OFFSET = 80
_STATX_BYTES = 256
_SYNC_FILE_RANGE_WRITE = 2
# What renameat2 answers where its flag is not supported, as on NFS.
_NO_SUCH_FLAG = (errno.EINVAL, errno.ENOSYS)


@functools.cache
def _libc() -> Any:
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    libc.sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
    return libc


def _call(name: str, *arguments: int | bytes) -> None:
    """Call a function of libc, and raise OSError if it fails."""
    import ctypes

    if getattr(_libc(), name)(*arguments) != 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def _renameat2(source: str, target: str, flag: int) -> None:
    _call("renameat2", _AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(target), flag)


def random_id() -> str:
    return os.urandom(8).hex()


def hand_over(made: int | str, folder: str) -> None:
    """Give what root has made in a user's folder to that user, so that sudo locks nobody out."""
    if os.geteuid() != 0:
        return
    status = os.stat(folder or ".")
    if status.st_uid != 0:
        with suppress(PermissionError):
            os.chown(made, status.st_uid, status.st_gid)


def temp_beside(path: str) -> str:
    """A new hidden name in the folder of `path`."""
    return os.path.join(os.path.dirname(path), TEMP_PREFIX + random_id())


def lstat(path: str) -> os.stat_result | None:
    """Like `os.lstat`, but None where nothing is."""
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def list_names(folder: str) -> list[str]:
    """Like `os.listdir`, but empty where there is no folder."""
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
    """A file being written. The disk follows closely, so that the last fsync is short.

    `guard` is told the size of each write before it is made, and may raise to refuse it.
    """

    def __init__(self, fd: int, guard: Callable[[int], None] | None = None) -> None:
        self.fd = fd
        self.size = 0
        self._flushed = 0
        self._guard = guard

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
        """Ask the kernel to start writing. It waits for nothing, so errors are left to fsync."""
        _libc().sync_file_range(
            self.fd, self._flushed, self.size - self._flushed, _SYNC_FILE_RANGE_WRITE
        )
        self._flushed = self.size

    def write_each(self, blocks: Iterable[Bytes]) -> None:
        for block in blocks:
            self.write(block)

    def patch(self, offset: int, data: Bytes) -> None:
        """Overwrite bytes that were written earlier."""
        write_all(self.fd, data, offset)

    def rewind(self, size: int) -> None:
        """Take back all but the first `size` bytes."""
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
    path: str, mode: int = 0o666, guard: Callable[[int], None] | None = None, *, sync: bool = True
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
    path: str, mode: int | None = None, *, sync: bool = True, temp: str = ""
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
        size = os.fstat(fd).st_size
        if not size:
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
        _renameat2(one, other, _RENAME_EXCHANGE)
    except OSError as error:
        if error.errno in _NO_SUCH_FLAG:
            return False
        error.filename = other
        raise
    return True


def birth_ns(path: str) -> int:
    """When a file or a folder was made, or 0 where the system does not say."""
    import ctypes

    statx = getattr(_libc(), "statx", None)
    if statx is None:
        return 0
    answer = ctypes.create_string_buffer(_STATX_BYTES)
    if statx(_AT_FDCWD, os.fsencode(path), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer) != 0:
        return 0
    (answered_fields,) = struct.unpack_from("I", answer)
    if not answered_fields & _STATX_BTIME:
        return 0
    seconds, nanoseconds = struct.unpack_from("qI", answer, _STATX_BTIME_OFFSET)
    return int(seconds * 10**9 + nanoseconds)


def identity_of(folder: str) -> str:
    """What a directory keeps when it is renamed. Inode numbers alone are soon used again."""
    status = lstat(folder)
    born_ns = birth_ns(folder)
    return f"{status.st_ino}-{born_ns}" if status and born_ns else ""


def rename(source: str, target: str) -> None:
    """Replace `target`. The caller syncs its directory, once for many renames."""
    os.rename(source, target)


def rename_new(source: str, target: str) -> None:
    """Like `rename`, but raise FileExistsError where `target` exists."""
    try:
        _renameat2(source, target, _RENAME_NOREPLACE)
    except OSError as error:
        if error.errno not in _NO_SUCH_FLAG:
            error.filename = target
            raise
        # Both mkdir and link refuse a name that exists.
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
    if len(paths) >= _SYNCFS_FROM and _can_trust_syncfs(paths[0]):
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

    if _can_trust_syncfs(folder):
        threading.Thread(target=write_out, daemon=True).start()


def _can_trust_syncfs(path: str) -> bool:
    """Whether syncfs here waits for the disk and reports write errors, as fsync does."""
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
    """Create one folder, unless it exists. The caller syncs its parent."""
    try:
        if mode is None:
            os.mkdir(path, 0o777)
        elif not mode & stat.S_IRWXG:
            os.mkdir(path, mode)
            hand_over(path, os.path.dirname(path))
        elif not os.path.isdir(path):
            _make_shared_dir(path, mode)
    except FileExistsError:
        if not os.path.isdir(path):
            raise


def _make_shared_dir(path: str, mode: int) -> None:
    # Another user must never meet the folder with the mode that our umask gave it.
    temp = temp_beside(path)
    os.mkdir(temp)
    try:
        os.chmod(temp, mode)
        rename_new(temp, path)
    except OSError:
        os.rmdir(temp)
        raise


def open_or_create(path: str, mode: int) -> int:
    """Open a log or a lock file for writing. A new one appears with exactly `mode`."""
    with suppress(FileNotFoundError):
        return os.open(path, os.O_RDWR)
    if mode & stat.S_IRWXG:
        # Another user must never meet the file with the mode that our umask gave it.
        temp = temp_beside(path)
        with new_file(temp, sync=False) as sink:
            os.fchmod(sink.fd, mode)
        try:
            rename_new(temp, path)
        except FileExistsError:
            os.unlink(temp)
    fd = os.open(path, os.O_RDWR | os.O_CREAT, mode)
    hand_over(fd, os.path.dirname(path))
    return fd


def clone(source_fd: int, target_fd: int) -> bool:
    """Share the source's blocks, where the filesystem can."""
    try:
        fcntl.ioctl(target_fd, _FICLONE, source_fd)
    except OSError:
        os.ftruncate(target_fd, 0)
        return False
    return True


def can_clone(folder: str) -> bool:
    """Whether `clone` works in a folder. It leaves nothing there, and raises if it can't write."""
    nameless = os.O_RDWR | os.O_TMPFILE
    try:
        with opened(folder, nameless) as source, opened(folder, nameless) as target:
            return clone(source, target)
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:  # NFS has no nameless files.
            return False
        raise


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
    """Raise NoSpaceError unless `size_bytes` fit and leave `margin_bytes` free."""
    usage = os.statvfs(folder)
    free = usage.f_bavail * usage.f_frsize
    # A filesystem that reports no blocks at all does not know its free space.
    if usage.f_blocks and free < size_bytes + margin_bytes:
        margin = f" and min_free is {show_size(margin_bytes)}" if margin_bytes else ""
        raise NoSpaceError(
            f"no space in {folder}: {show_size(size_bytes)} is needed{margin},"
            f" but {show_size(free)} is free"
        )
