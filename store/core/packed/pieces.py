"""A piece's file: compressed blocks, then an index. Its name is the hash of its plain bytes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Iterable

from runstow.store.core import checksums
from runstow.store.core.names import is_hash
from runstow.store.core.root import INTEGER_DIFFERENCES, Root
from runstow.store.errors import DamageError, FormatError, InputError, PieceDamageError
from runstow.store.system.source import Source, open_file

BLOCK_BYTES = 1 << 20
WIDTHS = (1, 2, 4, 8)
# Stores that packed on their own and then exchanged pieces can have chains that `pack` avoids.
MAX_CHAIN = 64
# The file ends with the length of its index, in this many bytes.
_TRAILER_BYTES = 8
# Enough for a chain or two, whose pieces a reader opens again for every few blocks.
_INDEXES_REMEMBERED = 32


@dataclasses.dataclass(frozen=True)
class Index:
    """What a piece holds, and where each block of it is.

    `width` is the bytes in an element, and so the planes in a block. `base` is the piece that this
    one is a difference from. For each block, `blocks` has the CRC-32 of its plain bytes, and then
    the stored size of each of its parts: the planes, or one part with all integer differences.
    `feature` is what a reader needs for that. Without one, a difference is an XOR.
    """

    hash: str
    size: int
    width: int
    base: str | None
    blocks: list[list[int]]
    feature: str | None

    @property
    def is_xor(self) -> bool:
        return bool(self.base) and not self.feature

    def crc(self, number: int) -> int:
        return self.blocks[number][0]

    def part_sizes(self, number: int) -> list[int]:
        return self.blocks[number][1:]

    @functools.cached_property
    def starts(self) -> list[int]:
        """The offset of each block in the file, and last the offset of the index."""
        stored_sizes = [sum(part_sizes) for _crc, *part_sizes in self.blocks]
        return [0, *itertools.accumulate(stored_sizes)]


def block_count(size: int) -> int:
    return (size + BLOCK_BYTES - 1) // BLOCK_BYTES


def damaged(digest: str, why: str) -> DamageError:
    return PieceDamageError.of(digest, why)


def missing(digest: str) -> DamageError:
    return PieceDamageError.missing(digest)


def index_bytes(index: Index) -> bytes:
    """All of a piece's file that follows its blocks."""
    record = dataclasses.asdict(index)
    # As the record's version, the feature is named in the error of a reader that doesn't know it.
    record["v"] = record.pop("feature") or 1
    line = checksums.encode(record)
    return line + len(line).to_bytes(_TRAILER_BYTES, "little")


def read_index(source: Source, digest: str) -> Index:
    """The index of the piece `digest`, checked so that a reader can rely on its numbers."""
    try:
        trailer_offset = source.size - _TRAILER_BYTES
        length = int.from_bytes(source.read(trailer_offset, _TRAILER_BYTES), "little")
        offset = trailer_offset - length
        line = source.read(offset, min(length, checksums.MAX_LINE_BYTES))
        index = _parse_index(line)
        is_sound = index.hash == digest and index.starts[-1] == offset
    except (FormatError, KeyError, TypeError):
        is_sound = False
    if not is_sound:
        raise damaged(digest, "its index is malformed")
    return index


@functools.lru_cache(_INDEXES_REMEMBERED)
def _parse_index(line: bytes) -> Index:
    record = checksums.decode(line[:-1], versions=(1, INTEGER_DIFFERENCES)) or {}
    record["feature"] = None if record["v"] == 1 else record["v"]
    index = Index(*(record[field.name] for field in dataclasses.fields(Index)))
    if not _is_well_formed(index):
        raise FormatError("the index is malformed")
    return index


def _is_well_formed(index: Index) -> bool:
    numbers = itertools.chain([index.size, index.width], *index.blocks)
    if not all(type(number) is int and number >= 0 for number in numbers):
        return False
    if index.width not in WIDTHS or index.size % index.width:
        return False
    if index.base is not None and not is_hash(index.base):
        return False
    if len(index.blocks) != block_count(index.size):
        return False
    if index.feature and not index.base:
        return False
    part_count = 1 if index.feature else index.width
    if any(len(block) != 1 + part_count for block in index.blocks):
        return False
    return all(sum(part_sizes) <= 2 * BLOCK_BYTES for _crc, *part_sizes in index.blocks)


def stored_index(root: Root, digest: str) -> Index:
    with open_file(root.object_path("pieces", digest)) as source:
        return read_index(source, digest)


def with_bases(
    root: Root, digests: Iterable[str], *, lenient: bool = False, known: Container[str] = ()
) -> set[str]:
    """The pieces, and all that they are differences from, up to those that are `known`.

    A missing piece needs nothing. With `lenient`, neither does one that can't be read.
    """

    def bases_of(digest: str) -> list[str | None]:
        try:
            return [stored_index(root, digest).base]
        except FileNotFoundError:
            return []
        except (DamageError, InputError, OSError):
            if lenient:
                return []
            raise

    return follow_bases(digests, bases_of, known)


def follow_bases(
    digests: Iterable[str], bases_of: Callable[[str], list[str | None]], known: Container[str]
) -> set[str]:
    """Like `with_bases`, wherever the pieces are kept. A base of None ends a chain."""
    found = set()
    todo = list(digests)
    while todo:
        digest = todo.pop()
        if digest in found or digest in known:
            continue
        found.add(digest)
        todo += [base for base in bases_of(digest) if base]
    return found
