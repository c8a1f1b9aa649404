"""What the logs, the repair journal and recent resolves keep alive."""

import os

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.errors import DamageError, NotFoundError
from runstow.store.history import journal, refs
from runstow.store.history.entry import Move
from runstow.store.history.journal import Journal
from runstow.store.history.records import BadLine
from runstow.store.history.refs import Ref


class Reachable:
    """A set of hashes, closed under "is in the tree"."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self.hashes: set[str] = set()
        self.unreadable: set[str] = set()  # trees whose members are unknown

    def add(self, digest: str, kind: str | None) -> None:
        todo = [(digest, kind)]
        while todo:
            digest, kind = todo.pop()
            if digest in self.hashes and digest not in self.unreadable:
                continue
            self.hashes.add(digest)
            if kind == "tree":
                try:
                    todo += [
                        (n.hash, n.kind) for n in objects.read_tree(self._root, digest) if n.hash
                    ]
                    self.unreadable.discard(digest)
                except (NotFoundError, DamageError):
                    self.unreadable.add(digest)


class Marks:
    """`needed` must be here. `wanted` is kept if it is. `released` is named by expired entries."""

    def __init__(self, root: Root) -> None:
        if not os.path.isdir(root.at("refs")):
            raise DamageError(
                f"{root.at('refs')} is missing; restore it, or if none is left, mkdir it"
            )
        self.root = root
        self.needed, self.wanted, self.released = Reachable(root), Reachable(root), Reachable(root)
        self.held: dict[str, str] = {}  # by a finished repair, for its undo
        self.headless: list[Ref] = []
        self.bad_lines: dict[BadLine, Ref | None] = {}
        # A store that has pulled refs only has other stores' content on demand.
        self._is_partial = is_partial(root)

    def is_needed(self, move: Move) -> bool:
        is_optional = move.store != self.root.id and (self._is_partial or move.released_by_peer)
        return not (move.expired or is_optional)

    def add_move(self, move: Move) -> None:
        if move.hash:
            reach = (
                self.released
                if move.expired
                else self.needed
                if self.is_needed(move)
                else self.wanted
            )
            reach.add(move.hash, move.kind)

    def add_ref(self, ref: Ref) -> None:
        for item in ref.standing():
            if isinstance(item, BadLine):
                self.bad_lines[item] = ref
            else:
                self.add_move(item)

    def add_journal(self, path: str) -> None:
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
            first = next(ref.history(), None)
            is_voided = isinstance(first, BadLine) and first not in self.bad_lines
            self.headless += [ref] if is_voided and not ref.is_pin else []
        for path in Journal(self.root).paths():
            self.add_journal(path)
        return self

    def keeps(self, digest: str) -> bool:
        return digest in self.needed.hashes or digest in self.wanted.hashes


def is_partial(root: Root) -> bool:
    return os.path.exists(root.at("partial"))
