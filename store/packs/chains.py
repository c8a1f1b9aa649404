"""Which piece is a difference from which, to keep chains short and free of circles."""

from collections import defaultdict
from contextlib import suppress

from runstow.store.core import objects
from runstow.store.core.packed import pieces
from runstow.store.core.root import Root
from runstow.store.errors import DamageError


class Chains:
    def __init__(self, root: Root) -> None:
        self._root = root
        self.bases: dict[str, str | None] = {}
        self._dependents: dict[str | None, set[str]] = defaultdict(set)
        for digest in objects.each(root, "pieces"):
            self.reread(digest)

    def reread(self, piece: str) -> None:
        self._dependents[self.bases.pop(piece, None)].discard(piece)
        with suppress(OSError, DamageError):
            self.link(piece, pieces.stored_index(self._root, piece).base)

    def link(self, piece: str, base: str | None) -> None:
        self.bases[piece] = base
        self._dependents[base].add(piece)

    def allows(self, piece: str, base: str) -> bool:
        below, level = 0, [piece]
        while (
            level := [d for p in level for d in self._dependents.get(p, ())]
        ) and below <= pieces.MAX_BASES:
            below += 1
        link: str | None = base
        for _ in range(pieces.MAX_BASES - below):
            if link is None or link == piece or link not in self.bases:
                return False
            if (link := self.bases[link]) is None:
                return True
        return False
