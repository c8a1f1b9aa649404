"""A recipe: the ranges of pieces that, joined, give a file's bytes."""

from typing import NamedTuple

from runstow.store.core import checksums
from runstow.store.core.names import is_hash
from runstow.store.core.packed import pieces
from runstow.store.core.root import Root
from runstow.store.errors import DamageError, InputError
from runstow.store.system.source import read_small


class Segment(NamedTuple):
    piece: str
    offset: int
    length: int


class Recipe(NamedTuple):
    hash: str
    segments: list[Segment]

    @property
    def size(self) -> int:
        return sum(segment.length for segment in self.segments)


def encode(recipe: Recipe) -> bytes:
    return checksums.encode({"hash": recipe.hash, "size": recipe.size, "segments": recipe.segments})


def decode(data: bytes, digest: str) -> Recipe:
    try:
        record = checksums.decode(data.removesuffix(b"\n")) or {}
        recipe = Recipe(record["hash"], [Segment(*segment) for segment in record["segments"]])
        is_sound = recipe.hash == digest and record["size"] == recipe.size
        for piece, offset, length in recipe.segments:
            is_sound &= (
                is_hash(piece) and type(offset) is type(length) is int and offset >= 0 < length
            )
    except (KeyError, TypeError):
        is_sound = False
    if not is_sound:
        raise DamageError(
            f"{digest[:12]} is damaged: its recipe is malformed; run `runstow verify --repair`"
        )
    return recipe


def read(root: Root, digest: str) -> Recipe:
    return decode(read_small(root.object_path("packs", digest), checksums.MAX_LINE_BYTES), digest)


def pieces_of(root: Root, digest: str, lenient: bool = False) -> set[str]:
    try:
        return {segment.piece for segment in read(root, digest).segments}
    except (DamageError, InputError, OSError):
        if lenient:
            return set()
        raise


def require_pieces(root: Root, digest: str) -> None:
    for piece in pieces.with_bases(root, pieces_of(root, digest)):
        if not root.has("pieces", piece):
            raise pieces.damaged(piece, "it is missing")
