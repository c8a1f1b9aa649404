"""A census layer's scratch directory: its chunks, and the rows that they agree on."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from runstow.store.errors import FormatError
from runstow.store.producers import attempts, census, census_metadata
from runstow.store.producers.census import (
    FIELDS,
    JOURNAL,
    METADATA,
    AmbiguousError,
    NoRowsError,
    RetriedError,
)
from runstow.store.system.source import open_file, read_small
from runstow.store.tensors.formats import npy


class Chunk(NamedTuple):
    """One file with a batch of one field's rows."""

    path: str
    number: int
    header: npy.Header | None  # None if it is torn
    mtime_ns: int

    @property
    def rows(self) -> int:
        return self.header.shape[0] if self.header else 0


def _rows_in(chunks: Iterable[Chunk]) -> int:
    return sum(chunk.rows for chunk in chunks)


@dataclass
class Scratch:
    """What a scratch directory holds, as `read_scratch` found it."""

    path: str
    chunks: dict[str, list[Chunk]] = field(default_factory=dict)  # by field, in order
    # The journal or the final metadata, whichever describes the rows.
    metadata_path: str | None = None
    metadata_rows: int = 0
    # Why the metadata can't be read past those rows.
    metadata_problem: str | None = None
    # No field can be missing: the writer listed them, or got past its first chunk.
    has_all_fields: bool = False
    is_from_census_writer: bool = False
    # The metadata is older than the attempt that wrote the chunks, and may describe other rows.
    has_stale_metadata: bool = False
    # The row at which the journal repeats itself from its start.
    journal_restart: int | None = None

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def all_chunks(self) -> Iterator[Chunk]:
        return itertools.chain.from_iterable(self.chunks.values())

    def leading(self, name: str) -> list[Chunk]:
        """A field's chunks up to its first missing or torn one."""
        chunks = self.chunks[name]
        for position, chunk in enumerate(chunks):
            if chunk.header is None or chunk.number != position:
                return chunks[:position]
        return list(chunks)

    def header(self, name: str) -> npy.Header:
        """The header of a field's first whole chunk."""
        return next(chunk.header for chunk in self.chunks[name] if chunk.header)

    @property
    def journal_path(self) -> str | None:
        """The journal, if that is the metadata in use."""
        if self.metadata_path and self.metadata_path.endswith(JOURNAL):
            return self.metadata_path
        return None

    def metadata(self) -> Iterator[bytes]:
        """Each row's JSON, as it was written."""
        if self.journal_path:
            yield from census_metadata.journal_rows(self.journal_path)
        elif self.metadata_path:
            with open_file(self.metadata_path) as source:
                yield from census_metadata.array_rows(source)

    @property
    def pickled(self) -> list[str]:
        """The fields that hold Python objects."""
        names = []
        for name, chunks in self.chunks.items():
            if any(chunk.header and chunk.header.dtype.hasobject for chunk in chunks):
                names.append(name)
        return sorted(names)

    @property
    def whole_chunks(self) -> set[str]:
        """The paths of the chunks that are not torn."""
        return {chunk.path for chunk in self.all_chunks() if chunk.header}

    @property
    def has_later_chunks(self) -> bool:
        """Whether its writer got past the first chunk."""
        return any(chunk.number for chunk in self.all_chunks())

    def chunks_within(self, rows: int) -> set[str]:
        """The chunks that lie wholly in the first `rows` rows. Pickles never count."""
        paths = set()
        for name in self.chunks.keys() - self.pickled:
            end = 0
            for chunk in self.leading(name):
                end += chunk.rows
                if end <= rows:
                    paths.add(chunk.path)
        return paths

    def newest_ns(self) -> int:
        """The last mtime of its chunks and its metadata."""
        times = [chunk.mtime_ns for chunk in self.all_chunks()]
        if self.metadata_path:
            times.append(os.lstat(self.metadata_path).st_mtime_ns)
        return max(times, default=0)

    def written(self) -> attempts.Fields:
        """Its chunks, as `attempts` takes them."""
        fields = []
        for chunks in self.chunks.values():
            fields.append([attempts.Written(c.number, c.rows, c.mtime_ns) for c in chunks])
        return fields

    @property
    def rows_in_fields(self) -> int:
        """The rows that every field has without a gap."""
        return min((_rows_in(self.leading(name)) for name in self.chunks), default=0)

    @property
    def rows_seen(self) -> int:
        """The most rows that any field or the metadata has."""
        in_fields = [_rows_in(chunks) for chunks in self.chunks.values()]
        return max([self.metadata_rows, *in_fields])

    def rows(self) -> int:
        """The rows that every field and the metadata have, or AmbiguousError."""
        if self.metadata_path is None:
            raise NoRowsError(f"it has no metadata: neither {JOURNAL} nor a whole {METADATA}")
        for name in self.chunks:
            self._require_one_row_type(name)
        in_fields = self.rows_in_fields
        if self.metadata_problem and self.metadata_rows < in_fields:
            raise AmbiguousError(self.metadata_problem)
        rows = min(in_fields, self.metadata_rows)
        if not rows:
            raise NoRowsError("it has no complete row")
        if rows > census.MAX_ROWS:
            raise AmbiguousError(f"it is over the limit of {census.MAX_ROWS:,} rows")
        if self.journal_path and not self.has_all_fields:
            raise NoRowsError("its writer died within the first chunk, so fields may be missing")
        self._require_one_attempt(rows)
        return rows

    def durable_rows(self) -> int:
        """The rows that a writer resumes from. It starts over only if one chunk at most is lost."""
        try:
            return self.rows()
        except NoRowsError:
            if self.has_later_chunks:
                raise
            return 0

    def prefix_rows(self) -> int:
        """The rows that another scratch must have to stand in for this one, or AmbiguousError."""
        try:
            return self.rows()
        except NoRowsError:
            if self.metadata_rows:
                return min(self.rows_in_fields, self.metadata_rows)
            return self.rows_in_fields

    def _require_one_row_type(self, name: str) -> None:
        headers = [chunk.header for chunk in self.leading(name) if chunk.header]
        types = sorted({f"{header.dtype} {header.shape[1:]}" for header in headers})
        if len(types) > 1:
            raise AmbiguousError(f"the chunks of {name} disagree: {' and '.join(types[:2])}")

    def _require_one_attempt(self, rows: int) -> None:
        """Raise RetriedError if the first `rows` rows may come from several attempts."""
        if self.is_from_census_writer and self._adds_up_to_journal():
            # The mtimes don't matter then, as the clock may have been set back.
            return
        is_from_extractor = not self.is_from_census_writer
        sign = attempts.find_retry(
            self.written(), self.metadata_rows, has_fixed_batches=is_from_extractor
        )
        if sign:
            retry_rows = self._rows_before_stepping_back()
            # A CensusWriter that resumes rewrites the chunk in which its rows end.
            if is_from_extractor or rows > retry_rows:
                raise RetriedError(sign, retry_rows)
        if self.has_stale_metadata:
            raise RetriedError(f"its {METADATA} is older than its chunks")
        # A corpus may repeat itself, too. Then the chunks have a row for each line.
        is_journal_ahead = self.metadata_rows > rows
        restart = self.journal_restart
        if is_from_extractor and is_journal_ahead and restart and restart < rows:
            raise RetriedError(f"its {JOURNAL} starts over after {restart:,} rows")

    def _adds_up_to_journal(self) -> bool:
        """Whether each field has just the journal's rows, but for one unfinished chunk."""
        if self.journal_path is None:
            return False
        is_journal_torn = _ends_within_a_line(self.journal_path)
        for chunks in self.chunks.values():
            with_last = _rows_in(chunks)
            without_last = _rows_in(chunks[:-1])
            is_last_in_part = is_journal_torn and without_last < self.metadata_rows < with_last
            if self.metadata_rows not in (with_last, without_last) and not is_last_in_part:
                return False
        return True

    def _rows_before_stepping_back(self) -> int:
        """The fewest rows that a field has before its first step back in time, or else 0."""
        found = []
        for name in self.chunks:
            rows = 0
            for chunk, following in itertools.pairwise(self.leading(name)):
                rows += chunk.rows
                if following.mtime_ns < chunk.mtime_ns:
                    found.append(rows)
                    break
        return min(found, default=0)


