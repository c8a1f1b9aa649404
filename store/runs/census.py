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
from runstow.store.formats import npy
from runstow.store.runs import jsonl
from runstow.store.source import Source, open_file, read_small

JOURNAL, METADATA, RUN_MANIFEST = "_metadata.jsonl", "_metadata.npy", "run_manifest.json"
# Left by runstow's own writer: the names of all fields, so that a first chunk can be trusted.
FIELDS = "_fields.json"
MAX_ROWS = 10_000_000
CHUNK = re.compile(
    r"(?P<field>.+)_(?:batch|chunk)(?P<index>[0-9]+)(?P<temp>\.tmp)?\.npy", re.DOTALL
)
LAYER = re.compile(r"l[0-9]+_census_raw")
_RANDOM_SCRATCH = re.compile(rf"({LAYER.pattern})_[a-z0-9_]{{8}}")
_BETWEEN = re.compile(r"[ \t\r\n]*")


class AmbiguousError(InputError):
    """The scratch can't be merged without a guess."""


class NoRowsError(AmbiguousError):
    """No row is known to be complete."""


class Chunk(NamedTuple):
    path: str
    number: int
    header: npy.Header | None  # None if it is torn

    @property
    def rows(self) -> int:
        return self.header.shape[0] if self.header else 0


def output_name(scratch_name: str) -> str | None:
    if match := _RANDOM_SCRATCH.fullmatch(scratch_name):
        return f"{match[1]}.npz"
    stem = scratch_name.removesuffix(".tmp")
    return f"{stem.removesuffix('.npz')}.npz" if stem and stem != scratch_name else None


def is_scratch_file(name: str) -> bool:
    return name in (JOURNAL, METADATA, FIELDS, "_metadata.tmp.npy") or bool(CHUNK.fullmatch(name))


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
        in_fields = min(
            (sum(c.rows for c in self.leading(name)) for name in self.chunks), default=0
        )
        if self.metadata_problem and self.metadata_rows < in_fields:
            raise AmbiguousError(self.metadata_problem)
        rows = min(in_fields, self.metadata_rows)
        if not rows:
            raise NoRowsError("it has no complete row")
        if rows > MAX_ROWS:
            raise AmbiguousError(f"it is over the limit of {MAX_ROWS:,} rows")
        if self.metadata_path.endswith(JOURNAL) and not self.has_all_fields:
            raise NoRowsError("its writer died within the first chunk, so fields may be missing")
        return rows

    def durable_rows(self) -> int:
        """For a writer that resumes. It starts over only if one chunk at most is lost."""
        try:
            return self.rows()
        except NoRowsError:
            if any(chunk.number for chunks in self.chunks.values() for chunk in chunks):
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
            chunks.append(Chunk(f"{path}/{name}", index, _chunk_header(f"{path}/{name}")))
    if FIELDS in names:
        with suppress(ValueError, TypeError, RecursionError):
            listed = json.loads(read_small(f"{path}/{FIELDS}"))
            scratch.chunks |= {name: [] for name in map(str, listed) if name not in scratch.chunks}
            scratch.has_all_fields = True
    for name, chunks in scratch.chunks.items():
        chunks.sort(key=lambda chunk: chunk.number)
        if len({chunk.number for chunk in chunks}) < len(chunks):
            raise AmbiguousError(f"two chunks of {name} have the same number")
    if len(finals) > 1:
        raise AmbiguousError(f"it has several metadata files: {' and '.join(finals[:2])}")
    for name in [*finals, *([JOURNAL] if JOURNAL in names else [])]:
        scratch.metadata_path, scratch.metadata_rows = f"{path}/{name}", 0
        try:
            for _ in scratch.metadata():
                scratch.metadata_rows += 1
        except FormatError:
            scratch.metadata_path, scratch.metadata_rows = None, 0
            continue
        except AmbiguousError as error:
            scratch.metadata_problem = str(error)
        break
    return scratch


def _chunk_header(path: str) -> npy.Header | None:
    try:
        with open_file(path) as source:
            header = npy.read_header(source)
    except FormatError:
        return None
    if not header.shape:
        raise AmbiguousError(f"{os.path.basename(path)} is a scalar, and has no rows")
    return header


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
