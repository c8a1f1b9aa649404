"""Which piece is a difference from which, to keep chains short and free of circles."""

from collections import defaultdict
from contextlib import suppress

from runstow.store.core import objects
from runstow.store.core.packed import pieces
from runstow.store.core.root import Root
from runstow.store.errors import DamageError


class Chains:
    """The base of each piece whose index can be read, or None if it stands alone."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self.bases: dict[str, str | None] = {}
        self._dependents: dict[str | None, set[str]] = defaultdict(set)
        for digest in objects.each(root, "pieces"):
            self.reread(digest)

    def reread(self, piece: str) -> None:
        """Forget what was planned for a piece, and take its base from its file."""
        old_base = self.bases.pop(piece, None)
        self._dependents[old_base].discard(piece)
        with suppress(OSError, DamageError):
            self.link(piece, pieces.stored_index(self._root, piece).base)

    def link(self, piece: str, base: str | None) -> None:
        self.bases[piece] = base
        self._dependents[base].add(piece)

    def allows(self, piece: str, base: str, most_bases: int) -> bool:
        """Whether `piece` can be a difference from `base`, with no circle or too long a chain."""
        for _ in range(most_bases - self._depth_of_dependents(piece, most_bases)):
            if base == piece or base not in self.bases:
                return False
            next_base = self.bases[base]
            if next_base is None:
                return True
            base = next_base
        return False

    def end_of(self, piece: str) -> str | None:
        """The piece that stands alone at the end of this one's chain, if that is whole."""
        seen = set()
        while piece in self.bases and piece not in seen:
            seen.add(piece)
            base = self.bases[piece]
            if base is None:
                return piece
            piece = base
        return None

    def _depth_of_dependents(self, piece: str, limit: int) -> int:
        """The length of the longest chain that leads to `piece`, counted up to the limit."""
        level = [piece]
        for depth in range(limit):
            level = [dependent for base in level for dependent in self._dependents.get(base, ())]
            if not level:
                return depth
        return limit
