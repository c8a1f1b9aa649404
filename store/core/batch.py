"""New objects on their way in: staged without a lock, then made durable together."""

import itertools
import os
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

from blake3 import blake3

from runstow.store.core import locking, objects, reserve, scratch, trees
from runstow.store.core.root import Root
from runstow.store.core.scratch import Scratch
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
    """Objects that are written to a scratch folder, and enter the store in `committed`.

    Leaving the `with` block discards whatever was not committed. `guard` is told the size of each
    write before it is made, and may raise to refuse it. Threads may add to one batch at once.
    """

    def __init__(self, root: Root, guard: Callable[[int], None] | None = None) -> None:
        super().__init__()
        self.root = root
        self.guard = guard
        self._scratch: Scratch | None = None
        self._scratch_lock = threading.Lock()
        self._temp_numbers = itertools.count()
        self._is_root_in_users_store = os.geteuid() == 0 and os.stat(root.path).st_uid != 0
        # For each area: the temps of new objects by hash, and the stored objects counted on.
        self._staged: dict[str, dict[str, str]] = {area: {} for area in _ORDER}
        self._present: dict[str, set[str]] = {area: set() for area in _ORDER}

    def __enter__(self) -> Self:
        return self

    def temp(self) -> str:
        """A new path in this batch's scratch folder."""
        return f"{self._open_scratch().path}/{next(self._temp_numbers)}"

    def _open_scratch(self) -> Scratch:
        if self._scratch is not None:
            return self._scratch
        with self._scratch_lock:
            if self._scratch is None:
                self._scratch = self.enter_context(scratch.new_folder(self.root))
        return self._scratch

    def count_on(self, area: str, digest: str) -> None:
        """Rely on a stored object. The commit raises CollectedError if it has gone by then."""
        self._present[area].add(digest)

    def stage(self, area: str, digest: str, temp: str) -> None:
        """Have the commit rename the finished file `temp` into the store."""
        self._staged[area][digest] = temp

    def keep_only_blobs(self, wanted: Container[str]) -> None:
        """Discard the other blobs that were staged, and no longer count on the others."""
        staged = self._staged["blobs"]
        for digest in [digest for digest in staged if digest not in wanted]:
            os.unlink(staged.pop(digest))
        self._present["blobs"] = {digest for digest in self._present["blobs"] if digest in wanted}

    def _has(self, kind: str, digest: str) -> bool:
        """Whether the object needs no writing. If the store has it intact, it is counted on."""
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
        self._seal(fd, size)

    def _seal(self, fd: int, size: int) -> None:
        objects.seal(fd, size)
        if self._is_root_in_users_store:
            disk.hand_over(fd, self.root.path)

    def add_bytes(self, data: bytes, kind: str = "file") -> str:
        """Add a blob or a tree's listing, unless the store has it. Returns its hash."""
        digest = trees.digest_of(data) if kind == "tree" else blake3(data).hexdigest()
        if not self._has(kind, digest):
            self.stage_bytes(objects.area_of(kind), digest, data)
        return digest

    def stage_bytes(self, area: str, digest: str, data: bytes) -> None:
        """Write `data` as an object, whether or not the store has it."""
        if self.guard:
            self.guard(len(data))
        # ext4 searches a folder's block entry by entry, and long names mean few entries a block.
        temp = f"{self.temp()}-{digest}"
        # This avoids disk.new_file, whose layers cost as much as a small file's system calls.
        fd = os.open(temp, os.O_WRONLY | os.O_CREAT | os.O_EXCL, self.root.object_mode)
        try:
            disk.write_all(fd, data, 0)
            if self.root.shared:  # The umask may have taken the group's bits.
                os.fchmod(fd, self.root.object_mode)
            self._seal(fd, len(data))
        finally:
            os.close(fd)
        self.stage(area, digest, temp)
        progress.advance(len(data))
        if len(self._staged[area]) % _FILES_BETWEEN_FLUSHES == 0:
            disk.start_syncing(self.root.path)

    def add_tree(self, name: str, nodes: list[Node]) -> Node:
        digest = self.add_bytes(trees.encode(nodes), "tree")
        return Node(name, "tree", digest, sum(node.size for node in nodes))

    def add_stream(self, blocks: Iterable[disk.Bytes], *, can_repeat: bool = False) -> Node:
        """Hash and copy in one read. What can't be read twice is kept even if the store has it."""
        temp = self.temp()
        hasher = blake3()
        with disk.new_file(temp, 0o600, self.guard, sync=False) as sink:
            for block in blocks:
                hasher.update(block)
                sink.write(block)
            self.finish(sink.fd, sink.size)
        node = Node("", "file", hasher.hexdigest(), sink.size)
        self._stage_copy(temp, node.hash, can_repeat=can_repeat)
        return node

    def add_source(self, source: FileSource, size: int) -> Node:
        """Add the first `size` bytes of an open file."""
        if size <= disk.BLOCK_BYTES:
            return Node("", "file", self.add_bytes(source.read(0, size)), size)
        if size == source.size:
            clone = self._add_clone(source)
            if clone:
                return clone
        disk.require_space(self.root.path, size)
        if self.guard:
            self.guard(size)
        progress.expect(size)
        return self.add_stream(source.passing_blocks(size), can_repeat=True)

    def _add_clone(self, source: FileSource) -> Node | None:
        """Add a file by sharing its blocks, or return None where the filesystem can't."""
        temp = self.temp()
        with disk.new_file(temp, 0o600, sync=False) as sink:
            if disk.clone(source.fd, sink.fd):
                self.finish(sink.fd, source.size)
                # The source is hashed, because the clone's pages are not in the cache.
                digest = digest_of(source)
                self._stage_copy(temp, digest, can_repeat=True)
                return Node("", "file", digest, source.size)
        os.unlink(temp)
        return None

    def _stage_copy(self, temp: str, digest: str, *, can_repeat: bool) -> None:
        """Stage a blob that is written, or drop it if the store has it and it can be read again."""
        if self._has("file", digest) and can_repeat:
            os.unlink(temp)
        else:
            self._present["blobs"].discard(digest)
            self.stage("blobs", digest, temp)

    def sync(self, paths: Iterable[str]) -> None:
        """Sync files or folders in the store that were written since the batch's first temp."""
        disk.sync_many(paths, self._open_scratch().fd)

    @contextmanager
    def committed(self) -> Iterator[None]:
        """Make all of it durable, and keep gc away while the caller names it in a log."""
        self.sync(temp for staged in self._staged.values() for temp in staged.values())
        with locking.keeping(self.root):
            # Whoever stored an object may have died between its rename and the sync.
            subfolders = self._check_present()
            for area in _ORDER:
                subfolders |= self._rename_staged(area)
                if area == "pieces" and self._staged["packs"]:
                    self._sync_subfolders(subfolders)
            self._sync_subfolders(subfolders)
            for area in _ORDER:
                self._staged[area].clear()
                self._present[area].clear()
            yield

    def _check_present(self) -> set[str]:
        """Make sure that what was counted on is still stored. Returns the subfolders it is in."""
        root = self.root
        subfolders = set()
        for area, digests in self._present.items():
            for digest in digests:
                if not root.has(area, digest):
                    has_been_packed = area == "blobs" and objects.kind_of(root, digest)
                    if not has_been_packed:
                        raise CollectedError(f"{digest[:12]} was collected meanwhile; try again")
                    subfolders.add(f"packs/{digest[:2]}")
                subfolders.add(f"{area}/{digest[:2]}")
        return subfolders

    def _rename_staged(self, area: str) -> set[str]:
        """Give an area's staged objects their names. Returns the subfolders that they went to."""
        root = self.root
        staged = self._staged[area]
        subfolders = {f"{area}/{digest[:2]}" for digest in staged}
        for subfolder in subfolders:
            if not os.path.isdir(root.at(subfolder)):
                root.make_dirs(root.at(area))
                disk.make_dir(root.at(subfolder), root.dir_mode)
        for digest, temp in staged.items():
            disk.rename(temp, root.object_path(area, digest))
            progress.advance()
        return subfolders

    def _sync_subfolders(self, subfolders: set[str]) -> None:
        """Sync folders such as blobs/ab, and the areas that hold them."""
        areas = {os.path.dirname(subfolder) for subfolder in subfolders}
        paths = [self.root.at(folder) for folder in sorted(subfolders | areas)]
        self.sync(path for path in paths if os.path.isdir(path))

    def commit(self) -> None:
        """Like `committed`, for a caller that already keeps gc away, or names nothing."""
        with self.committed():
            pass


def adopt(root: Root, path: str, digest: str) -> None:
    """Move the file at `path`, whose hash is known, into the store. It needs no space."""
    target = root.object_path("blobs", digest)
    disk.sync_path(path)
    reserve.even_if_full(root, lambda: root.make_dirs(os.path.dirname(target)))
    reserve.even_if_full(root, lambda: disk.rename(path, target))
    root.sync_upwards(os.path.dirname(target))
    with suppress(OSError):  # An unsealed blob is hashed and sealed by its next reader.
        group = os.stat(root.path).st_gid if root.shared else -1  # -1 leaves the group alone.
        os.chown(target, os.geteuid(), group)
        os.chmod(target, root.object_mode)
        objects.seal(target, os.stat(target).st_size)
        disk.hand_over(target, root.path)
