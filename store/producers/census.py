"""A census layer's scratch directory: its chunks, and the rows that they agree on."""

import codecs
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from runstow.store.errors import FormatError, InputError, UnsupportedError
from runstow.store.producers import attempts, jsonl
from runstow.store.system.source import Source, open_file, read_small
from runstow.store.tensors.formats import npy

JOURNAL, METADATA, RUN_MANIFEST = "_metadata.jsonl", "_metadata.npy", "run_manifest.json"
# Left by runstow's own writer: the names of all fields, so that a first chunk can be trusted.
FIELDS = "_fields.json"
MAX_ROWS = 10_000_000
CHUNK = re.compile(
    r"(?P<field>.+)_(?:batch|chunk)(?P<index>[0-9]+)(?P<temp>\.tmp)?\.npy", re.DOTALL
)
LAYER = re.compile(r"l[0-9]+_census_raw")
_RANDOM_SCRATCH = re.compile(rf"({LAYER.pattern})_[a-z0-9_]{{8}}")
# What `tempfile.mkstemp` names the file that an extractor means to rename to a chunk.
_TEMP = re.compile(r"tmp[a-z0-9_]{8}(\.tmp)?\.npy")
_BETWEEN = re.compile(r"[ \t\r\n]*")


class AmbiguousError(InputError):
    """The scratch can't be merged without a guess."""


class NoRowsError(AmbiguousError):
    """No row is known to be complete."""


class RetriedError(AmbiguousError):
    """A retry wrote over an earlier attempt. Its own chunks hold the first `retry_rows` rows."""

    def __init__(self, sign: str, retry_rows: int = 0) -> None:
        super().__init__(
            f"{sign}, as when a retry writes over an earlier attempt,"
            " so its rows may not line up with the metadata"
        )
        self.retry_rows = retry_rows


class Chunk(NamedTuple):
    path: str
    number: int
    header: npy.Header | None  # None if it is torn
    mtime_ns: int

    @property
    def rows(self) -> int:
        return self.header.shape[0] if self.header else 0


def output_name(scratch_name: str) -> str | None:
    if match := _RANDOM_SCRATCH.fullmatch(scratch_name):
        return f"{match[1]}.npz"
    stem = scratch_name.removesuffix(".tmp")
    return f"{stem.removesuffix('.npz')}.npz" if stem and stem != scratch_name else None


def is_temp(name: str) -> bool:
    return bool(_TEMP.fullmatch(name)) and not CHUNK.fullmatch(name)


def is_scratch_file(name: str) -> bool:
    if name in (JOURNAL, METADATA, FIELDS, "_metadata.tmp.npy"):
        return True
    return bool(CHUNK.fullmatch(name)) or is_temp(name)


def clearing_order(paths: set[str], held: set[str]) -> list[str]:
    """A scratch's files in an order in which, half cleared, it never looks like another run's.

    The chunks that are not `held` elsewhere go first, then the metadata, then the other chunks.
    """
    lacking = sorted(paths - held)
    chunks = [path for path in lacking if CHUNK.fullmatch(os.path.basename(path))]
    return [*chunks, *sorted(set(lacking) - set(chunks)), *sorted(paths & held)]


