"""The cache `files`: the hash that each stored file had, so that it isn't read a second time.

There is one cache file for each path that was stored: a folder, or a file that was put by itself.
"""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from runstow.store.core.caches import Cache
from runstow.store.core.root import Root
from runstow.store.system.paths import path_key


class Note(NamedTuple):
    """One version of a file, and its hash. On disk it is a JSON array of these fields."""

    inode: int
    size_bytes: int
    mtime_ns: int
    ctime_ns: int
    hash: str
    # `objects.fingerprint` of the blob when it was known to be intact; None until it is committed.
    fingerprint: int | None

    def describes(self, status: os.stat_result) -> bool:
        """Whether `status` is of the very version that was noted."""
        return (
            self.inode == status.st_ino
            and self.size_bytes == status.st_size
            and self.mtime_ns == status.st_mtime_ns
            and self.ctime_ns == status.st_ctime_ns
        )

    def describes_but_for_ctime(self, status: os.stat_result) -> bool:
        """Like `describes`, but also after a rename, a new link or a chmod."""
        return (
            self.inode == status.st_ino
            and self.size_bytes == status.st_size
            and self.mtime_ns == status.st_mtime_ns
        )

    def with_fingerprint(self, fingerprint: int | None) -> "Note":
        # `_replace` takes twice as long, and a put calls this for each file.
        return Note(
            self.inode, self.size_bytes, self.mtime_ns, self.ctime_ns, self.hash, fingerprint
        )


Notes = dict[str, Note]  # by file name


class _CacheFile(TypedDict):
    """The notes on one stored path, as JSON."""

    path: str
    files: Mapping[str, Sequence[Any]]


def _cache(root: Root) -> Cache[_CacheFile]:
    return Cache(root, "files")


def _read_rows(root: Root, path: str) -> Mapping[str, Sequence[Any]]:
    cached = _cache(root).read(path_key(path))
    return cached.get("files", {}) if cached else {}


def read(root: Root, path: str) -> Notes:
    """The notes on the files directly inside the folder `path`, or on the file `path` itself."""
    return {name: Note._make(row) for name, row in _read_rows(root, path).items()}


def read_one(root: Root, path: str, name: str) -> Note | None:
    row = _read_rows(root, path).get(name)
    return Note._make(row) if row else None


def write(root: Root, path: str, notes: Notes) -> None:
    _cache(root).write({"path": path, "files": notes}, path_key(path))


def hash_when_stored(root: Root, path: str, status: os.stat_result) -> str | None:
    """The hash of `path` when it was stored with this inode, size and mtime, if it ever was."""
    folder, name = os.path.split(path)
    for stored_path in (path, folder):
        note = read_one(root, stored_path, name)
        if note and note.describes_but_for_ctime(status):
            return note.hash
    return None


def paths_that_had(root: Root, wanted: Collection[str]) -> Iterator[tuple[str, str]]:
    """The hash and path of each file that had a wanted hash. It may have changed since."""
    if not wanted:
        return
    for _, cached in _cache(root).items():
        for name, row in cached.get("files", {}).items():
            digest = Note._make(row).hash
            if digest not in wanted:
                continue
            if os.path.isdir(cached["path"]):
                yield digest, f"{cached['path']}/{name}"
            else:
                yield digest, cached["path"]
