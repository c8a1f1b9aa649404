"""Which refs hold, or held, some content."""

import functools
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from runstow.store.core import objects, trees
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, InputError, NotFoundError
from runstow.store.history import refs
from runstow.store.history.entry import Entry
from runstow.store.system.source import hash_file


class Holder(NamedTuple):
    spec: str
    entry: Entry
    path: str
    is_head: bool


def holders(root: Root, wanted: set[str]) -> Iterator[tuple[str, Holder]]:
    """Each place where an entry has one of the hashes, with that hash."""

    @functools.cache
    def inside(tree: str, depth: int) -> list[tuple[str, str]]:
        found = []
        with suppress(NotFoundError, DamageError):  # expired, never fetched, or verify's business
            for node in objects.read_tree(root, tree) if depth <= trees.MAX_DEPTH else ():
                found += [(node.hash, node.name)] if node.hash in wanted else []
                if node.type == "tree":
                    found += [(d, f"{node.name}/{p}") for d, p in inside(node.hash, depth + 1)]
        return found[: 1000 * len(wanted)]

    for ref in refs.each(root, pins=True) if wanted else ():
        for index, move in enumerate(ref.moves()):
            if not move.hash:
                continue
            spec = move.hash if ref.is_pin else f"{ref.name}@{{{index}}}" if index else ref.name
            if move.hash in wanted:
                yield move.hash, Holder(spec, move, "", not index)
            for digest, path in inside(move.hash, 0) if move.kind == "tree" else ():
                yield digest, Holder(f"{spec}//{path}", move, path, not index)


def identify(root: Root, path: str, depth: int = 0, follow_links: bool = False) -> Node:
    """The node that `put` would make of `path`, without storing anything."""
    status, name = os.stat(path, follow_symlinks=follow_links), os.path.basename(path)
    if stat.S_ISLNK(status.st_mode):
        return Node(name, "link", target=os.readlink(path))
    if not stat.S_ISDIR(status.st_mode):
        kind = "exec" if status.st_mode & stat.S_IXUSR else "file"
        return Node(name, kind, hash_file(os.path.realpath(path)), status.st_size)
    if depth > trees.MAX_DEPTH:
        raise InputError(f"{path[:200]} is nested past the limit of {trees.MAX_DEPTH} levels")
    children = (f"{path}/{child}" for child in os.listdir(path))
    nodes = [
        identify(root, child, depth + 1, follow_links) for child in children if child != root.path
    ]
    return Node(name, "tree", trees.digest_of(trees.encode(nodes)), sum(n.size for n in nodes))
