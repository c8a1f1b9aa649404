"""Where a file is cut into pieces: one for each large tensor, and one for all the rest."""

import functools
from contextlib import ExitStack
from typing import NamedTuple

from blake3 import blake3

from runstow.store.core import objects
from runstow.store.core.packed import pieces, recipes
from runstow.store.core.packed.recipes import Recipe, Segment
from runstow.store.core.root import Root
from runstow.store.system import threads
from runstow.store.system.source import Source
from runstow.store.tensors.formats import detect

_LEAST_TENSOR_BYTES = 16 << 10


class Range(NamedTuple):
    """Some consecutive bytes of a file."""

    offset: int
    length: int


class Cut(NamedTuple):
    """The ranges of a file that make one piece: a tensor, or with no name, all that is left."""

    name: str | None
    width: int
    ranges: list[Range]

    @property
    def size(self) -> int:
        return sum(length for _, length in self.ranges)

    def read(self, source: Source, start: int, length: int) -> bytes:
        """Up to `length` bytes, from the offset `start` within the piece."""
        parts = []
        for offset, size in self.ranges:
            if start < size and length:
                taken = min(length, size - start)
                parts.append(source.read(offset + start, taken))
                length -= taken
            start = max(0, start - size)
        return b"".join(parts)

    def block(self, source: Source, number: int) -> bytes:
        return self.read(source, number * pieces.BLOCK_BYTES, pieces.BLOCK_BYTES)


def cuts_of(source: Source) -> list[Cut]:
    contents = detect.read_if_sound(source)
    tensors = contents.tensors if contents else []
    cuts = []
    rest = []
    position = 0
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, -tensor.size)):
        is_compressed = tensor.member is not None
        if is_compressed or tensor.size < _LEAST_TENSOR_BYTES or tensor.offset < position:
            continue
        width = max(width for width in pieces.WIDTHS if tensor.item_bytes % width == 0)
        cuts.append(Cut(tensor.name, width, [Range(tensor.offset, tensor.size)]))
        if tensor.offset > position:
            rest.append(Range(position, tensor.offset - position))
        position = tensor.offset + tensor.size
    if source.size > position:
        rest.append(Range(position, source.size - position))
    if rest:
        cuts.append(Cut(name=None, width=1, ranges=rest))
    return cuts


class StoredFile(ExitStack):
    """An open stored file, plain or packed. It is new if it had no recipe when it was opened."""

    def __init__(self, root: Root, digest: str) -> None:
        super().__init__()
        self._root = root
        self.digest = digest
        self.is_new = not root.has("packs", digest)
        # Whether its pieces, as they are stored now, have been read back since it was opened.
        self.is_read_back = False
        self.source = self.enter_context(objects.open_blob(root, digest))

    @functools.cached_property
    def cuts(self) -> list[Cut]:
        return cuts_of(self.source)

    @functools.cached_property
    def cut_pieces(self) -> list[tuple[Cut, str]]:
        """Each cut, with the hash of the piece that it is or will be."""
        if self.is_new:
            hashes = threads.in_parallel(self._hash, self.cuts, threads.cores())
            return list(zip(self.cuts, hashes, strict=True))
        segments = self.recipe().by_offset()
        found = []
        for cut in self.cuts:
            segment = segments.get(cut.ranges[0].offset)
            if segment and segment.offset == 0 and segment.length == cut.size:
                found.append((cut, segment.piece))
        return found

    def _hash(self, cut: Cut) -> str:
        hasher = blake3()
        for offset, length in cut.ranges:
            for block in self.source.blocks(offset, length):
                hasher.update(block)
        return hasher.hexdigest()

    def recipe(self) -> Recipe:
        """The recipe that the file has, or will have."""
        if not self.is_new:
            return recipes.read(self._root, self.digest)
        segments = {}
        for cut, piece in self.cut_pieces:
            offset_in_piece = 0
            for offset, length in cut.ranges:
                segments[offset] = Segment(piece, offset_in_piece, length)
                offset_in_piece += length
        return Recipe(self.digest, [segments[offset] for offset in sorted(segments)])