def _ends_within_a_line(path: str) -> bool:
    with open_file(path) as source:
        return source.size > 0 and source.read(source.size - 1, 1) != b"\n"


def read_scratch(path: str, names: Iterable[str]) -> Scratch:
    """Read the headers and the metadata among the files `names` in the directory `path`."""
    names = sorted(names)
    scratch = Scratch(path)
    _add_chunks(scratch, names)
    if FIELDS in names:
        _add_listed_fields(scratch)
    final_metadata = _final_metadata(names)
    if final_metadata:
        _use_metadata(scratch, f"{path}/{final_metadata}")
    journal = f"{path}/{JOURNAL}" if JOURNAL in names else None
    if scratch.metadata_path:
        _check_age_of_metadata(scratch, scratch.metadata_path, journal)
    elif journal:
        _use_metadata(scratch, journal)
    return scratch


def _add_chunks(scratch: Scratch, names: list[str]) -> None:
    """A chunk that still has its temporary suffix gives no rows, but shows that a field exists."""
    for name in names:
        match = census.CHUNK.fullmatch(name)
        if not match or match["field"] == census.METADATA_FIELD:
            continue
        if not match["field"].isprintable():
            raise AmbiguousError(f"{name!r} can't name a member of an .npz")
        chunks = scratch.chunks.setdefault(match["field"], [])
        number = int(match["index"])
        if number > 0:
            scratch.has_all_fields = True
        if not match["temp"]:
            chunks.append(_read_chunk(f"{scratch.path}/{name}", number))
    for name, chunks in scratch.chunks.items():
        chunks.sort(key=lambda chunk: chunk.number)
        if len({chunk.number for chunk in chunks}) < len(chunks):
            raise AmbiguousError(f"two chunks of {name} have the same number")


