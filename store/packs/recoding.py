"""Turning the XOR differences that version 0.1 wrote into integer differences, where that pays.

A piece keeps its base, so no chain changes.
"""

import os
from contextlib import suppress

from runstow.store.core import features
from runstow.store.core.batch import Batch, CollectedError
from runstow.store.core.caches import Cache
from runstow.store.core.packed import pieces, recipes
from runstow.store.core.packed.pieces import Index
from runstow.store.core.packed.reader import check_piece
from runstow.store.core.root import INTEGER_DIFFERENCES, Root
from runstow.store.errors import DamageError, describe
from runstow.store.packs.encoding import Base, PiecePlan, write_pieces
from runstow.store.system import disk, progress


class Recoder:
    """Recodes the pieces of packed files. Its caller holds the locks.

    The cache `recoded` has the files that are done, so that an idle `pack` opens no piece.
    """

    def __init__(self, root: Root, margin_bytes: int) -> None:
        self._root = root
        self._margin_bytes = margin_bytes
        self._cache: Cache[list[str]] = Cache(root, "recoded")
        self._seen: set[str] = set()
        self.bytes_before = 0
        self.bytes_after = 0
        self.problems: list[str] = []

    def run(self, digests: set[str]) -> None:
        done = set(self._cache.read() or ())
        for digest in sorted(digests - done):
            if not self._root.has("packs", digest):
                continue
            try:
                self._recode_file(digest)
                done.add(digest)
            except (DamageError, FileNotFoundError) as error:
                # It is no problem if gc has taken the file meanwhile.
                if self._root.has("packs", digest):
                    self.problems.append(describe(error))
        self._cache.write(sorted(digest for digest in done if self._root.has("packs", digest)))

    def _recode_file(self, digest: str) -> None:
        for piece in recipes.pieces_of(self._root, digest):
            self._recode_chain(piece)

    def _recode_chain(self, piece: str | None) -> None:
        while piece and piece not in self._seen:
            self._seen.add(piece)
            progress.advance()
            try:
                index = pieces.stored_index(self._root, piece)
            except FileNotFoundError:
                raise pieces.missing(piece) from None
            if index.base and index.is_xor:
                with suppress(CollectedError):
                    self._recode(index, index.base)
            piece = index.base

    def _recode(self, index: Index, base: str) -> None:
        root = self._root
        old = Base.stored(root, index.hash)
        plan = PiecePlan(index.hash, old.cut, Base.stored(root, base))
        old_bytes = os.path.getsize(root.object_path("pieces", index.hash))
        with Batch(root, self._require_space) as batch:
            (written,) = write_pieces(batch, old.source, [plan])
            if written.stored_bytes >= old_bytes:
                return
            # It replaces the only copy of its bytes.
            check_piece(root, index.hash, {index.hash: written.temp})
            batch.count_on("pieces", index.hash)
            batch.count_on("pieces", base)
            batch.stage("pieces", index.hash, written.temp)
            features.declare(root, INTEGER_DIFFERENCES)
            batch.commit()
        self.bytes_before += old_bytes
        self.bytes_after += written.stored_bytes

    def _require_space(self, size_bytes: int) -> None:
        disk.require_space(self._root.path, size_bytes, self._margin_bytes)
