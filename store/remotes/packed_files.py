"""Copying a packed file: its pieces and then its recipe, or its plain bytes if that fails."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from runstow.store.core import objects, opening
from runstow.store.core.batch import Batch
from runstow.store.core.packed import pieces, recipes
from runstow.store.core.packed.pieces import Index
from runstow.store.core.root import Root
from runstow.store.errors import FULL, DamageError, FormatError, InputError, NotFoundError, cause_of
from runstow.store.remotes.endpoint import WORKERS, Endpoint, read_whole
from runstow.store.remotes.store_endpoint import StoreEndpoint
from runstow.store.system import progress, threads
from runstow.store.system.source import Source

# The errors that concern one object, after which a transfer goes on.
OBJECT_ERRORS = (NotFoundError, DamageError, FormatError)
# A bad sector under one piece must not stop a transfer either.
_PACK_ERRORS = (*OBJECT_ERRORS, InputError, OSError)


class PackCopier:
    """Copies files that are packed at either endpoint. `count` is told each sent object's size."""

    def __init__(
        self, source: Endpoint, target: Endpoint, count: Callable[[int], None] = lambda _: None
    ) -> None:
        self._source = source
        self._target = target
        self._count = count
        self._piece_locks: dict[str, threading.Lock] = {}
        # The pieces that the target was seen to have, with all their bases.
        self._present_pieces: set[str] = set()
        self._broken_at_source: set[str] = set()
        self._warned_of: set[str] = set()

    def looks_whole_at_target(self, digest: str) -> bool:
        """Whether the target's pack has a readable recipe and all its pieces. None is decoded."""
        try:
            return not self._absent_with_bases(_pieces_of(self._target, digest))
        except _PACK_ERRORS:
            return False

    def copy(self, digest: str) -> None:
        """Make the file readable at the target: packed if possible, or else as a plain blob."""
        try:
            if self._target.has("packs", digest):
                self._complete_pack(digest)
            else:
                self._copy_new_pack(digest)
        except _PACK_ERRORS as error:
            if isinstance(error, OSError) and error.errno in FULL:
                raise
            self.copy_plain(digest)
            self._warn_of_plain_copy(digest, error)

    def copy_plain(self, digest: str) -> None:
        """Give the target the file as a blob, from either form at the source."""
        # The pack goes first, because reading it tells which side is at fault.
        if self._source.has("packs", digest):
            try:
                with self._unpacked(digest) as plain:
                    self._send("blobs", digest, plain)
                return
            except _PACK_ERRORS:
                if not self._source.has("blobs", digest):
                    raise
                self._broken_at_source.add(digest)
        with self._source.open("blobs", digest) as blob:
            self._send("blobs", digest, blob)

    def copy_piece(self, digest: str, dependents: tuple[str, ...] = ()) -> None:
        """Copy a piece after its base. `dependents` are the pieces that wait for this one."""
        if self._target.has("pieces", digest):
            for base in self._absent_with_bases({digest}):
                self.copy_piece(base, (*dependents, digest))
            return
        if digest in dependents or len(dependents) > pieces.MAX_CHAIN:
            raise pieces.damaged(digest, "its bases form a circle")
        with self._source.open("pieces", digest) as source:
            index = pieces.read_index(source, digest)
            if index.base:
                self.copy_piece(index.base, (*dependents, digest))
            with self._piece_locks.setdefault(digest, threading.Lock()):
                if not self._target.has("pieces", digest):
                    self._send("pieces", digest, source, index)

    def _complete_pack(self, digest: str) -> None:
        for piece in self._absent_with_bases(_pieces_of(self._target, digest)):
            self.copy_piece(piece)
        if isinstance(self._target, StoreEndpoint):
            # A piece's own damage shows only once its bases are there.
            objects.check_pack(self._target.root, digest)

    def _copy_new_pack(self, digest: str) -> None:
        digests = _pieces_of(self._source, digest)
        if isinstance(self._source, StoreEndpoint) and self._target.has_whole_trees:
            # A bucket can't check a pack that it receives.
            objects.check_pack(self._source.root, digest)
        list(threads.in_parallel(self.copy_piece, digests, WORKERS))
        with self._source.open("packs", digest) as source:
            self._send("packs", digest, source)

    def _absent_with_bases(self, digests: set[str]) -> set[str]:
        """Which of these pieces and their bases the target lacks."""
        needed = self._target.with_bases(digests, known=self._present_pieces)
        absent = {digest for digest in needed if not self._target.has("pieces", digest)}
        if not absent:
            self._present_pieces.update(needed)
        return absent

    @contextmanager
    def _unpacked(self, digest: str) -> Iterator[Source]:
        """The plain bytes of the source's pack, decoded without any piece of the target's."""
        if isinstance(self._source, StoreEndpoint):
            # Otherwise the damage would show only after much of the file has been sent.
            objects.check_pack(self._source.root, digest)
            with objects.open_pack(self._source.root, digest) as plain:
                yield plain
            return
        # A bucket's pack can't be decoded where it is, so it goes into an empty store first.
        assert isinstance(self._target, StoreEndpoint)
        local = self._target.root
        with Batch(local) as batch:
            spare = opening.create(Root(batch.temp(), local.clock))
            PackCopier(self._source, StoreEndpoint(spare))._copy_new_pack(digest)
            with objects.open_pack(spare, digest) as plain:
                yield plain

    def _send(self, area: str, digest: str, source: Source, index: Index | None = None) -> None:
        progress.expect(source.size)
        with self._target.receiving() as receive:
            receive(area, digest, source, index)
        self._count(source.size)

    def _warn_of_plain_copy(self, digest: str, error: Exception) -> None:
        """Warn once for each side that is at fault: other files there may share the cause."""
        side = self._source if digest in self._broken_at_source else self._target
        if side.name in self._warned_of:
            return
        self._warned_of.add(side.name)
        warnings.warn(
            f"{digest[:12]} was copied unpacked, as its pack can't be read in {side.name}"
            f" ({cause_of(error)}); {side.how_to_heal()}",
            stacklevel=2,
        )


def _pieces_of(side: Endpoint, digest: str) -> set[str]:
    """The pieces that a side's recipe names."""
    recipe = recipes.decode(read_whole(side, "packs", digest), digest)
    return recipe.piece_hashes()
