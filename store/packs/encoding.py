"""Compressing cuts into the files of pieces, alone or as differences from a base."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self

from zlib_ng.zlib_ng import crc32

from runstow.store.core import objects
from runstow.store.core.batch import Batch
from runstow.store.core.packed import differences, pieces, planes, recipes
from runstow.store.core.packed.pieces import BLOCK_BYTES, Index
from runstow.store.core.packed.reader import PackedSource, check_piece
from runstow.store.core.packed.recipes import Recipe, Segment
from runstow.store.core.root import INTEGER_DIFFERENCES, Root
from runstow.store.packs.cuts import Cut, Range, cuts_of
from runstow.store.system import disk, threads
from runstow.store.system.source import Source

_SAMPLES = 3
_SAMPLE_BYTES = 64 << 10
_SAMPLE_ALIGNMENT = 128 << 10
_BLOCKS_PER_TURN = 4


class Base(NamedTuple):
    """The piece that another is a difference from, and where its plain bytes can be read."""

    piece: str
    cut: Cut
    source: Source

    @classmethod
    def stored(cls, root: Root, piece: str) -> Self:
        """A piece that is read from its own file. It may be part of no packed file any more."""
        index = pieces.stored_index(root, piece)
        cut = Cut(name=None, width=index.width, ranges=[Range(0, index.size)])
        return cls(piece, cut, PackedSource(root, Recipe(piece, [Segment(piece, 0, index.size)])))


class PiecePlan(NamedTuple):
    """A piece that is to be written."""

    piece: str
    cut: Cut
    base: Base | None = None


class WrittenPiece(NamedTuple):
    """A piece's file, in a batch's scratch folder."""

    plan: PiecePlan
    temp: str
    stored_bytes: int


def write_pieces(batch: Batch, source: Source, plans: list[PiecePlan]) -> Iterator[WrittenPiece]:
    encoded = _encode_blocks(source, plans)
    for plan in plans:
        temp = batch.temp()
        blocks = []
        with disk.new_file(temp, 0o600, batch.guard, sync=False) as sink:
            for crc, parts in itertools.islice(encoded, pieces.block_count(plan.cut.size)):
                part_sizes = [sink.write(part) for part in parts]
                blocks.append([crc, *part_sizes])
            base = plan.base.piece if plan.base else None
            feature = INTEGER_DIFFERENCES if base else None
            index = Index(plan.piece, plan.cut.size, plan.cut.width, base, blocks, feature)
            sink.write(pieces.index_bytes(index))
            batch.finish(sink.fd, sink.size)
            sink.hurry()
        yield WrittenPiece(plan, temp, sink.size)


def _encode_blocks(source: Source, plans: list[PiecePlan]) -> Iterator[tuple[int, list[bytes]]]:
    """Each block's CRC and parts, in order. All cores work, across the borders of pieces."""

    def encode(turn: list[tuple[PiecePlan, int]]) -> list[tuple[int, list[bytes]]]:
        results = []
        for plan, start in turn:
            data = plan.cut.read(source, start, BLOCK_BYTES)
            results.append((crc32(data), _compress(data, start, plan.cut, plan.base)))
        return results

    for results in threads.in_parallel(encode, _turns(plans), threads.cores()):
        yield from results


def _turns(plans: list[PiecePlan]) -> Iterator[list[tuple[PiecePlan, int]]]:
    """The start of each block of each piece, as many at a time as a thread takes in one turn."""
    starts = ((plan, start) for plan in plans for start in range(0, plan.cut.size, BLOCK_BYTES))
    while turn := list(itertools.islice(starts, _BLOCKS_PER_TURN)):
        yield turn


def _compress(data: bytes, start: int, cut: Cut, base: Base | None) -> list[bytes]:
    values = planes.elements(data, cut.width)
    if base is None:
        return planes.compress_block(values)
    base_data = base.cut.read(base.source, start, len(data))
    return [differences.compress(values, planes.elements(base_data, cut.width))]


def sample_ratio(cut: Cut, source: Source, base: Base | None = None) -> float:
    """An estimate of a cut's compressed size as a share of its plain size."""
    step = max(1, cut.size // _SAMPLES // _SAMPLE_ALIGNMENT) * _SAMPLE_ALIGNMENT
    plain_bytes = 0
    packed_bytes = 0
    for start in range(0, cut.size, step)[:_SAMPLES]:
        data = cut.read(source, start, _SAMPLE_BYTES)
        plain_bytes += len(data)
        packed_bytes += sum(len(part) for part in _compress(data, start, cut, base))
    return packed_bytes / plain_bytes


def rebuild_piece(root: Root, digest: str, piece: str) -> None:
    """Replace a damaged piece from the plain blob `digest`, whose recipe names it."""
    by_offset_in_piece = {}
    for offset, segment in recipes.read(root, digest).by_offset().items():
        if segment.piece == piece:
            by_offset_in_piece[segment.offset] = Range(offset, segment.length)
    ranges = [by_offset_in_piece[offset] for offset in sorted(by_offset_in_piece)]
    with Batch(root) as batch, objects.open_blob(root, digest) as source:
        width = next((cut.width for cut in cuts_of(source) if cut.ranges == ranges), 1)
        plan = PiecePlan(piece, Cut(name=None, width=width, ranges=ranges))
        for written in write_pieces(batch, source, [plan]):
            check_piece(root, piece, {piece: written.temp})
            batch.stage("pieces", piece, written.temp)
        batch.commit()
