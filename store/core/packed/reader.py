"""Reading packed content at any offset. Only the blocks that a range touches are decoded."""

import bisect
import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Self

import numpy as np
from zlib_ng.zlib_ng import crc32

from runstow.store.core.packed import pieces, planes
from runstow.store.core.packed.pieces import BLOCK_BYTES, Index
from runstow.store.core.packed.recipes import Recipe
from runstow.store.core.root import Root
from runstow.store.errors import FormatError
from runstow.store.system import progress, threads
from runstow.store.system.source import FileSource, check_range, open_file

# Stores that packed on their own and then exchanged pieces can exceed pieces.MAX_BASES.
_MAX_CHAIN = 64


class Piece(ExitStack):
    def __init__(self, root: Root, digest: str, staged: dict[str, str] | None = None) -> None:
        super().__init__()
        self._chain: list[tuple[FileSource, Index, list[int]]] = []
        link: str | None = digest
        try:
            while link:
                try:
                    path = (staged or {}).get(link) or root.object_path("pieces", link)
                    source = self.enter_context(open_file(path))
                except FileNotFoundError:
                    raise pieces.damaged(link, "it is missing") from None
                index = pieces.read_index(source, link)
                self._chain.append((source, index, index.starts()))
                self.index = self._chain[0][1]
                if len(self._chain) > _MAX_CHAIN or index[1:3] != self.index[1:3]:
                    raise pieces.damaged(digest, "its bases don't fit it")
                link = index.base
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def block(self, number: int) -> bytes:
        size = min(BLOCK_BYTES, self.index.size - number * BLOCK_BYTES) // self.index.width
        total: list[np.ndarray] = []
        for source, index, starts in self._chain:
            try:
                stored = memoryview(
                    source.read(starts[number], starts[number + 1] - starts[number])
                )
                edges = itertools.pairwise([0, *itertools.accumulate(index.blocks[number][1:])])
                own = [planes.expand(stored[start:end], size) for start, end in edges]
            except ValueError:
                raise pieces.damaged(index.hash, f"its block {number} can't be decoded") from None
            total = [one ^ other for one, other in zip(total, own, strict=True)] if total else own
        data = planes.join(total)
        if crc32(data) != self.index.blocks[number][0]:
            raise pieces.damaged(self.index.hash, f"its block {number} fails its CRC")
        progress.advance()
        return data


class PackedSource:
    def __init__(self, root: Root, recipe: Recipe, staged: dict[str, str] | None = None) -> None:
        self._root, self._segments, self._staged = root, recipe.segments, staged
        self._starts = [0, *itertools.accumulate(segment.length for segment in recipe.segments)]
        self.size = self._starts[-1]
        # Headers are read in many small steps, all within a few blocks.
        self._recent: dict[tuple[str, int], bytes] = {}

    def _parts(self, offset: int, length: int) -> Iterator[tuple[str, int, int, int]]:
        """Piece, block number, and the range within that block."""
        check_range(self, offset, length)
        at, end = bisect.bisect_right(self._starts, offset) - 1, offset + length
        while offset < end:
            segment = self._segments[at]
            number, start = divmod(segment.offset + offset - self._starts[at], BLOCK_BYTES)
            taken = min(BLOCK_BYTES - start, min(end, self._starts[at + 1]) - offset)
            yield segment.piece, number, start, start + taken
            offset += taken
            at += offset == self._starts[at + 1]

    def _decode(self, parts: list[tuple[str, int, int, int]]) -> list[bytes]:
        decoded = []
        with ExitStack() as stack:
            opened: dict[str, Piece] = {}
            for digest, number, start, end in parts:
                if (block := self._recent.get((digest, number))) is None:
                    if digest not in opened:
                        opened[digest] = stack.enter_context(
                            Piece(self._root, digest, self._staged)
                        )
                    if number >= len(opened[digest].index.blocks):
                        raise FormatError("its recipe reaches past a piece")
                    block = opened[digest].block(number)
                    if end - start < len(block):
                        self._recent = dict(
                            [*list(self._recent.items())[-3:], ((digest, number), block)]
                        )
                if end > len(block):
                    raise FormatError("its recipe reaches past a piece")
                decoded.append(block[start:end])
        return decoded

    def read(self, offset: int, length: int) -> bytes:
        return b"".join(self.blocks(offset, length))

    def blocks(self, offset: int = 0, length: int | None = None) -> Iterator[bytes]:
        length = self.size - offset if length is None else length
        parts = self._parts(offset, length)
        batches = iter(lambda: list(itertools.islice(parts, 8)), [])
        workers = threads.cores() if length > 8 * BLOCK_BYTES else 1
        for decoded in threads.in_parallel(self._decode, batches, workers):
            yield from decoded

    def close(self) -> None:
        self._recent = {}
