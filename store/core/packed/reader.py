"""Reading packed content at any offset. Only the blocks that a range touches are decoded.

This module loads numpy and zstd, so commands that must start fast import it only when they need it.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Self

import numpy as np
from blake3 import blake3
from zlib_ng.zlib_ng import crc32

from runstow.store.core.packed import differences, pieces, planes
from runstow.store.core.packed.pieces import BLOCK_BYTES, Index
from runstow.store.core.packed.recipes import Recipe
from runstow.store.core.root import Root
from runstow.store.errors import FormatError
from runstow.store.system import progress, threads
from runstow.store.system.source import FileSource, check_range, open_file

_BLOCKS_PER_TURN = 8
_RECENT_BLOCKS = 4
_PAST_A_PIECE = "its recipe reaches past a piece"

# The paths of pieces that are written but not yet stored, by their hashes.
Staged = Mapping[str, str]
# For pieces that have just been read back: a quicker way to the plain bytes of a block, by number.
Proven = Mapping[str, Callable[[int], bytes]]


class _PieceFile(NamedTuple):
    """The open file of one piece, without its bases."""

    source: FileSource
    piece_index: Index

    def values(self, number: int) -> np.ndarray:
        """The elements of one block, if the piece has no base."""
        with self._decoding(number) as stored:
            return self._join_planes(number, stored)

    def apply(self, number: int, values: np.ndarray) -> None:
        """Turn the base's elements of one block into this piece's."""
        # Equal bytes are one piece, so the base may be stored as a tensor of another width.
        values = values.view(f"<u{self.piece_index.width}")
        with self._decoding(number) as stored:
            if self.piece_index.is_xor:
                values ^= self._join_planes(number, stored)
            else:
                differences.apply(stored, values)

    @contextmanager
    def _decoding(self, number: int) -> Iterator[memoryview]:
        """A block as it is stored. A ValueError while it is decoded is damage to this piece."""
        start, end = self.piece_index.starts[number : number + 2]
        try:
            yield memoryview(self.source.read(start, end - start))
        except ValueError:
            why = f"its block {number} can't be decoded"
            raise pieces.damaged(self.piece_index.hash, why) from None

    def _join_planes(self, number: int, stored: memoryview) -> np.ndarray:
        index = self.piece_index
        edges = itertools.accumulate(index.part_sizes(number), initial=0)
        frames = [stored[begin:end] for begin, end in itertools.pairwise(edges)]
        block_bytes = min(BLOCK_BYTES, index.size - number * BLOCK_BYTES)
        return planes.expand(frames, block_bytes // index.width, index.width)


class Piece(ExitStack):
    """An open piece, with the chain of pieces that it is a difference from."""

    def __init__(self, root: Root, digest: str, staged: Staged | None = None) -> None:
        super().__init__()
        self._root = root
        self._staged = staged or {}
        try:
            self._own = self._open(digest)
            self.index = self._own.piece_index
            self._bases = self._open_bases()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def _open(self, digest: str) -> _PieceFile:
        path = self._staged.get(digest) or self._root.object_path("pieces", digest)
        try:
            source = self.enter_context(open_file(path))
        except FileNotFoundError:
            raise pieces.missing(digest) from None
        return _PieceFile(source, pieces.read_index(source, digest))

    def _open_bases(self) -> list[_PieceFile]:
        bases = []
        index = self.index
        while index.base:
            base = self._open(index.base)
            bases.append(base)
            index = base.piece_index
            if len(bases) >= pieces.MAX_CHAIN or index.size != self.index.size:
                raise pieces.damaged(self.index.hash, "its bases don't fit it")
        return bases

    def block(self, number: int, proven: Proven | None = None) -> bytes:
        """The plain bytes of one block, checked against its CRC."""
        values = self._proven_base(number, proven or {})
        on_top = [self._own]
        if values is None:
            whole, *on_top = reversed([self._own, *self._bases])
            values = whole.values(number)
        for difference in on_top:
            difference.apply(number, values)
        data = values.tobytes()
        if crc32(data) != self.index.crc(number):
            raise pieces.damaged(self.index.hash, f"its block {number} fails its CRC")
        progress.advance()
        return data

    def _proven_base(self, number: int, proven: Proven) -> np.ndarray | None:
        """The base's elements without decoding it again, if they still are what it decodes to."""
        if not self._bases:
            return None
        base = self._bases[0].piece_index
        if base.hash not in proven:
            return None
        data = proven[base.hash](number)
        if crc32(data) != base.crc(number):
            return None
        return planes.elements(data, base.width).copy()


