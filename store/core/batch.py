"""New objects on their way in: staged without a lock, then made durable together."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

from blake3 import blake3

from runstow.store.core import locking, objects, reserve, scratch, trees
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import ConflictError
from runstow.store.system import disk, progress
from runstow.store.system.source import FileSource, digest_of

# A pack must not appear before its pieces, nor a tree before its members.
_ORDER = ("pieces", "packs", "blobs", "trees")
_FILES_BETWEEN_FLUSHES = 4000


class CollectedError(ConflictError):
    """gc took an object that the batch counted on. Stage it again."""


class Batch(ExitStack):
    def __init__(self, root: Root, guard: Callable[[int], None] | None = None) -> None:
        super().__init__()
        self.root, self.guard = root, guard
        self._scratch: tuple[str, int] | None = None
        self._is_anothers = not os.geteuid() and os.stat(root.path).st_uid != 0
        self._opening = threading.Lock()
        self._count = itertools.count()
        self._staged: dict[str, dict[str, str]] = {area: {} for area in _ORDER}
        self._present: dict[str, set[str]] = {area: set() for area in _ORDER}

    def __enter__(self) -> Self:
        return self

    def temp(self) -> str:
        """A new path in this batch's scratch folder."""
        return f"{self._open_scratch()[0]}/{next(self._count)}"

    def _open_scratch(self) -> tuple[str, int]:
        with self._opening:
            self._scratch = self._scratch or self.enter_context(scratch.new_folder(self.root))
        return self._scratch

    def count_on(self, area: str, digest: str) -> None:
        self._present[area].add(digest)

    def stage(self, area: str, digest: str, temp: str) -> None:
        self._staged[area][digest] = temp

    def _has(self, kind: str, digest: str) -> bool:
        area = objects.area_of(kind)
        if digest in self._staged[area] or digest in self._present[area]:
            return True
        # What is there is hashed, not trusted: putting content again is how users heal it.
        is_there = self.root.has(area, digest) or self.root.has("packs", digest)
        if is_there and objects.is_intact(self.root, kind, digest):
            self.count_on(area, digest)
            return True
        return False

    def finish(self, fd: int, size: int) -> None:
        """Give a staged file the mode and the seal of an object."""
        os.fchmod(fd, self.root.object_mode)
        objects.seal(fd, size)
        if self._is_anothers:
            disk.hand_over(fd, self.root.path)

    def add_bytes(self, data: bytes, kind: str = "file") -> str:
        digest = trees.digest_of(data) if kind == "tree" else blake3(data).hexdigest()
        if not self._has(kind, digest):
            self.stage_bytes(objects.area_of(kind), digest, data)
        return digest

    def stage_bytes(self, area: str, digest: str, data: bytes) -> None:
        # Not disk.new_file, whose layers cost as much as a small file's system calls.
        if self.guard:
            self.guard(len(data))
        fd = os.open(temp := self.temp(), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            disk.write_all(fd, data, 0)
            self.finish(fd, len(data))
        finally:
            os.close(fd)
        self.stage(area, digest, temp)
        progress.advance(len(data))
        if len(self._staged[area]) % _FILES_BETWEEN_FLUSHES == 0:
            disk.start_syncing(self.root.path)

    def add_tree(self, name: str, nodes: list[Node]) -> Node:
        digest = self.add_bytes(trees.encode(nodes), "tree")
        return Node(name, "tree", digest, sum(node.size for node in nodes))

    def add_stream(self, blocks: Iterable[disk.Bytes], can_repeat: bool = False) -> Node:
        """Hash and copy in one read. What can't be read twice is kept even if the store has it."""
        temp, hasher = self.temp(), blake3()
        with disk.new_file(temp, 0o600, self.guard, sync=False) as sink:

            def hashed() -> Iterator[disk.Bytes]:
                for block in blocks:
                    hasher.update(block)
                    yield block

            sink.write_each(hashed())
            self.finish(sink.fd, sink.size)
        return self._keep(temp, Node("", "file", hasher.hexdigest(), sink.size), can_repeat)

    def add_source(self, source: FileSource, size: int) -> Node:
        """The first `size` bytes of an open file."""
        if size <= disk.BLOCK_BYTES:
            return Node("", "file", self.add_bytes(source.read(0, size)), size)
        if size == source.size:
            temp = self.temp()
            with disk.new_file(temp, 0o600, sync=False) as sink:
                if disk.clone(source.fd, sink.fd):
                    self.finish(sink.fd, size)
                    # The source is hashed, because the clone's pages are not in the cache.
                    return self._keep(temp, Node("", "file", digest_of(source), size), True)
            os.unlink(temp)
        disk.require_space(self.root.path, size)
        if self.guard:
            self.guard(size)
        progress.expect(size)
        return self.add_stream(source.passing_blocks(size), can_repeat=True)

    def _keep(self, temp: str, node: Node, can_repeat: bool) -> Node:
        if self._has("file", node.hash) and can_repeat:
            os.unlink(temp)
        else:
            self._present["blobs"].discard(node.hash)
            self.stage("blobs", node.hash, temp)
        return node

    def sync(self, paths: Iterable[str]) -> None:
        disk.sync_many(paths, self._open_scratch()[1])

    @contextmanager
    def committed(self) -> Iterator[None]:
        """Make all of it durable, and keep gc away while the caller names it in a log."""
        root = self.root
        self.sync(temp for staged in self._staged.values() for temp in staged.values())
        with locking.keeping(root):
            folders = set()
            for area, digests in self._present.items():
                for digest in digests:
                    if not root.has(area, digest):
                        if area != "blobs" or not objects.kind_of(root, digest):
                            raise CollectedError(
                                f"{digest[:12]} was collected meanwhile; try again"
                            )
                        folders.add(f"packs/{digest[:2]}")
                    # Whoever stored it may have died between the rename and the sync.
                    folders.add(f"{area}/{digest[:2]}")
            for area, staged in self._staged.items():
                for fan in {f"{area}/{digest[:2]}" for digest in staged}:
                    if not os.path.isdir(root.at(fan)):
                        root.make_dirs(root.at(area))
                        disk.make_dir(root.at(fan), root.dir_mode)
                    folders.add(fan)
                for digest, temp in staged.items():
                    disk.rename(temp, root.object_path(area, digest))
                    progress.advance()
                if area == "pieces" and self._staged["packs"]:
                    self._sync_folders(folders)
            self._sync_folders(folders)
            for area in _ORDER:
                self._staged[area].clear()
                self._present[area].clear()
            yield

    def _sync_folders(self, fans: set[str]) -> None:
        folders = fans | {os.path.dirname(fan) for fan in fans}
        self.sync(filter(os.path.isdir, map(self.root.at, sorted(folders))))

    def commit(self) -> None:
        with self.committed():
            pass


def adopt(root: Root, path: str, digest: str) -> None:
    """Move the file at `path`, whose hash is known, into the store. It needs no space."""
    target = root.object_path("blobs", digest)
    disk.sync_path(path)
    reserve.even_if_full(root, lambda: root.make_dirs(os.path.dirname(target)))
    reserve.even_if_full(root, lambda: disk.rename(path, target))
    root.sync_upwards(os.path.dirname(target))
    with suppress(OSError):  # an unsealed blob is hashed and sealed by its next reader
        os.chown(target, os.geteuid(), os.stat(root.path).st_gid if root.shared else -1)
        os.chmod(target, root.object_mode)
        objects.seal(target, os.stat(target).st_size)
        disk.hand_over(target, root.path)
