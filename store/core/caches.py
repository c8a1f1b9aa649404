"""Checksummed JSON files under cache/. They only save work, so any of them may be missing.

Each cache has one module that owns it, and gives it its type.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

from blake3 import blake3

from runstow.store.core.root import Root
from runstow.store.errors import RunstowError
from runstow.store.system import disk, progress

_T = TypeVar("_T")
# The one cache that is not JSON. `file_names` owns it, and gc empties it along with the objects.
SYMLINK_CACHE = "names"
_COARSEST_CTIME_SECONDS = 2


def is_settled(ctime_ns: int, looked_at: float) -> bool:
    """Whether a file's ctime is sure to move with any change after the time `looked_at`."""
    return looked_at - ctime_ns / 1e9 > _COARSEST_CTIME_SECONDS


class Cache(Generic[_T]):
    """One cached JSON value, or with keys, a folder of them.

    A value whose `path` field names a file that is gone is dropped by gc.
    """

    def __init__(self, root: Root, name: str) -> None:
        self._root = root
        self._top = root.at(f"cache/{name}")

    def _path(self, key: str) -> str:
        return f"{self._top}/{key}" if key else self._top

    def has(self, key: str = "") -> bool:
        return os.path.exists(self._path(key))

    def read(self, key: str = "") -> _T | None:
        try:
            with open(self._path(key), "rb") as file:
                body, _, checksum = file.read().rpartition(b"\n")
        except OSError:
            return None
        if checksum != _checksum(body):
            return None
        value: _T = json.loads(body)
        return value

    def write(self, value: _T, key: str = "") -> None:
        """It is no error if this fails, or if there is no store yet."""
        path = self._path(key)
        body = json.dumps(value).encode()
        with suppress(OSError, RunstowError):
            self._root.make_dirs(os.path.dirname(path))
            with disk.replacing(path, self._root.log_mode, sync=False) as sink:
                sink.write(body + b"\n" + _checksum(body))

    def remove(self, key: str = "") -> None:
        disk.remove(self._path(key))

    def list_keys(self) -> list[str]:
        return sorted(name for name in disk.list_names(self._top) if not name.startswith("."))

    def items(self) -> Iterator[tuple[str, _T]]:
        for key in self.list_keys():
            value = self.read(key)
            if value is not None:
                yield key, value


def _checksum(body: bytes) -> bytes:
    return blake3(body).hexdigest(8).encode()


def tidy(root: Root, older_than_seconds: float) -> None:
    """Drop the values about files that are gone, and the temps of writes that were killed."""
    top = root.at("cache")
    folders = [name for name in disk.list_names(top) if os.path.isdir(f"{top}/{name}")]
    for folder in ["", *folders]:
        if folder == SYMLINK_CACHE:
            continue
        cache = Cache[Any](root, folder)
        for key in disk.list_names(f"{top}/{folder}"):
            progress.advance()
            status = disk.lstat(f"{top}/{folder}/{key}")
            if status is None or root.clock.now() - status.st_mtime < older_than_seconds:
                continue
            if key.startswith(disk.TEMP_PREFIX) or (folder and _is_orphan(cache.read(key))):
                cache.remove(key)


def _is_orphan(value: Any) -> bool:
    if value is None:  # it is damaged
        return True
    return isinstance(value, dict) and "path" in value and not os.path.lexists(value["path"])
