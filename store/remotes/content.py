"""Copying the objects that one end lacks: pieces before packs, members before trees."""

import threading
from collections.abc import Iterable, Iterator

from runstow.store.core import objects, trees
from runstow.store.core.packed import pieces, recipes
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, FormatError, NotFoundError, describe
from runstow.store.remotes import endpoints
from runstow.store.remotes.endpoints import Endpoint, Receiver, StoreEndpoint
from runstow.store.remotes.results import Transferred
from runstow.store.system import progress, threads

WORKERS = 4
_GROUP_OBJECTS, _GROUP_BYTES = 32, 4 << 20


class Copier:
    """Content that is missing or damaged at the source is noted in `failed`; the rest goes on."""

    def __init__(
        self, source: Endpoint, target: Endpoint, result: Transferred, thorough: bool = True
    ) -> None:
        self._source, self._target, self._result = source, target, result
        self._trusts_trees = target.has_whole_trees and not thorough
        self._lock = threading.Lock()
        self._piece_locks: dict[str, threading.Lock] = {}
        self._members: dict[str, list[Node]] = {}
        self.failed: dict[str, str] = {}

    def copy(self, nodes: Iterable[Node]) -> None:
        levels, files = list[list[str]](), dict[str, Node]()
        level = {node.hash: node for node in nodes}
        while level:
            if len(levels) > trees.MAX_DEPTH:
                raise DamageError("a tree is nested past the limit")
            files |= {digest: node for digest, node in level.items() if node.kind == "file"}
            folders = [digest for digest, node in level.items() if node.kind == "tree"]
            levels.append(folders)
            listings = threads.in_parallel(self._listing, folders, min(WORKERS, len(folders)))
            level = {node.hash: node for listing in listings for node in listing if node.hash}
        self._copy_files(list(files.values()))
        for folders in reversed(levels):
            for digest in folders:
                lacking = (
                    self.failed[n.hash] for n in self._members[digest] if n.hash in self.failed
                )
                self.failed |= {digest: why} if (why := next(lacking, None)) else {}
            self._send_all("trees", [Node("", "tree", d) for d in folders if d not in self.failed])

    def _listing(self, digest: str) -> list[Node]:
        if digest not in self._members:
            self._members[digest] = []
            is_there = self._target.has("trees", digest)
            # A store's own copy is the cheaper one to read.
            end = (
                self._target
                if is_there and isinstance(self._target, StoreEndpoint)
                else self._source
            )
            try:
                if not (is_there and self._trusts_trees):
                    with end.open("trees", digest) as source:
                        self._members[digest] = trees.decode(
                            b"".join(endpoints.checked("trees", digest, source))
                        )
            except (NotFoundError, DamageError) as error:
                self.failed |= (
                    {} if is_there and self._target.has_whole_trees else {digest: describe(error)}
                )
        return self._members[digest]

    def _copy_files(self, files: list[Node]) -> None:
        def form(node: Node) -> str | None:
            self._target.doubt(node.hash, node.size)
            if self._target.has("blobs", node.hash) or self._target.has("packs", node.hash):
                return None
            return "packs" if self._source.has("packs", node.hash) else "blobs"

        is_remote = self._target.has_whole_trees or self._source.has_whole_trees
        forms = list(
            threads.in_parallel(form, files, 4 * WORKERS if is_remote and files[1:] else 1)
        )
        plain = [node for node, area in zip(files, forms, strict=True) if area == "blobs"]
        progress.expect(sum(node.size for node in plain))
        self._send_all("blobs", plain)
        for node in (node for node, area in zip(files, forms, strict=True) if area == "packs"):
            try:
                with self._source.open("packs", node.hash) as source:
                    recipe = recipes.decode(
                        b"".join(endpoints.checked("packs", node.hash, source)), node.hash
                    )
                if isinstance(self._source, StoreEndpoint) and self._target.has_whole_trees:
                    objects.check_pack(self._source.root, node.hash)  # a bucket can't check it
                list(
                    threads.in_parallel(
                        self.copy_piece, {s.piece for s in recipe.segments}, WORKERS
                    )
                )
                self._send_all("packs", [node])
            except (NotFoundError, DamageError) as error:
                self.failed[node.hash] = describe(error)

    def copy_piece(self, digest: str, chain: tuple[str, ...] = ()) -> None:
        if self._target.has("pieces", digest):
            return
        if digest in chain or len(chain) > 64:
            raise pieces.damaged(digest, "its bases form a circle")
        with self._source.open("pieces", digest) as source:
            if base := pieces.read_index(source, digest).base:
                self.copy_piece(base, (*chain, digest))
            with self._piece_locks.setdefault(digest, threading.Lock()):
                if not self._target.has("pieces", digest):
                    progress.expect(source.size)
                    with self._target.receiving() as receive:
                        receive("pieces", digest, source, base)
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
            self.failed[digest] = describe(error)

    def copy_one(self, area: str, digest: str) -> None:
        self._send_all(area, [Node("", "file", digest)])

    def _count(self, size: int) -> None:
        with self._lock:
            self._result.objects += 1
            self._result.bytes += size


def _grouped(nodes: list[Node]) -> Iterator[list[Node]]:
    """Small objects are made durable together; a large one as soon as it has arrived."""
    group, size = [], 0
    for node in nodes:
        group.append(node)
        size += node.size
        if len(group) >= _GROUP_OBJECTS or size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    yield from [group] if group else []
