"""Whether a file has changed, told without reading it."""

import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from blake3 import blake3

from runstow.store.system import disk


class FileVersion(NamedTuple):
    """What tells one state of a file from the next."""

    inode: int
    size_bytes: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileVersion":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @classmethod
    def at(cls, path: str) -> "FileVersion | None":
        """The version that is at `path` now, or None if nothing is."""
        status = disk.lstat(path)
        return cls.of(status) if status else None

    def equals_but_for_ctime(self, other: "FileVersion") -> bool:
        """A rename, a new link or a chmod moves the ctime, and leaves the bytes alone."""
        return self._replace(ctime_ns=other.ctime_ns) == other


def is_unchanged(found: os.stat_result | None, earlier: os.stat_result | None) -> bool:
    """Whether a name stands for the same version as before. None means that it is absent."""
    if found is None or earlier is None:
        return found is earlier
    if stat.S_ISDIR(earlier.st_mode):
        return os.path.samestat(found, earlier)
    if earlier.st_nlink > 1:  # removing another of its names moves its ctime
        return FileVersion.of(found).equals_but_for_ctime(FileVersion.of(earlier))
    return FileVersion.of(found) == FileVersion.of(earlier)


def digest_of_versions(files: Iterable[tuple[str, os.stat_result | None]]) -> str:
    """A short text that changes when any of these files changes, comes or goes."""
    # Plain tuples, because a scan of 100,000 files makes one for each.
    versions = [(path, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in files if s]
    return blake3(ascii(sorted(versions)).encode()).hexdigest(12)
