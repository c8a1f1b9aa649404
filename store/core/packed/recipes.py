"""A recipe: the ranges of pieces that, joined, give a file's bytes."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from runstow.store.core import checksums
from runstow.store.core.names import is_hash
from runstow.store.core.packed import pieces
from runstow.store.core.root import Root
from runstow.store.errors import DamageError, InputError, ObjectDamageError
from runstow.store.system.source import read_small


class Segment(NamedTuple):
    """A range of a piece's plain bytes."""

    piece: str
    offset: int
    length: int


class Recipe(NamedTuple):
    """A packed file: its hash, and its segments in order."""

    hash: str
    segments: list[Segment]

    @property
    def size(self) -> int:
        return sum(segment.length for segment in self.segments)

    def piece_hashes(self) -> set[str]:
        return {segment.piece for segment in self.segments}

    def starts(self) -> list[int]:
        """The offset of each segment in the file, and last the file's size."""
        lengths = [segment.length for segment in self.segments]
        return [0, *itertools.accumulate(lengths)]

    def by_offset(self) -> dict[int, Segment]:
        """The segments, by their offsets in the file."""
        return dict(zip(self.starts(), self.segments, strict=False))


def encode(recipe: Recipe) -> bytes:
    return checksums.encode({"hash": recipe.hash, "size": recipe.size, "segments": recipe.segments})


def decode(data: bytes, digest: str) -> Recipe:
    """The recipe in `data`, which must be well formed and for the file `digest`."""
    try:
        record = checksums.decode(data.removesuffix(b"\n")) or {}
        recipe = Recipe(record["hash"], [Segment(*fields) for fields in record["segments"]])
        is_sound = (
            recipe.hash == digest
            and recipe.size == record["size"]
            and all(map(_is_well_formed, recipe.segments))
        )
    except (KeyError, TypeError):
        is_sound = False
    if not is_sound:
        raise ObjectDamageError.of(digest, "its recipe is malformed")
    return recipe


def _is_well_formed(segment: Segment) -> bool:
    if type(segment.offset) is not int or type(segment.length) is not int:
        return False
    return is_hash(segment.piece) and segment.offset >= 0 and segment.length > 0


def read(root: Root, digest: str) -> Recipe:
    data = read_small(root.object_path("packs", digest), checksums.MAX_LINE_BYTES)
    return decode(data, digest)


def pieces_of(root: Root, digest: str, *, lenient: bool = False) -> set[str]:
    """The pieces that a recipe names. With `lenient`, one that can't be read names none."""
    try:
        return read(root, digest).piece_hashes()
    except (DamageError, InputError, OSError):
        if lenient:
            return set()
        raise


def needed_pieces(root: Root, packs: Iterable[str], *, lenient: bool = False) -> set[str]:
    """The pieces that these packs name, and their bases. `lenient` skips what can't be read."""
    named: set[str] = set()
    for digest in packs:
        named |= pieces_of(root, digest, lenient=lenient)
    return pieces.with_bases(root, named, lenient=lenient)


def require_pieces(root: Root, digest: str) -> None:
    """Raise unless every piece that the packed file needs is in the store."""
    for piece in needed_pieces(root, [digest]):
        if not root.has("pieces", piece):
            raise pieces.missing(piece)
