"""Which refs hold, or held, some content."""

import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from runstow.store.core import objects, trees
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, NotFoundError
from runstow.store.history import refs
from runstow.store.history.entry import Entry
from runstow.store.history.refs import Ref
from runstow.store.system.source import hash_file

_MAX_PLACES_PER_HASH = 1000


class Holder(NamedTuple):
    """An entry that has some content: as a whole, or at `path` inside its tree."""

    spec: str
    entry: Entry
    path: str
    is_head: bool


def holders(root: Root, wanted: set[str]) -> Iterator[tuple[str, Holder]]:
    """Each place where an entry has one of the hashes, with that hash."""
    if not wanted:
        return
    tree_search = _TreeSearch(root, wanted)
    for ref in refs.each(root, pins=True):
        for index, move in enumerate(ref.moves()):
            if not move.hash:
                continue
            spec = _spec_of(ref, index, move.hash)
            is_head = index == 0
            if move.hash in wanted:
                yield move.hash, Holder(spec, move, "", is_head)
            if move.kind == "tree":
                for digest, path in tree_search.places_in(move.hash):
                    yield digest, Holder(f"{spec}//{path}", move, path, is_head)


def _spec_of(ref: Ref, index: int, digest: str) -> str:
    """How a person would name the entry that lies `index` moves behind the head."""
    if ref.is_pin:
        return digest
    return f"{ref.name}@{{{index}}}" if index else ref.name


class _TreeSearch:
    """A search of trees for some hashes. Entries share most subtrees, so answers are kept."""

    def __init__(self, root: Root, wanted: set[str]) -> None:
        self._root = root
        self._wanted = wanted
        self._answers: dict[tuple[str, int], list[tuple[str, str]]] = {}

    def places_in(self, tree: str, depth: int = 0) -> list[tuple[str, str]]:
        """The hash and relative path of what is wanted in `tree`, at any depth."""
        if (tree, depth) not in self._answers:
            self._answers[tree, depth] = self._search(tree, depth)
        return self._answers[tree, depth]

    def _search(self, tree: str, depth: int) -> list[tuple[str, str]]:
        if depth > trees.MAX_DEPTH:
            return []
        try:
            nodes = objects.read_tree(self._root, tree)
        except (NotFoundError, DamageError):
            return []  # It has expired or was never fetched, or `verify` will report it.
        found = []
        for node in nodes:
            if node.hash in self._wanted:
                found.append((node.hash, node.name))
            if node.type == "tree":
                for digest, path in self.places_in(node.hash, depth + 1):
                    found.append((digest, f"{node.name}/{path}"))
        return found[: _MAX_PLACES_PER_HASH * len(self._wanted)]


def identify(root: Root, path: str, depth: int = 0, *, follow_links: bool = False) -> Node:
    """The node that `put` would make of `path`, without storing anything."""
    status = os.stat(path, follow_symlinks=follow_links)
    name = os.path.basename(path)
    if stat.S_ISLNK(status.st_mode):
        return Node(name, "link", target=os.readlink(path))
    if not stat.S_ISDIR(status.st_mode):
        kind = "exec" if status.st_mode & stat.S_IXUSR else "file"
        return Node(name, kind, hash_file(os.path.realpath(path)), status.st_size)
    trees.check_depth(path, depth)
    nodes = []
    for child_name in os.listdir(path):
        child = f"{path}/{child_name}"
        if child != root.path:
            nodes.append(identify(root, child, depth + 1, follow_links=follow_links))
    digest = trees.digest_of(trees.encode(nodes))
    return Node(name, "tree", digest, sum(node.size for node in nodes))
