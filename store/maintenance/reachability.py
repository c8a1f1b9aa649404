"""What the logs, the repair journal and recent resolves keep alive."""

import os

from runstow.store.core import objects, views
from runstow.store.core.names import is_hash
from runstow.store.core.root import Root
from runstow.store.errors import DamageError, NotFoundError
from runstow.store.history import journal, refs
from runstow.store.history.entry import Move
from runstow.store.history.journal import Journal
from runstow.store.history.records import BadLine
from runstow.store.history.refs import Ref


class Reachable:
    """A set of hashes that has, with each tree, all that is inside it."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self.hashes: set[str] = set()
        # These trees are missing or damaged, so their members are unknown.
        self.unreadable: set[str] = set()

    def add(self, digest: str, kind: str | None) -> None:
        todo = [(digest, kind)]
        while todo:
            digest, kind = todo.pop()
            if digest in self.hashes and digest not in self.unreadable:
                continue
            self.hashes.add(digest)
            if kind != "tree":
                continue
            try:
                members = objects.read_tree(self._root, digest)
            except (NotFoundError, DamageError):
                self.unreadable.add(digest)
                continue
            self.unreadable.discard(digest)
            todo += [(node.hash, node.kind) for node in members if node.hash]

    def add_leased(self, seconds: float) -> set[str]:
        """Add what was resolved within that time, and return the names of its views."""
        leased = views.leased(self._root, seconds)
        for digest in filter(is_hash, leased):
            self.add(digest, objects.kind_of(self._root, digest))
        return leased


class Marks:
    """The objects that the logs and the repair journal name, by how much they matter.

    `needed` must be here. `wanted` is kept if it is here. `released` is named by expired entries.
    """

    def __init__(self, root: Root) -> None:
        refs_folder = root.at("refs")
        if not os.path.isdir(refs_folder):
            raise DamageError(
                f"{refs_folder} is missing; restore it, or if no copy is left, create it with mkdir"
            )
        self.root = root
        self.needed = Reachable(root)
        self.wanted = Reachable(root)
        self.released = Reachable(root)
        # For each hash that a finished repair keeps for its undo, this has the repair's id.
        self.held: dict[str, str] = {}
        # These refs have lost their newest entry.
        self.headless: list[Ref] = []
        # A damaged line maps to its ref, or to None if it is in the repair journal.
        self.bad_lines: dict[BadLine, Ref | None] = {}
        self._is_partial = root.is_partial()

    def _is_optional(self, move: Move) -> bool:
        if move.store == self.root.id:
            return False
        return self._is_partial or move.released_by_peer

    def add_move(self, move: Move) -> None:
        if not move.hash:
            return
        if move.expired:
            self.released.add(move.hash, move.kind)
        elif self._is_optional(move):
            self.wanted.add(move.hash, move.kind)
        else:
            self.needed.add(move.hash, move.kind)

        # A snapshot that has passed through version 0.1 has lost them, and is still whole.
        attributes = move.attributes
        if attributes:
            (self.released if move.expired else self.wanted).add(attributes.hash, "tree")

    def add_ref(self, ref: Ref) -> None:
        for item in ref.standing():
            if isinstance(item, BadLine):
                self.bad_lines[item] = ref
            else:
                self.add_move(item)

    def add_repairs(self) -> None:
        """Mark what unfinished and recent repairs have set aside."""
        for path in Journal(self.root).paths():
            self._add_journal(path)

    def _add_journal(self, path: str) -> None:
        for item in journal.read(path):
            if isinstance(item, BadLine):
                self.bad_lines[item] = None
            elif item.end is None or Journal(self.root).is_recent(item.begin):
                for digest in item.begin["holds"]:
                    self.wanted.add(digest, "file")
                    if item.end and item.end["op"] == "done":
                        self.held[digest] = item.begin["id"]

    def add_all(self) -> "Marks":
        for ref in refs.each(self.root, pins=True):
            self.add_ref(ref)
            newest = next(ref.history(), None)
            is_voided = isinstance(newest, BadLine) and newest not in self.bad_lines
            if is_voided and not ref.is_pin:
                self.headless.append(ref)
        self.add_repairs()
        return self

    def keeps(self, digest: str) -> bool:
        return digest in self.needed.hashes or digest in self.wanted.hashes
