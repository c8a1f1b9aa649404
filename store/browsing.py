"""The store as one tree of folders, in which a path runs through refs, snapshots and trees."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from runstow.store import specs
from runstow.store.core import objects, opening
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import ConflictError, DamageError, InputError, NotFoundError
from runstow.store.history import refs, snapshots
from runstow.store.history.entry import Move
from runstow.store.history.snapshots import Snapshot
from runstow.store.remotes.fetching import Fetcher
from runstow.store.restoring import layers

_LISTINGS_KEPT = 32
# The start of a path that is a spec though no `//` follows it: a selector ends it, or it is a hash.
_SPEC_AT_START = re.compile(r"(.*?@\{.*?\}|(blake3:)?[0-9a-fA-F]{8,64})(?=/|\Z)", re.DOTALL)
_NO_TREE = Node("", "tree")


class Place(NamedTuple):
    """A file or a folder. A folder that only the names of refs make has no hash."""

    node: Node = _NO_TREE
    name: str | None = None  # as a ref would have it; None in a spec, where refs don't count
    spec: str = ""  # by the hash of the outermost tree, against which symlinks are followed
    move: Move | None = None  # the entry that it is, or is a part of
    trail: tuple[str, ...] = ()  # the hashes of the trees on the way to it

    @classmethod
    def of(cls, node: Node, name: str | None = None, move: Move | None = None) -> "Place":
        return cls(node, name, f"blake3:{node.hash}/", move)

    @property
    def is_folder(self) -> bool:
        return self.node.type == "tree"


class Browser:
    """Finds and lists places. It keeps only listings, which never change."""

    def __init__(self, root: Root, origin: Callable[[], Fetcher | None]) -> None:
        self._root = root
        self._origin = origin
        self._members = functools.lru_cache(_LISTINGS_KEPT)(self._read_members)

    def find(self, path: str) -> Place:
        """What is at `path`, which may be any spec. The top is ""."""
        remote = self._origin()
        opening.open_store(self._root)
        if "//" in path:
            return self._find_spec(*specs.split(path))
        place = self._find_name(path)
        if place:
            return place
        start = _SPEC_AT_START.match(path)
        if start:
            return self._find_spec(*specs.split(f"{start[0]}//{path[start.end() :]}"))
        if remote and not path.startswith("ref:"):
            remote.fetch_refs(path, layers.names_around(path))
            place = self._find_name(path)
        return place or self._find_spec(path, [])

    def _find_spec(self, base: str, inner: list[str]) -> Place:
        place = Place.of(specs.find(self._root, base, self._origin()).node)
        for part in inner:
            member = self._member(place, part)
            if member is None:
                raise NotFoundError(f"{base} has no {'/'.join(inner)!r}")
            place = member
        return place

    def _find_name(self, path: str) -> Place | None:
        place = Place(name="")
        if not path:
            return place
        *folders, last = path.split("/")
        for part in folders:
            name = layers.joined(place.name or "", part)
            try:
                place = self._child(place, part) or Place(name=name)
            except (ConflictError, DamageError, NotFoundError):
                if not self._has_refs_below(name):
                    raise
                place = Place(name=name)  # A ref further down may be sound.
        return self._child(place, last)

    def _child(self, folder: Place, part: str) -> Place | None:
        """What a folder has under a name: by its tree, or by a ref."""
        name = layers.joined(folder.name or "", part)
        place = self._member(folder, part)
        for head in self._heads(name):
            if head.node and (place is None or _supersedes(head, place)):
                place = Place.of(head.node, name, head)
        if (place is None or not place.is_folder) and self._has_refs_below(name):
            return Place(name=name)
        return place

    def _heads(self, name: str) -> list[Move]:
        """The live entries that stand for a name: its ref's, and that of a run's spare ref."""
        try:
            own, spare = snapshots.refs_of(self._root, name)
        except InputError:  # No ref can have this name.
            return []
        heads = [own.head(), spare.head()]
        return [head for head in heads if head and head.is_live]

    def _has_refs_below(self, name: str) -> bool:
        try:
            return any(ref.live_tip() for ref in refs.each(self._root, f"{name}/"))
        except InputError:
            return False

    def _read_members(self, digest: str) -> dict[str, Node]:
        remote = self._origin()
        if remote:
            remote.fetch(digest, members=False)
        return {node.name: node for node in objects.read_tree(self._root, digest)}

    def _member(self, folder: Place, part: str) -> Place | None:
        """What a folder's tree has under a name. A symlink is followed, inside the same entry."""
        if not folder.is_folder or not folder.node.hash:
            return None
        node = self._members(folder.node.hash).get(part)
        if node is None:
            return None
        spec = f"{folder.spec}/{part}"
        trail = (*folder.trail, folder.node.hash)
        if node.type == "link":
            why = f"{part} is a symlink to {node.target}"
            try:
                node = specs.find(self._root, spec, self._origin()).node
            except (InputError, NotFoundError):
                raise LinkError(f"{why}, which was not stored with it") from None
            if node.hash in trail:
                raise LinkError(f"{why}, which is a loop")
        name = None if folder.name is None else layers.joined(folder.name, part)
        return Place(node, name, spec, folder.move, trail)

    def children(self, folder: Place) -> Iterator[tuple[str, Place]]:
        """All that is in a folder, by name. What can't be followed is left out with a warning."""
        in_tree = self._members(folder.node.hash) if folder.node.hash else {}
        with_refs, listed = self._names_of_refs(folder)
        for part in sorted(listed.union(in_tree)):
            look_up = self._child if part in with_refs else self._member
            try:
                child = look_up(folder, part)
            except (LinkError, ConflictError, DamageError) as error:
                warnings.warn(f"left out of a listing: {error}", stacklevel=2)
                continue
            if child:
                yield part, child

    def _names_of_refs(self, folder: Place) -> tuple[set[str], set[str]]:
        """The names in a folder at or below which there are refs, and those to be listed."""
        with_refs: set[str] = set()
        listed: set[str] = set()
        if folder.name is None:
            return with_refs, listed
        prefix = f"{folder.name}/" if folder.name else ""
        for ref in refs.each(self._root, prefix):
            part, _, _ = ref.name.removeprefix(prefix).partition("/")
            with_refs.add(part)
            if part in listed or part == snapshots.SPARE_NAME:
                continue
            tip = ref.live_tip()
            if tip and not _is_left_to_snapshot(tip, folder):
                listed.add(part)
        return with_refs, listed


class LinkError(NotFoundError):
    """A stored symlink that leads to no content."""


def _is_older(head: Move, other: Move) -> bool:
    # A deleted file gets its entry late, when its path may have been used again already.
    return head.time < other.time or "deleted" in head.record


def _supersedes(head: Move, place: Place) -> bool:
    """Whether a ref's head stands for its name, though something else has that name too."""
    if head.op != "agent" or place.move is None:
        return True
    if place.move.op != "agent" and place.move.ref == place.name:
        return False
    # The ref `RUN/checkpoints` holds one checkpoint, and the folder of that name has them all.
    return not layers.is_in_series(head) and not _is_older(head, place.move)


def _is_left_to_snapshot(head: Move, folder: Place) -> bool:
    """Whether this is the agent's ref for a path on which `folder`'s snapshot has the last word."""
    snapshot = Snapshot.of(folder.move) if folder.move else None
    if snapshot is None or head.op != "agent" or Snapshot.of(head):
        return False
    if not snapshot.covers(layers.relative(head.ref, snapshot.run), is_folder=head.kind == "tree"):
        return False
    return layers.is_in_series(head) or _is_older(head, snapshot.move)
