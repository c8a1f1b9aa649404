"""The hidden folder in which a restore makes its verified copies, before any moves into place.

While it exists, the directory may be half restored, so no snapshot is taken of it.
"""

import json
import os
from contextlib import suppress

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, InputError
from runstow.store.history.snapshots import Item, Listing
from runstow.store.remotes.fetching import Fetcher
from runstow.store.repairs.file_states import RESTORE_BEGUN, RESTORE_TEMP
from runstow.store.system import disk, progress, threads
from runstow.store.system.source import hash_file, read_small

_MAX_THREADS = 4


class Staging:
    """The staging folder of the directory `top`. The caller holds that directory's gate."""

    def __init__(self, root: Root, top: str, remote: Fetcher | None) -> None:
        self._root = root
        self._remote = remote
        self._top = top
        self._path = os.path.join(top, RESTORE_TEMP)
        self._files = f"{self._path}/files"
        self._mark = f"{self._path}/{RESTORE_BEGUN}"
        if os.path.islink(self._path) or os.path.isfile(self._path):
            raise InputError(f"{self._path} is in the way; delete it")

    def exists(self) -> bool:
        return os.path.isdir(self._path)

    def at(self, path: str) -> str:
        return f"{self._files}/{path}"

    def begun(self) -> tuple[str, str] | None:
        """The name and the pass of a restore that had begun to change the directory, if any."""
        with suppress(OSError, ValueError, TypeError):
            name, pass_id = json.loads(read_small(self._mark))
            return str(name), str(pass_id)
        return None

    def begin(self, name: str, pass_id: str) -> None:
        with disk.replacing(self._mark) as sink:
            sink.write(json.dumps([name, pass_id]).encode())

    def open(self) -> None:
        """Make it durable and empty. A killed restore's copies may be torn."""
        disk.make_dirs(self._path)
        self.drop_copies()
        os.mkdir(self._files)

    def drop_copies(self) -> None:
        disk.remove(self._files)

    def remove(self) -> None:
        self.drop_copies()
        disk.remove(self._path)
        disk.sync_path(self._top)

    def can_share_blocks(self) -> bool:
        """Whether a copy from the store takes no space here."""
        probe = f"{self._path}/{disk.random_id()}"
        header = self._root.at("store.json")
        with disk.opened(header) as source, disk.new_file(probe, sync=False) as sink:
            can_clone = disk.clone(source, sink.fd)
        os.unlink(probe)
        return can_clone

    def write(self, listing: Listing, paths: list[str]) -> None:
        """Make durable copies of these paths. Folders get their attributes once they are placed."""
        folders = {path for path in paths if listing[path].node.type == "tree"}
        others = [path for path in paths if path not in folders]
        large = [path for path in others if listing[path].node.size > disk.BLOCK_BYTES]
        small = [path for path in others if listing[path].node.size <= disk.BLOCK_BYTES]
        progress.expect(sum(listing[path].node.size for path in others))

        def write_one(path: str) -> None:
            self._write(self.at(path), listing[path])

        with disk.opened(self._path) as anchor:
            for folder in sorted(folders | {os.path.dirname(path) for path in paths}):
                os.makedirs(self.at(folder), exist_ok=True)
                if folder in folders:
                    disk.hand_over(self.at(folder), self._top)
            for path in small:
                write_one(path)
            workers = min(len(large), threads.cores(), _MAX_THREADS)
            list(threads.in_parallel(write_one, large, workers))
            to_sync = [path for path in paths if listing[path].node.type != "link"]
            disk.sync_many(map(self.at, to_sync), anchor)

    def _write(self, target: str, item: Item) -> None:
        node = item.node
        if node.type == "link":
            os.symlink(node.target, target)
            set_mtime(target, item)
            return
        try:
            self._copy(target, item)
        except DamageError:
            if self._remote is None or not self._remote.hashes(node.hash):
                raise
            self._remote.fetch_plain(node.hash)
            self._copy(target, item)

    def _copy(self, target: str, item: Item) -> None:
        node = item.node
        mode = item.mode
        if mode is None:
            mode = 0o777 if node.type == "exec" else 0o666
        with disk.new_file(target, mode | 0o600, sync=False) as sink:
            if not self._clone(node, target, sink):
                sink.write_each(objects.read_blob(self._root, node.hash))
            disk.hand_over(sink.fd, self._top)
            if item.mode is not None:
                os.fchmod(sink.fd, item.mode)
            set_mtime(target, item)

    def _clone(self, node: Node, target: str, sink: disk.Sink) -> bool:
        """Share a plain blob's blocks, where the filesystem can."""
        if node.size <= disk.BLOCK_BYTES:
            return False
        try:
            blob = os.open(self._root.object_path("blobs", node.hash), os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            if not disk.clone(blob, sink.fd):
                return False
        finally:
            os.close(blob)
        if hash_file(target) != node.hash:
            raise objects.damaged(self._root, node.hash)
        progress.advance(node.size)
        return True


def set_mtime(path: str, item: Item) -> None:
    if item.mtime_ns is not None:
        os.utime(path, ns=(item.mtime_ns, item.mtime_ns), follow_symlinks=False)