def check_piece(root: Root, digest: str, staged: Staged | None = None) -> None:
    """Decode a piece, and raise unless its bytes have its hash."""
    hasher = blake3()
    with Piece(root, digest, staged) as piece:
        for number in range(len(piece.index.blocks)):
            hasher.update(piece.block(number))
    if hasher.hexdigest() != digest:
        raise pieces.damaged(digest, "its bytes have another hash")


class _Part(NamedTuple):
    """A range within one block of a piece."""

    piece: str
    block_number: int
    start: int
    end: int


class PackedSource:
    """A packed file's bytes, as a `Source`."""

    def __init__(
        self, root: Root, recipe: Recipe, staged: Staged | None = None, proven: Proven | None = None
    ) -> None:
        self._root = root
        self._segments = recipe.segments
        self._staged = staged
        self._proven = proven
        self._starts = recipe.starts()
        self.size = self._starts[-1]
        # Headers are read in many small steps, all within a few blocks.
        self._recent: dict[tuple[str, int], bytes] = {}

    def read(self, offset: int, length: int) -> bytes:
        return b"".join(self.blocks(offset, length))

    def blocks(self, offset: int = 0, length: int | None = None) -> Iterator[bytes]:
        if length is None:
            length = self.size - offset
        turns = _in_turns(self._parts(offset, length))
        workers = threads.cores() if length > _BLOCKS_PER_TURN * BLOCK_BYTES else 1
        for decoded in threads.in_parallel(self._decode, turns, workers):
            yield from decoded

    def close(self) -> None:
        self._recent = {}

    def _parts(self, offset: int, length: int) -> Iterator[_Part]:
        """The parts that, joined, give this range of the file."""
        check_range(self, offset, length)
        end = offset + length
        position = bisect.bisect_right(self._starts, offset) - 1
        while offset < end:
            segment = self._segments[position]
            segment_end = self._starts[position + 1]
            offset_in_piece = segment.offset + offset - self._starts[position]
            block_number, start = divmod(offset_in_piece, BLOCK_BYTES)
            taken = min(BLOCK_BYTES - start, end - offset, segment_end - offset)
            yield _Part(segment.piece, block_number, start, start + taken)
            offset += taken
            if offset == segment_end:
                position += 1

    def _decode(self, parts: list[_Part]) -> list[bytes]:
        decoded = []
        with ExitStack() as stack:
            opened: dict[str, Piece] = {}
            for part in parts:
                block = self._recent.get((part.piece, part.block_number))
                if block is None:
                    if part.piece not in opened:
                        piece = Piece(self._root, part.piece, self._staged)
                        opened[part.piece] = stack.enter_context(piece)
                    block = self._decode_block(opened[part.piece], part)
                if part.end > len(block):
                    raise FormatError(_PAST_A_PIECE)
                decoded.append(block[part.start : part.end])
        return decoded

    def _decode_block(self, piece: Piece, part: _Part) -> bytes:
        """The whole block around a part. If the part leaves some of it unread, it is kept."""
        if part.block_number >= len(piece.index.blocks):
            raise FormatError(_PAST_A_PIECE)
        block = piece.block(part.block_number, self._proven)
        if part.end - part.start < len(block):
            # The dict is replaced and never changed, because other threads are reading it.
            recent = list(self._recent.items())
            recent.append(((part.piece, part.block_number), block))
            self._recent = dict(recent[-_RECENT_BLOCKS:])
        return block


def _in_turns(parts: Iterator[_Part]) -> Iterator[list[_Part]]:
    """As many parts at a time as a thread decodes in one turn."""
    while turn := list(itertools.islice(parts, _BLOCKS_PER_TURN)):
        yield turn
