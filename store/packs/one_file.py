"""Packing one file: choose its pieces and their bases, write them, read them back, and commit."""

import functools
from contextlib import closing

from runstow.store.core import features, objects
from runstow.store.core.batch import Batch
from runstow.store.core.packed import pieces, recipes
from runstow.store.core.packed.reader import PackedSource, Proven
from runstow.store.core.root import INTEGER_DIFFERENCES, Root
from runstow.store.packs.chains import Chains
from runstow.store.packs.cuts import StoredFile
from runstow.store.packs.encoding import Base, PiecePlan, WrittenPiece, sample_ratio, write_pieces
from runstow.store.system import disk
from runstow.store.system.source import digest_of

_LEAST_PROSPECT_BYTES = 64 << 10
_PAYS_BELOW = 0.97
_DIFFERENCE_PAYS_BELOW = 0.99
_OVERHEAD_PER_PIECE_BYTES = 4096
# A read decodes a piece and each of its bases, so these bound its cost. A small difference is
# quick to apply, and saves the most, so it may make a chain longer than others may.
_MOST_BASES = 5
_MOST_BASES_IF_SMALL = 15
_DIFFERENCE_IS_SMALL_BELOW = 0.3
# A shortcut makes more of a history depend on one piece, so it has to save much.
_SHORTCUT_PAYS_BELOW = 0.5


class FilePacker:
    """Writes the packed form of files. Its caller holds the locks, and removes the plain form."""

    def __init__(self, root: Root, margin_bytes: int) -> None:
        self._root = root
        self._margin_bytes = margin_bytes

    @functools.cached_property
    def _chains(self) -> Chains:
        return Chains(self._root)

    def pack(self, file: StoredFile, newer: StoredFile | None) -> int | None:
        """Pack a file, with its tensors as differences from those of `newer` where that pays.

        Returns the bytes by which the store has grown, or None if packing the file doesn't pay.
        """
        if _is_opaque(file) and sample_ratio(file.cuts[0], file.source) > _PAYS_BELOW:
            return None
        sound = {piece for _, piece in file.cut_pieces if piece in self._chains.bases}
        plans = self._plan(file, newer)
        try:
            return self._write(file, plans, sound, _proven_pieces(newer))
        finally:
            # Not every planned link was made.
            for plan in plans:
                self._chains.reread(plan.piece)

    def _plan(self, file: StoredFile, newer: StoredFile | None) -> list[PiecePlan]:
        """The pieces that are not stored yet, and those that would be smaller as differences."""
        chains = self._chains
        neighbours = _possible_bases(newer) if newer else {}
        plans: dict[str, PiecePlan] = {}
        for cut, piece in file.cut_pieces:
            if piece in plans:
                continue
            is_stored = piece in chains.bases and self._root.has("pieces", piece)
            if is_stored and (file.is_new or chains.bases[piece]):
                continue
            neighbour = neighbours.get((cut.name, cut.width, cut.size))
            base = self._choose_base(PiecePlan(piece, cut), file, neighbour) if neighbour else None
            if base:
                plans[piece] = PiecePlan(piece, cut, base)
                # The link is noted at once, so that the file's next link sees it.
                chains.link(piece, base.piece)
            elif not is_stored:
                plans[piece] = PiecePlan(piece, cut)
        return list(plans.values())

    def _choose_base(self, plan: PiecePlan, file: StoredFile, neighbour: Base) -> Base | None:
        """The tensor's next version; or if that one's chain is full, the piece at its end."""
        chains = self._chains
        if chains.allows(plan.piece, neighbour.piece, _MOST_BASES):
            return self._if_smaller(plan, file, neighbour, _DIFFERENCE_PAYS_BELOW)
        if chains.allows(plan.piece, neighbour.piece, _MOST_BASES_IF_SMALL):
            return self._if_smaller(plan, file, neighbour, _DIFFERENCE_IS_SMALL_BELOW)
        end = chains.end_of(neighbour.piece)
        if end and chains.allows(plan.piece, end, _MOST_BASES):
            shortcut = Base.stored(self._root, end)
            # Closing it only drops the sampled blocks, which each tensor's plan would hold on to.
            with closing(shortcut.source):
                return self._if_smaller(plan, file, shortcut, _SHORTCUT_PAYS_BELOW)
        return None

    def _if_smaller(
        self, plan: PiecePlan, file: StoredFile, base: Base, share: float
    ) -> Base | None:
        """`base`, if the difference from it would take under this share of the piece alone."""
        alone = sample_ratio(plan.cut, file.source)
        return base if sample_ratio(plan.cut, file.source, base) < share * alone else None

    def _require_space(self, size_bytes: int) -> None:
        disk.require_space(self._root.path, size_bytes, self._margin_bytes)

    def _write(
        self, file: StoredFile, plans: list[PiecePlan], sound: set[str], proven: Proven
    ) -> int | None:
        """As `pack`. A piece in `sound` is replaced only by a smaller one."""
        with Batch(self._root, self._require_space) as batch:
            staged = []
            growth_bytes = 0
            for written in write_pieces(batch, file.source, plans):
                piece = written.plan.piece
                old = disk.lstat(self._root.object_path("pieces", piece))
                if old and piece in sound and written.stored_bytes >= old.st_size:
                    continue
                batch.stage("pieces", piece, written.temp)
                staged.append(written)
                growth_bytes += written.stored_bytes
                if old:
                    growth_bytes -= old.st_size
            recipe = file.recipe()
            if file.is_new:
                data = recipes.encode(recipe)
                growth_bytes += len(data)
                if not _pays(file, growth_bytes + _OVERHEAD_PER_PIECE_BYTES * len(staged)):
                    return None
                batch.stage_bytes("packs", file.digest, data)
            elif not staged:
                return 0
            self._read_back(recipe, staged, proven)
            for piece in _pieces_relied_on(self._root, recipe, staged):
                batch.count_on("pieces", piece)
            if any(written.plan.base for written in staged):
                features.declare(self._root, INTEGER_DIFFERENCES)
            batch.commit()
        file.is_read_back = True
        return growth_bytes

    def _read_back(
        self, recipe: recipes.Recipe, staged: list[WrittenPiece], proven: Proven
    ) -> None:
        """Check new pieces before the commit, as one may replace the only copy of its bytes."""
        temps = {written.plan.piece: written.temp for written in staged}
        with closing(PackedSource(self._root, recipe, temps, proven)) as packed:
            if digest_of(packed) != recipe.hash:
                raise objects.damaged(self._root, recipe.hash)