def expected_rows(folder: str) -> int | None:
    try:
        rows = json.loads(read_small(os.path.join(folder, RUN_MANIFEST)))["corpus_rows"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    return rows if type(rows) is int else None


@dataclass
class Scratch:
    path: str
    chunks: dict[str, list[Chunk]] = field(default_factory=dict)  # by field, in order
    metadata_path: str | None = None
    metadata_rows: int = 0
    metadata_problem: str | None = None
    has_all_fields: bool = False
    is_from_census_writer: bool = False
    # The metadata is older than the attempt that wrote the chunks, and may describe other rows.
    has_stale_metadata: bool = False
    # The row at which the journal repeats itself from its start.
    journal_restart: int | None = None

    def leading(self, name: str) -> list[Chunk]:
        """A field's chunks up to its first missing or torn one."""
        pairs = enumerate(self.chunks[name])
        return [
            c for _, c in itertools.takewhile(lambda p: p[1].header and p[1].number == p[0], pairs)
        ]

    def header(self, name: str) -> npy.Header:
        return next(chunk.header for chunk in self.chunks[name] if chunk.header)

    def metadata(self) -> Iterator[bytes]:
        """Each row's JSON, as it was written."""
        if self.metadata_path is None:
            return
        if self.metadata_path.endswith(JOURNAL):
            yield from _journal_rows(self.metadata_path)
        else:
            with open_file(self.metadata_path) as source:
                yield from metadata_rows(source)

    @property
    def pickled(self) -> list[str]:
        headers = ((name, c.header) for name, chunks in self.chunks.items() for c in chunks)
        return sorted({name for name, header in headers if header and header.dtype.hasobject})

    @property
    def whole_chunks(self) -> set[str]:
        return {chunk.path for chunks in self.chunks.values() for chunk in chunks if chunk.header}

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
        times = [chunk.mtime_ns for chunks in self.chunks.values() for chunk in chunks]
        if self.metadata_path:
            times.append(os.lstat(self.metadata_path).st_mtime_ns)
        return max(times, default=0)

    def written(self) -> attempts.Fields:
        return [
            [attempts.Written(chunk.number, chunk.rows, chunk.mtime_ns) for chunk in chunks]
            for chunks in self.chunks.values()
        ]

    @property
    def rows_in_fields(self) -> int:
        return min((sum(c.rows for c in self.leading(name)) for name in self.chunks), default=0)

    @property
    def rows_seen(self) -> int:
        in_fields = (sum(chunk.rows for chunk in chunks) for chunks in self.chunks.values())
        return max([self.metadata_rows, *in_fields])

    def rows(self) -> int:
        """The rows that every field and the metadata have, or AmbiguousError."""
        if self.metadata_path is None:
            raise NoRowsError(f"it has no metadata: neither {JOURNAL} nor a whole {METADATA}")
        for name in self.chunks:
            headers = [chunk.header for chunk in self.leading(name) if chunk.header]
            kinds = sorted({f"{header.dtype} {header.shape[1:]}" for header in headers})
            if len(kinds) > 1:
                raise AmbiguousError(f"the chunks of {name} disagree: {' and '.join(kinds[:2])}")
        in_fields = self.rows_in_fields
        if self.metadata_problem and self.metadata_rows < in_fields:
            raise AmbiguousError(self.metadata_problem)
        rows = min(in_fields, self.metadata_rows)
        if not rows:
            raise NoRowsError("it has no complete row")
        if rows > MAX_ROWS:
            raise AmbiguousError(f"it is over the limit of {MAX_ROWS:,} rows")
        if self.metadata_path.endswith(JOURNAL) and not self.has_all_fields:
            raise NoRowsError("its writer died within the first chunk, so fields may be missing")
        self._require_one_attempt(rows)
        return rows

    def _require_one_attempt(self, rows: int) -> None:
        is_extractors = not self.is_from_census_writer
        if self.is_from_census_writer and self._adds_up_to_journal():
            return  # whatever the mtimes say: the clock may have been set back
        written = self.written()
        sign = attempts.find_retry(written, self.metadata_rows, has_fixed_batches=is_extractors)
        if sign:
            retry_rows = self._rows_before_stepping_back()
            # A CensusWriter that resumes rewrites the chunk in which its rows end.
            if is_extractors or rows > retry_rows:
                raise RetriedError(sign, retry_rows)
        if self.has_stale_metadata:
            raise RetriedError(f"its {METADATA} is older than its chunks")
        # A corpus may repeat itself, too. Then the chunks have a row for each line.
        is_ahead = self.metadata_rows > rows
        if is_extractors and is_ahead and self.journal_restart and self.journal_restart < rows:
            raise RetriedError(f"its {JOURNAL} starts over after {self.journal_restart:,} rows")

    def _adds_up_to_journal(self) -> bool:
        """Whether each field has just the journal's rows, but for one unfinished chunk."""
        if self.metadata_path is None or not self.metadata_path.endswith(JOURNAL):
            return False
        is_journal_torn = _ends_within_a_line(self.metadata_path)
        for chunks in self.chunks.values():
            with_last = sum(chunk.rows for chunk in chunks)
            without_last = sum(chunk.rows for chunk in chunks[:-1])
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

    @property
    def has_later_chunks(self) -> bool:
        """Whether its writer got past the first chunk."""
        return any(chunk.number for chunks in self.chunks.values() for chunk in chunks)

    def durable_rows(self) -> int:
        """For a writer that resumes. It starts over only if one chunk at most is lost."""
        try:
            return self.rows()
        except NoRowsError:
            if self.has_later_chunks:
                raise
            return 0

    def merged_bytes(self, rows: int, keep_dtype: bool) -> int:
        """About how large the .npz will be."""
        total = os.path.getsize(self.metadata_path or self.path)
        for header in map(self.header, self.chunks):
            item = 2 if is_float32(header) and not keep_dtype else header.dtype.itemsize
            total += rows * math.prod(header.shape[1:]) * item + 512
        return total


def is_float32(header: npy.Header) -> bool:
    return header.dtype.kind == "f" and header.dtype.itemsize == 4


def read_scratch(path: str, names: Iterable[str]) -> Scratch:
    scratch, names = Scratch(path), sorted(names)
    finals = [METADATA] if METADATA in names else []
    for name in names:
        if not (match := CHUNK.fullmatch(name)):
            continue
        if match["field"] == "_metadata":  # where the oldest extractors put it
            finals += [] if match["temp"] else [name]
            continue
        if not match["field"].isprintable():
            raise AmbiguousError(f"{name!r} can't name a member of an .npz")
        chunks, index = scratch.chunks.setdefault(match["field"], []), int(match["index"])
        scratch.has_all_fields |= index > 0
        if not match["temp"]:
            chunks.append(_read_chunk(f"{path}/{name}", index))
    if FIELDS in names:
        with suppress(ValueError, TypeError, RecursionError):
            listed = json.loads(read_small(f"{path}/{FIELDS}"))
            scratch.chunks |= {name: [] for name in map(str, listed) if name not in scratch.chunks}
            scratch.has_all_fields = True
            scratch.is_from_census_writer = True
    for name, chunks in scratch.chunks.items():
        chunks.sort(key=lambda chunk: chunk.number)
        if len({chunk.number for chunk in chunks}) < len(chunks):
            raise AmbiguousError(f"two chunks of {name} have the same number")
    if len(finals) > 1:
        raise AmbiguousError(f"it has several metadata files: {' and '.join(finals[:2])}")
    journal = f"{path}/{JOURNAL}" if JOURNAL in names else None
    if finals:
        _use_metadata(scratch, f"{path}/{finals[0]}")
    if scratch.metadata_path:
        _check_age_of_metadata(scratch, scratch.metadata_path, journal)
    elif journal:
        _use_metadata(scratch, journal)
    return scratch


def _use_metadata(scratch: Scratch, path: str) -> None:
    """Count the rows in `path`. If it is torn, the scratch is left without metadata."""
    scratch.metadata_path, scratch.metadata_rows = path, 0
    first_row, first_repeat = None, None
    try:
        for row in scratch.metadata():
            if first_row is None:
                first_row = row
            elif first_repeat is None and row == first_row:
                first_repeat = scratch.metadata_rows
            scratch.metadata_rows += 1
    except FormatError:
        scratch.metadata_path, scratch.metadata_rows = None, 0
        return
    except AmbiguousError as error:
        scratch.metadata_problem = str(error)
    if first_repeat and path.endswith(JOURNAL) and _starts_over(scratch, first_repeat):
        scratch.journal_restart = first_repeat


def _starts_over(scratch: Scratch, row: int) -> bool:
    """Whether the metadata repeats itself from `row` on. One row that comes twice is chance."""
    repeated = min(row, scratch.metadata_rows - row)
    start = itertools.islice(scratch.metadata(), repeated)
    again = itertools.islice(scratch.metadata(), row, row + repeated)
    return repeated > 1 and all(one == other for one, other in zip(start, again, strict=False))


def _check_age_of_metadata(scratch: Scratch, final: str, journal: str | None) -> None:
    """An extractor writes its final metadata last, so an older one is an earlier attempt's."""
    final_ns = os.lstat(final).st_mtime_ns
    if scratch.newest_ns() - final_ns < attempts.RESTART_NS:
        return
    if journal is None or os.lstat(journal).st_mtime_ns <= final_ns:
        scratch.has_stale_metadata = attempts.were_all_written_after(scratch.written(), final_ns)
        return
    retry = Scratch(scratch.path)
    _use_metadata(retry, journal)
    shared_rows = min(retry.metadata_rows, scratch.metadata_rows)
    if not is_same_metadata(retry.metadata(), scratch.metadata(), shared_rows):
        scratch.has_stale_metadata = True
    elif retry.metadata_rows > shared_rows and retry.journal_restart is None:
        _use_metadata(scratch, journal)


def is_same_metadata(ours: Iterable[bytes], theirs: Iterable[bytes], rows: int) -> bool:
    """Whether the first `rows` rows mean the same, as far as both go."""
    pairs = zip(itertools.islice(ours, rows), theirs, strict=False)
    return all(one == other or _canonical(one) == _canonical(other) for one, other in pairs)


def _canonical(row: bytes) -> str:
    return json.dumps(jsonl.DECODER.decode(row.decode()), sort_keys=True)


def _read_chunk(path: str, number: int) -> Chunk:
    with open_file(path) as source:
        mtime_ns = source.status.st_mtime_ns
        try:
            header = npy.read_header(source)
        except FormatError:
            return Chunk(path, number, None, mtime_ns)
    if not header.shape:
        raise AmbiguousError(f"{os.path.basename(path)} is a scalar, and has no rows")
    return Chunk(path, number, header, mtime_ns)


def _ends_within_a_line(path: str) -> bool:
    with open_file(path) as source:
        return source.size > 0 and source.read(source.size - 1, 1) != b"\n"


def _journal_rows(path: str) -> Iterator[bytes]:
    for line in jsonl.read(path):
        # After lost bytes, no one knows which row a record describes.
        whole = [text.strip() for _, text in line.records()]
        is_complete = b"".join(b"".join(whole).split()) == b"".join(line.raw.split())
        if line.problem or not (is_complete or line.is_tail):
            raise AmbiguousError(f"line {line.number} of {JOURNAL}: {line.problem or 'it is torn'}")
        rest = line.raw.lstrip()
        for text in whole:
            if not rest.startswith(text):
                return
            rest = rest[len(text) :].lstrip()
            yield text


def metadata_rows(source: Source) -> Iterator[bytes]:
    """The elements of a JSON array held as a uint8 .npy, without holding all of them."""
    header = npy.read_header(source)
    if header.dtype.hasobject:
        raise FormatError("its metadata is a pickle")
    pieces = codecs.iterdecode(source.blocks(header.offset, header.size), "utf-8")
    text, at, expected = "", 0, "["
    try:
        for piece in itertools.chain(pieces, [""]):
            text, at = text[at:] + piece, 0
            if len(text) > 2 * jsonl.MAX_LINE_BYTES:
                raise UnsupportedError("a row of its metadata is malformed or over the limit")
            while (match := _BETWEEN.match(text, at)) and (at := match.end()) < len(text):
                if text[at] == "]" and expected in ("row or ]", ","):
                    return
                if expected in ("[", ","):
                    if text[at] != expected:
                        raise FormatError("its metadata is not a JSON array")
                    at, expected = at + 1, "row or ]" if expected == "[" else "row"
                    continue
                try:
                    end = jsonl.DECODER.raw_decode(text, at)[1]
                except ValueError:
                    break
                if piece and len(text) - end < 3:  # a number may go on in the next piece
                    break
                yield text[at:end].encode()
                at, expected = end, ","
    except (UnicodeDecodeError, RecursionError):
        pass
    raise FormatError("its metadata is not a whole JSON array")
