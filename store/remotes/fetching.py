"""Fetching from the remote on demand, when a call needs something that the store lacks.

Most calls need nothing, so the modules that copy are imported only on first use.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, NotFoundError

if TYPE_CHECKING:
    from runstow.store.remotes.content import Copier
    from runstow.store.remotes.endpoint import Endpoint
    from runstow.store.remotes.packed_files import PackCopier


class Fetcher:
    """A store's way to its remote, for one call.

    It connects on first use, and what it has listed stays as listed.
    """

    def __init__(self, root: Root, url: str) -> None:
        self._root = root
        self._url = url
        self._opened: Endpoint | None = None

    def _remote(self) -> "Endpoint":
        from runstow.store.remotes import connecting

        if self._opened is None:
            self._opened = connecting.open_source(self._root, self._url, unattended=True)
        return self._opened

    def hashes(self, prefix: str) -> set[str]:
        """The remote's files and trees whose hashes start with `prefix`."""
        found: set[str] = set()
        for area in objects.AREAS:
            found |= self._remote().hashes(area, prefix)
        return found

    def fetch_ref(self, name: str) -> None:
        """Fetch a ref's logs, without their content."""
        from runstow.store.remotes import transfer

        transfer.pull_one_ref(self._root, self._remote(), name)

    def fetch_refs(self, prefix: str, others: list[str]) -> None:
        """Fetch the logs of all refs at or below `prefix`, and of `others`, which are above it."""
        from runstow.store.remotes import transfer

        transfer.pull_logs_around(self._root, self._remote(), prefix, others)

    def has_file(self, digest: str) -> bool:
        return self._remote().has("blobs", digest) or self._remote().has("packs", digest)

    def fetch_all(self, nodes: Iterable[Node]) -> set[str]:
        """Fetch many files or trees at once. Returns the hashes of those that did not arrive."""
        copier = _copier(self._remote(), self._root)
        copier.copy(nodes)
        return set(copier.failed)

    def fetch_listings(self, nodes: Iterable[Node]) -> None:
        """Fetch the listings of these trees and of all trees in them, as far as there are any."""
        _copier(self._remote(), self._root).copy_listings(nodes)

    def fetch(self, digest: str, members: bool) -> None:
        """Fetch a file or a tree's listing; with `members`, also all that is in the tree."""
        kind = objects.kind_of(self._root, digest)
        if kind == "file" or (kind == "tree" and not members):
            return
        remote = self._remote()
        is_tree = kind == "tree" or remote.has("trees", digest)
        node = Node("", "tree" if is_tree else "file", digest)
        _copy(remote, self._root, node, members=members)

    def fetch_plain(self, digest: str) -> None:
        """Fetch a file as a plain blob, even if the remote has it packed."""
        _pack_copier(self._remote(), self._root).copy_plain(digest)

    def fetch_piece(self, digest: str) -> None:
        """Fetch a piece, with the bases that it needs."""
        _pack_copier(self._remote(), self._root).copy_piece(digest)


def _pack_copier(remote: "Endpoint", root: Root) -> "PackCopier":
    from runstow.store.remotes.packed_files import PackCopier
    from runstow.store.remotes.store_endpoint import StoreEndpoint

    return PackCopier(remote, StoreEndpoint(root))


def _copier(remote: "Endpoint", root: Root) -> "Copier":
    from runstow.store.remotes.content import Copier
    from runstow.store.remotes.results import Transferred
    from runstow.store.remotes.store_endpoint import StoreEndpoint

    return Copier(remote, StoreEndpoint(root), Transferred())


def _copy(remote: "Endpoint", root: Root, node: Node, *, members: bool) -> None:
    """Copy one file or tree into `root`, and raise if it doesn't arrive."""
    copier = _copier(remote, root)
    if node.kind == "tree" and not members:
        copier.copy_listing(node.hash)
    else:
        copier.copy([node])
    error = copier.failed.get(node.hash)
    if isinstance(error, DamageError):
        raise error
    if error:
        raise NotFoundError(str(error))