def _is_opaque(file: StoredFile) -> bool:
    """Whether this is a new file with no tensor that gets a piece of its own."""
    return file.is_new and len(file.cuts) == 1 and file.cuts[0].name is None


def _pays(file: StoredFile, packed_bytes: int) -> bool:
    # Tensors that save nothing alone may yet be shared with, or be the base of, others.
    has_prospects = not _is_opaque(file) and file.source.size >= _LEAST_PROSPECT_BYTES
    return has_prospects or packed_bytes <= file.source.size * _PAYS_BELOW


def _possible_bases(newer: StoredFile) -> dict[tuple[str | None, int, int], Base]:
    """A file's tensors, by name, width and size."""
    return {
        (cut.name, cut.width, cut.size): Base(piece, cut, newer.source)
        for cut, piece in newer.cut_pieces
        if cut.name
    }


def _proven_pieces(newer: StoredFile | None) -> Proven:
    """A file that has just been read back need not be decoded again for each older one."""
    if newer is None or not newer.is_read_back:
        return {}
    return {piece: functools.partial(cut.block, newer.source) for cut, piece in newer.cut_pieces}


def _pieces_relied_on(root: Root, recipe: recipes.Recipe, staged: list[WrittenPiece]) -> set[str]:
    """The pieces that the file needs, with their bases, that were in the store already."""
    needed = recipe.piece_hashes()
    needed |= {written.plan.base.piece for written in staged if written.plan.base}
    new = {written.plan.piece for written in staged}
    return pieces.with_bases(root, needed - new) - new
