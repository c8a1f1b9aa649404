"""Which refs hold, or held, some content."""

import os
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypedDict

from runstow.store.core import objects, trees
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, NotFoundError
from runstow.store.history import refs, summaries
from runstow.store.history.entry import Entry
from runstow.store.history.refs import Ref
from runstow.store.system.source import hash_file

_MAX_PLACES_PER_HASH = 1000
_PREFIX_DIGITS = 12


class Holder(NamedTuple):
    """An entry that has some content: as a whole, or at `path` inside its tree."""

    spec: str
    entry: Entry
    path: str
    is_head: bool


class _Contents(TypedDict):
    """What the entries of a group of refs hold."""

    prefixes: str  # the first digits of each hash
    trees: list[str]


def holders(root: Root, wanted: set[str]) -> Iterator[tuple[str, Holder]]:
    """Each place where an entry has one of the hashes, with that hash. It reads every log."""
    if wanted:
        yield from _holders_among(refs.each(root, pins=True), wanted, _TreeSearch(root, wanted))


def holders_of(root: Root, digest: str) -> Iterator[Holder]:
    """Like `holders` for one hash. It reads only the logs that may lead to it, or have changed."""
    tree_search = _TreeSearch(root, {digest})
    all_contents = summaries.Summaries(root, "contents", _contents_of)
    candidates = []
    for group in summaries.all_groups(root):
        contents = all_contents.of(group)
        is_named = digest[:_PREFIX_DIGITS] in contents["prefixes"]
        if is_named or any(map(tree_search.places_in, contents["trees"])):
            candidates += group.refs(root)
    candidates.sort(key=lambda ref: ref.escaped)
    for _, holder in _holders_among(candidates, {digest}, tree_search):
        yield holder


def _contents_of(group: list[Ref]) -> _Contents:
    prefixes = set()
    tree_hashes = set()
    for ref in group:
        for move in ref.moves():
            if not move.hash:
                continue
            prefixes.add(move.hash[:_PREFIX_DIGITS])
            if move.kind == "tree":
                tree_hashes.add(move.hash)
    return _Contents(prefixes=" ".join(prefixes), trees=list(tree_hashes))


def _holders_among(
    candidates: Iterable[Ref], wanted: set[str], tree_search: "_TreeSearch"
) -> Iterator[tuple[str, Holder]]:
    for ref in candidates:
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
            listing = objects.read_listing(self._root, tree)
            if not self._may_lead_to_wanted(listing, depth):
                return []
            nodes = trees.decode(listing)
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

    def _may_lead_to_wanted(self, listing: bytes, depth: int) -> bool:
        """Searching a listing's bytes for one hash is far quicker than parsing them."""
        if len(self._wanted) > 1 or min(self._wanted).encode() in listing:
            return True
        return any(self.places_in(subtree, depth + 1) for subtree in trees.subtrees_in(listing))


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