def _read_chunk(path: str, number: int) -> Chunk:
    with open_file(path) as source:
        mtime_ns = source.status.st_mtime_ns
        try:
            header = npy.read_header(source)
        except FormatError:
            return Chunk(path, number, header=None, mtime_ns=mtime_ns)
    if not header.shape:
        raise AmbiguousError(f"{os.path.basename(path)} is a scalar, and has no rows")
    return Chunk(path, number, header, mtime_ns)


def _add_listed_fields(scratch: Scratch) -> None:
    """Take in a CensusWriter's list of fields, unless it is malformed."""
    try:
        listed = json.loads(read_small(f"{scratch.path}/{FIELDS}"))
        names = [str(name) for name in listed]
    except (ValueError, TypeError, RecursionError):
        return
    for name in names:
        scratch.chunks.setdefault(name, [])
    scratch.has_all_fields = True
    scratch.is_from_census_writer = True


def _final_metadata(names: list[str]) -> str | None:
    """The file that has all rows' metadata. The oldest extractors name it like a chunk."""
    found = []
    if METADATA in names:
        found.append(METADATA)
    for name in names:
        match = name.startswith(census.METADATA_FIELD) and census.CHUNK.fullmatch(name)
        if match and match["field"] == census.METADATA_FIELD and not match["temp"]:
            found.append(name)
    if len(found) > 1:
        raise AmbiguousError(f"it has several metadata files: {' and '.join(found[:2])}")
    return found[0] if found else None


def _use_metadata(scratch: Scratch, path: str) -> None:
    """Count the rows in `path`. If it is torn, the scratch is left without metadata."""
    scratch.metadata_path = path
    scratch.metadata_rows = 0
    first_row = None
    first_repeat = None
    try:
        for row in scratch.metadata():
            if first_row is None:
                first_row = row
            elif first_repeat is None and row == first_row:
                first_repeat = scratch.metadata_rows
            scratch.metadata_rows += 1
    except FormatError:
        scratch.metadata_path = None
        scratch.metadata_rows = 0
        return
    except AmbiguousError as error:
        scratch.metadata_problem = str(error)
    if first_repeat and scratch.journal_path and _starts_over(scratch, first_repeat):
        scratch.journal_restart = first_repeat


def _starts_over(scratch: Scratch, row: int) -> bool:
    """Whether the metadata repeats itself from `row` on. One row that comes twice is chance."""
    repeated = min(row, scratch.metadata_rows - row)
    start = itertools.islice(scratch.metadata(), repeated)
    again = itertools.islice(scratch.metadata(), row, row + repeated)
    return repeated > 1 and all(one == other for one, other in zip(start, again, strict=False))


def _check_age_of_metadata(scratch: Scratch, final: str, journal: str | None) -> None:
    """Mark the final metadata as stale, or go by the journal, if a retry came after it.

    An extractor writes its final metadata last, so an older one is an earlier attempt's.
    """
    final_ns = os.lstat(final).st_mtime_ns
    if scratch.newest_ns() - final_ns < attempts.RESTART_NS:
        return
    if journal is None or os.lstat(journal).st_mtime_ns <= final_ns:
        scratch.has_stale_metadata = attempts.were_all_written_after(scratch.written(), final_ns)
        return
    retry = Scratch(scratch.path)
    _use_metadata(retry, journal)
    shared_rows = min(retry.metadata_rows, scratch.metadata_rows)
    if not census_metadata.is_same(retry.metadata(), scratch.metadata(), shared_rows):
        scratch.has_stale_metadata = True
    elif retry.metadata_rows > shared_rows and retry.journal_restart is None:
        _use_metadata(scratch, journal)
