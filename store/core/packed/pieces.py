"""A piece's file: compressed blocks, then an index. Its name is the hash of its plain bytes."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from blake3 import blake3

from runstow.store.core import checksums
from runstow.store.core.names import is_hash
from runstow.store.core.root import Root
from runstow.store.errors import DamageError, FormatError, InputError
from runstow.store.system.source import Source, open_file

BLOCK_BYTES = 1 << 20
# A read decodes the piece and each of its bases, so this bounds its cost.
MAX_BASES = 5
WIDTHS = (1, 2, 4, 8)


class Index(NamedTuple):
    """For each block, `blocks` has the CRC-32 of its plain bytes, then each plane's stored size."""

    hash: str
    size: int
    width: int
    base: str | None
    blocks: list[list[int]]

    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(sum(block[1:]) for block in self.blocks)]


def damaged(digest: str, why: str) -> DamageError:
    return DamageError(f"the piece {digest[:12]} is damaged: {why}; run `runstow verify --repair`")


def index_bytes(index: Index) -> bytes:
    line = checksums.encode(index._asdict())
    return line + len(line).to_bytes(8, "little")


def read_index(source: Source, digest: str) -> Index:
    try:
        length = int.from_bytes(source.read(source.size - 8, 8), "little")
        end = source.size - 8 - length
        record = (
            checksums.decode(source.read(end, min(length, checksums.MAX_LINE_BYTES))[:-1]) or {}
        )
        index = Index(*(record[key] for key in Index._fields))
        numbers = [index.size, index.width, *(number for block in index.blocks for number in block)]
        is_sound = (
            all(type(number) is int and number >= 0 for number in numbers)
            and (index.hash, index.width in WIDTHS) == (digest, True)
            and index.size % index.width == 0
            and (index.base is None or is_hash(index.base))
            and len(index.blocks) == -(-index.size // BLOCK_BYTES)
            and all(
                len(b) == 1 + index.width and sum(b[1:]) <= 2 * BLOCK_BYTES for b in index.blocks
            )
            and index.starts()[-1] == end
        )
    except (FormatError, KeyError, TypeError):
        is_sound = False
    if not is_sound:
        raise damaged(digest, "its index is malformed")
    return index


def base_of(root: Root, digest: str) -> str | None:
    with open_file(root.object_path("pieces", digest)) as source:
        return read_index(source, digest).base


def with_bases(root: Root, digests: Iterable[str], lenient: bool = False) -> set[str]:
    """The pieces, and all that they are differences from. A missing piece needs nothing."""
    found, todo = set(), list(digests)
    while todo:
        if (digest := todo.pop()) in found:
            continue
        found.add(digest)
        try:
            todo += filter(None, [base_of(root, digest)])
        except FileNotFoundError:
            continue
        except (DamageError, InputError, OSError):
            if not lenient:
                raise
    return found


def check(root: Root, digest: str, staged: dict[str, str] | None = None) -> None:
    """Decode a piece and compare its hash. `staged` has the paths of pieces not yet stored."""
    from runstow.store.core.packed.reader import Piece

    hasher = blake3()
    with Piece(root, digest, staged) as piece:
        for block in map(piece.block, range(len(piece.index.blocks))):
            hasher.update(block)
    if hasher.hexdigest() != digest:
        raise damaged(digest, "its bytes have another hash")
