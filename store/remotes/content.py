"""Copying the objects that one side lacks: files first, and then the trees that hold them."""

import enum
import threading
from collections.abc import Iterable, Iterator

from runstow.store.core import trees
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, NotFoundError, RunstowError, cause_of
from runstow.store.remotes.endpoint import WORKERS, Endpoint, Receiver, read_whole
from runstow.store.remotes.packed_files import OBJECT_ERRORS, PackCopier
from runstow.store.remotes.results import Transferred
from runstow.store.remotes.store_endpoint import StoreEndpoint
from runstow.store.system import progress, threads

# Asking a bucket what it has is mostly waiting, so more threads do that.
_LISTING_WORKERS = 4 * WORKERS
_GROUP_OBJECTS = 32
_GROUP_BYTES = 4 << 20


class _Need(enum.Enum):
    """What the target needs of one file."""

    NOTHING = enum.auto()
    BLOB = enum.auto()
    PACK = enum.auto()


class Copier:
    """Copies content from one endpoint to another, and counts it in `result`.

    What is missing or damaged at the source is noted in `failed`, and the rest goes on. Unless it
    is `thorough`, it doesn't look into a tree that a bucket already has, or into a pack.
    """

    def __init__(
        self, source: Endpoint, target: Endpoint, result: Transferred, *, thorough: bool = True
    ) -> None:
        self._source = source
        self._target = target
        self._result = result
        self._is_thorough = thorough
        self._trusts_trees = target.has_whole_trees and not thorough
        self._result_lock = threading.Lock()
        self._packs = PackCopier(source, target, self._count)
        self._members: dict[str, list[Node]] = {}
        # By hash, why an object was not copied. A tree has the error of a member that failed.
        self.failed: dict[str, RunstowError] = {}
        self._errors_at_target: set[RunstowError] = set()

    def copy(self, nodes: Iterable[Node], earlier: Iterable[Node] = ()) -> None:
        """Copy these files and trees, with all that is in them.

        What they share with an `earlier` tree that a bucket has, the bucket is not asked about.
        """
        files, trees_by_depth = self._walk(nodes, earlier if self._trusts_trees else ())
        self._copy_files(files)
        for digests in reversed(trees_by_depth):
            for digest in digests:
                self._fail_if_a_member_failed(digest)
            whole = [Node("", "tree", digest) for digest in digests if digest not in self.failed]
            self._send_all("trees", whole)

    def explain(self, digest: str) -> str:
        """Why an object has failed, and what to do about it."""
        error = self.failed[digest]
        side = self._target if error in self._errors_at_target else self._source
        return f"{cause_of(error)}; {side.how_to_heal()}"

    def copy_listing(self, digest: str) -> None:
        """Copy a tree without its members."""
        self._send_all("trees", [Node("", "tree", digest)])

    def copy_listings(self, nodes: Iterable[Node]) -> None:
        """Copy these trees and the trees in them, without their files."""
        level = {node.hash: node for node in nodes if node.type == "tree"}
        for _ in range(trees.MAX_DEPTH + 1):
            self._send_all("trees", list(level.values()))
            arrived = [digest for digest in level if digest not in self.failed]
            members = [node for digest in arrived for node in self._members_of(digest)]
            level = {node.hash: node for node in members if node.type == "tree"}
            if not level:
                return

    def _walk(
        self, nodes: Iterable[Node], earlier: Iterable[Node]
    ) -> tuple[list[Node], list[list[str]]]:
        """The files at or below `nodes` that need a look, and such trees' hashes at each depth."""
        earlier_trees = {node.hash for node in earlier if node.type == "tree"}
        replaced = [digest for digest in earlier_trees if self._target.has("trees", digest)]
        files: dict[str, Node] = {}
        trees_by_depth: list[list[str]] = []
        level = {node.hash: node for node in nodes}
        while level:
            if len(trees_by_depth) > trees.MAX_DEPTH:
                raise DamageError("a tree is nested past the limit")
            files |= {digest: node for digest, node in level.items() if node.kind == "file"}
            digests = [digest for digest, node in level.items() if node.kind == "tree"]
            trees_by_depth.append(digests)
            workers = min(WORKERS, len(digests))
            level = {}
            for members in threads.in_parallel(self._members_of, digests, workers):
                level |= {node.hash: node for node in members if node.hash}
            present = {node.hash: node for old in replaced for node in self._earlier_members(old)}
            gone = [node for digest, node in present.items() if digest not in level]
            replaced = [node.hash for node in gone if node.type == "tree"]
            level = {digest: node for digest, node in level.items() if digest not in present}
        return list(files.values()), trees_by_depth

    def _earlier_members(self, digest: str) -> list[Node]:
        """The members of a tree that the target has. The source may have let it go."""
        try:
            return trees.decode(read_whole(self._source, "trees", digest))
        except (NotFoundError, DamageError):
            return []

    def _members_of(self, digest: str) -> list[Node]:
        if digest not in self._members:
            self._members[digest] = self._read_members(digest)
        return self._members[digest]

    def _read_members(self, digest: str) -> list[Node]:
        """A tree's members, or none if they need no look or can't be read."""
        is_at_target = self._target.has("trees", digest)
        if is_at_target and self._trusts_trees:
            return []
        # A store's own copy is the cheaper one to read.
        if is_at_target and isinstance(self._target, StoreEndpoint):
            side: Endpoint = self._target
        else:
            side = self._source
        try:
            return trees.decode(read_whole(side, "trees", digest))
        except (NotFoundError, DamageError) as error:
            is_whole_at_target = is_at_target and self._target.has_whole_trees
            if not is_whole_at_target:
                self._note_failure(digest, error)
                if side is self._target:
                    self._errors_at_target.add(error)
            return []

    def _fail_if_a_member_failed(self, digest: str) -> None:
        for member in self._members[digest]:
            if member.hash in self.failed:
                self.failed[digest] = self.failed[member.hash]
                return

    def _copy_files(self, files: list[Node]) -> None:
        has_bucket = self._target.has_whole_trees or self._source.has_whole_trees
        workers = _LISTING_WORKERS if has_bucket and len(files) > 1 else 1
        needs = list(threads.in_parallel(self._need_of, files, workers))
        plain = [node for node, need in zip(files, needs, strict=True) if need is _Need.BLOB]
        packed = [node for node, need in zip(files, needs, strict=True) if need is _Need.PACK]
        progress.expect(sum(node.size for node in plain))
        self._send_all("blobs", plain)
        for node in plain:
            # `pack` may have replaced the blob in the meantime.
            if node.hash in self.failed and self._source.has("packs", node.hash):
                del self.failed[node.hash]
                packed.append(node)
        for node in packed:
            try:
                self._packs.copy(node.hash)
            except OBJECT_ERRORS as error:
                self._note_failure(node.hash, error)

    def _need_of(self, node: Node) -> _Need:
        self._target.forget_if_wrong_size(node.hash, node.size)
        if self._target.has("blobs", node.hash):
            return _Need.NOTHING
        if not self._target.has("packs", node.hash):
            return _Need.PACK if self._source.has("packs", node.hash) else _Need.BLOB
        if self._is_thorough and not self._packs.looks_whole_at_target(node.hash):
            return _Need.PACK
        return _Need.NOTHING

    def _send_all(self, area: str, nodes: list[Node]) -> None:
        def send(group: list[Node]) -> None:
            with self._target.receiving() as receive:
                for node in group:
                    self._send(receive, area, node.hash)

        groups = list(_grouped(nodes))
        list(threads.in_parallel(send, groups, min(WORKERS, len(groups))))

    def _send(self, receive: Receiver, area: str, digest: str) -> None:
        try:
            if not self._target.has(area, digest):
                with self._source.open(area, digest) as source:
                    receive(area, digest, source, None)
                self._count(source.size)
        except OBJECT_ERRORS as error:
            self._note_failure(digest, error)

    def _note_failure(self, digest: str, error: RunstowError) -> None:
        # A traceback would keep alive the blocks that its frames hold.
        self.failed[digest] = error.with_traceback(None)

    def _count(self, size_bytes: int) -> None:
        with self._result_lock:
            self._result.objects += 1
            self._result.bytes += size_bytes


def _grouped(nodes: list[Node]) -> Iterator[list[Node]]:
    """Groups that are made durable together: many small objects, or up to the next large one."""
    group: list[Node] = []
    size_bytes = 0
    for node in nodes:
        group.append(node)
        size_bytes += node.size
        if len(group) >= _GROUP_OBJECTS or size_bytes >= _GROUP_BYTES:
            yield group
            group = []
            size_bytes = 0
    if group:
        yield group
