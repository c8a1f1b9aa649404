"""Copying the objects that one side lacks: pieces before packs, members before trees."""

import threading
from collections.abc import Iterable, Iterator

from runstow.store.core import objects, trees
from runstow.store.core.packed import pieces, recipes
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, FormatError, NotFoundError, RunstowError
from runstow.store.remotes.endpoint import Endpoint, Receiver, checked_blocks
from runstow.store.remotes.results import Transferred
from runstow.store.remotes.store_endpoint import StoreEndpoint
from runstow.store.system import progress, threads

WORKERS = 4
# Asking a bucket what it has is mostly waiting, so more threads do that.
_LISTING_WORKERS = 4 * WORKERS
_GROUP_OBJECTS = 32
_GROUP_BYTES = 4 << 20
_LONGEST_CHAIN = 64


class Copier:
    """Copies content from one endpoint to another, and counts it in `result`.

    What is missing or damaged at the source is noted in `failed`, and the rest goes on. Unless it
    is `thorough`, it doesn't look into a tree that a bucket already has, or into a store's pack.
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
        self._piece_locks: dict[str, threading.Lock] = {}
        self._members: dict[str, list[Node]] = {}
        # The pieces that the target was seen to have with all their bases.
        self._whole_pieces: set[str] = set()
        # By hash, why an object was not copied. A tree has the error of a member that failed.
        self.failed: dict[str, RunstowError] = {}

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
            return trees.decode(_read_whole(self._source, "trees", digest))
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
            return trees.decode(_read_whole(side, "trees", digest))
        except (NotFoundError, DamageError) as error:
            is_whole_at_target = is_at_target and self._target.has_whole_trees
            if not is_whole_at_target:
                self._note_failure(digest, error)
            return []

    def _fail_if_a_member_failed(self, digest: str) -> None:
        for member in self._members[digest]:
            if member.hash in self.failed:
                self.failed[digest] = self.failed[member.hash]
                return

    def _copy_files(self, files: list[Node]) -> None:
        has_bucket = self._target.has_whole_trees or self._source.has_whole_trees
        workers = _LISTING_WORKERS if has_bucket and len(files) > 1 else 1
        areas = list(threads.in_parallel(self._area_to_send, files, workers))
        plain = [node for node, area in zip(files, areas, strict=True) if area == "blobs"]
        packed = [node for node, area in zip(files, areas, strict=True) if area == "packs"]
        progress.expect(sum(node.size for node in plain))
        self._send_all("blobs", plain)
        for node in packed:
            try:
                if self._target.has("packs", node.hash):
                    self._complete_pack(node)
                else:
                    self._copy_packed(node)
            except (NotFoundError, DamageError) as error:
                self._note_failure(node.hash, error)

    def _area_to_send(self, node: Node) -> str | None:
        """The form in which a file is sent, or None if the target has all of it in either."""
        self._target.forget_if_wrong_size(node.hash, node.size)
        if self._target.has("blobs", node.hash):
            return None
        if self._target.has("packs", node.hash) and not self._missing_from_pack(node.hash):
            return None
        return "packs" if self._source.has("packs", node.hash) else "blobs"

    def _missing_from_pack(self, digest: str) -> set[str]:
        """The pieces that a pack at the target lacks, as when one is in quarantine."""
        if not self._is_thorough or not isinstance(self._target, StoreEndpoint):
            return set()
        return self._missing_pieces(recipes.pieces_of(self._target.root, digest, lenient=True))

    def _missing_pieces(self, digests: set[str]) -> set[str]:
        """Which of these pieces and their bases the target lacks. A bucket has no quarantine."""
        target = self._target
        if not isinstance(target, StoreEndpoint):
            return set()
        needed = pieces.with_bases(target.root, digests, lenient=True, known=self._whole_pieces)
        missing = {digest for digest in needed if not target.has("pieces", digest)}
        if not missing:
            self._whole_pieces.update(needed)
        return missing

    def _complete_pack(self, node: Node) -> None:
        """Send the pieces that the target's pack lacks, or else a store's plain bytes."""
        try:
            for digest in self._missing_from_pack(node.hash):
                self._copy_piece(digest)
        except (NotFoundError, DamageError):
            # The two sides may have chosen other bases.
            if not isinstance(self._source, StoreEndpoint):
                raise
            with objects.open_blob(self._source.root, node.hash) as source:
                with self._target.receiving() as receive:
                    receive("blobs", node.hash, source, None)
                self._count(source.size)

    def _copy_packed(self, node: Node) -> None:
        recipe = recipes.decode(_read_whole(self._source, "packs", node.hash), node.hash)
        if isinstance(self._source, StoreEndpoint) and self._target.has_whole_trees:
            # A bucket can't check a pack that it receives.
            objects.check_pack(self._source.root, node.hash)
        digests = {segment.piece for segment in recipe.segments}
        list(threads.in_parallel(self._copy_piece, digests, WORKERS))
        self._send_all("packs", [node])

    def _copy_piece(self, digest: str, dependents: tuple[str, ...] = ()) -> None:
        """Copy a piece after its base. `dependents` are the pieces that wait for this one."""
        if self._target.has("pieces", digest):
            for base in self._missing_pieces({digest}):
                self._copy_piece(base, (*dependents, digest))
            return
        if digest in dependents or len(dependents) > _LONGEST_CHAIN:
            raise pieces.damaged(digest, "its bases form a circle")
        with self._source.open("pieces", digest) as source:
            index = pieces.read_index(source, digest)
            if index.base:
                self._copy_piece(index.base, (*dependents, digest))
            with self._piece_locks.setdefault(digest, threading.Lock()):
                if self._target.has("pieces", digest):
                    return
                progress.expect(source.size)
                with self._target.receiving() as receive:
                    receive("pieces", digest, source, index)
                self._count(source.size)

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
        except (NotFoundError, DamageError, FormatError) as error:
            self._note_failure(digest, error)

    def _note_failure(self, digest: str, error: RunstowError) -> None:
        # A traceback would keep alive the blocks that its frames hold.
        self.failed[digest] = error.with_traceback(None)

    def _count(self, size_bytes: int) -> None:
        with self._result_lock:
            self._result.objects += 1
            self._result.bytes += size_bytes


def _read_whole(side: Endpoint, area: str, digest: str) -> bytes:
    """The checked bytes of a tree's listing or a pack's recipe."""
    with side.open(area, digest) as source:
        return b"".join(checked_blocks(area, digest, source))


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
