"""Telling whether a census scratch's rows are already in an .npz, or in another scratch."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from blake3 import blake3

from runstow.store.producers import census, census_metadata, merge
from runstow.store.producers.census import AmbiguousError
from runstow.store.producers.narrowing import FLOAT16
from runstow.store.producers.scratches import Chunk, Scratch
from runstow.store.system import disk, progress
from runstow.store.system.source import hash_file, open_file
from runstow.store.tensors.formats import npy, npz
from runstow.store.tensors.formats.zips import Zip

_DIGEST_BYTES = 10


@dataclass(kw_only=True)
class Overlap:
    """How an existing .npz relates to a scratch directory."""

    # The rows and the fields of the .npz.
    rows: int
    fields: set[str]
    # No leading chunk and no metadata row says otherwise, as far as the .npz goes.
    agrees: bool
    # The paths of the chunks whose rows are all in the .npz.
    contained: set[str] = field(default_factory=set)
    # The paths of the float32 chunks whose field it holds as float16 only.
    halved: set[str] = field(default_factory=set)

    def is_same_run(self, scratch: Scratch) -> bool:
        """Whether both have the same fields, and the same rows as far as both go."""
        return self.agrees and self.fields == scratch.chunks.keys()

    def contains_all(self, scratch: Scratch) -> bool:
        """Whether the .npz has the rows of every whole chunk."""
        return scratch.whole_chunks <= self.contained


def measure(npz_path: str, scratch: Scratch) -> Overlap:
    """Compare the values of an .npz with those of a scratch."""
    with open_file(npz_path) as source:
        archive = Zip(source)
        headers = npz.headers(archive)
        has_metadata = headers.pop(census.METADATA_FIELD, None) is not None
        overlap = Overlap(
            rows=min(map(_rows_of, headers.values()), default=0),
            fields=set(headers),
            agrees=has_metadata and _has_same_metadata(archive, scratch),
        )
        for name, chunks in scratch.chunks.items():
            header = headers.get(name)
            if header and header.dtype == FLOAT16:
                overlap.halved |= _float32_chunks(chunks)
            if header and header.shape and not header.dtype.hasobject:
                _compare_field(overlap, archive, header, scratch, name)
            elif any(chunk.header for chunk in chunks):
                overlap.agrees = False
    return overlap


def _rows_of(header: npy.Header) -> int:
    return header.shape[0] if header.shape else 0


def _has_same_metadata(archive: Zip, scratch: Scratch) -> bool:
    stored = census_metadata.array_rows(archive.open(census.METADATA))
    return census_metadata.is_same(scratch.metadata(), stored, scratch.metadata_rows)


def _float32_chunks(chunks: list[Chunk]) -> set[str]:
    return {chunk.path for chunk in chunks if chunk.header and merge.is_float32(chunk.header)}


def _compare_field(
    overlap: Overlap, archive: Zip, header: npy.Header, scratch: Scratch, name: str
) -> None:
    """Add to `overlap` what one field shows. `header` is that of its member in the .npz."""
    blocks = npy.row_blocks(archive.open(f"{name}.npy"), header, header.shape[0])
    stored = _row_digests(blocks, header.row_bytes)
    leading = scratch.leading(name)
    offset = 0
    for chunk in leading:
        digests = _chunk_digests(chunk, header)
        end = offset + chunk.rows * _DIGEST_BYTES
        in_its_place = stored[offset:end]
        if digests is None or not digests.startswith(in_its_place):
            overlap.agrees = False
        if digests == in_its_place:
            overlap.contained.add(chunk.path)
        offset = end
    # After a gap, a chunk's place is unknown, so it is searched for.
    for chunk in scratch.chunks[name][len(leading) :]:
        digests = _chunk_digests(chunk, header)
        if digests is None:
            continue
        found_at = stored.find(digests, offset)
        if found_at >= 0:
            overlap.contained.add(chunk.path)
            offset = found_at + chunk.rows * _DIGEST_BYTES


def _chunk_digests(chunk: Chunk, stored: npy.Header) -> bytearray | None:
    """The digests of a chunk's rows as the .npz would hold them, or None if it can't hold them."""
    if chunk.header is None or chunk.header.shape[1:] != stored.shape[1:]:
        return None
    is_halved = merge.is_float32(chunk.header) and stored.dtype == FLOAT16
    if chunk.header.dtype != stored.dtype and not is_halved:
        return None
    try:
        return _row_digests(merge.chunk_blocks(chunk, chunk.rows, stored.dtype), stored.row_bytes)
    except OverflowError:  # The .npz has infinities where the chunk has values.
        return None


def _row_digests(blocks: Iterable[disk.Bytes], row_bytes: int) -> bytearray:
    """A short hash of each row, one after another. A row may span blocks."""
    digests = bytearray()
    hasher = blake3()
    missing_bytes = row_bytes
    for block in blocks:
        rest = memoryview(block)
        while len(rest) >= missing_bytes:
            hasher.update(rest[:missing_bytes])
            digests += hasher.digest(_DIGEST_BYTES)
            rest = rest[missing_bytes:]
            hasher = blake3()
            missing_bytes = row_bytes
        hasher.update(rest)
        missing_bytes -= len(rest)
        progress.advance()
    return digests


def is_prefix(short: Scratch, long: Scratch) -> bool:
    """Whether `long` begins with all the complete rows of `short`.

    `long` must be one that can be merged, unless neither got past its first chunk.
    """
    have_later_chunks = short.has_later_chunks or long.has_later_chunks
    try:
        rows = short.prefix_rows()
        long_rows = long.rows() if have_later_chunks else long.prefix_rows()
    except AmbiguousError:
        return False
    if rows > long_rows:
        return False
    if not rows:
        return True
    if not short.chunks.keys() <= long.chunks.keys():
        return False
    described_rows = min(rows, short.metadata_rows)
    if not census_metadata.is_same(short.metadata(), long.metadata(), described_rows):
        return False
    for name in short.chunks:
        if _field_digest(short, name, rows) != _field_digest(long, name, rows):
            return False
    return True


def _field_digest(scratch: Scratch, name: str, rows: int) -> bytes:
    """A hash of a field's dtype, shape and first `rows` rows, however they are chunked."""
    hasher = blake3()
    dtype = scratch.header(name).dtype
    if not dtype.hasobject:
        for block in merge.field_npy(scratch, name, rows, dtype):
            hasher.update(block)
            progress.advance()
        return hasher.digest()
    # No pickle is run for this, so only equal files count as equal.
    for chunk in scratch.leading(name):
        if rows > 0:
            hasher.update(hash_file(chunk.path).encode())
        rows -= chunk.rows
    return hasher.digest()
