"""Reading the metadata of a census layer's rows. Each row's JSON comes as it was written."""

import codecs
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.producers import jsonl
from runstow.store.producers.census import JOURNAL, AmbiguousError
from runstow.store.system.source import Source
from runstow.store.tensors.formats import npy

_NOT_SPACE = re.compile(r"[^ \t\r\n]")
# What may come next in a JSON array.
_OPENING, _ROW_OR_END, _COMMA_OR_END, _ROW = range(4)
# A number that ends this close to the end of a piece may go on in the next: "1", "1e", "1e+".
_LOOKAHEAD_CHARS = 3


def journal_rows(path: str) -> Iterator[bytes]:
    """The rows of a journal, up to a torn tail. Damage before that raises AmbiguousError."""
    for stretch in jsonl.scan(path, exact=False):
        if isinstance(stretch, jsonl.GoodLines):
            yield from map(bytes.strip, stretch.texts)
            continue
        line = stretch
        records = [text.strip() for _, text in line.records()]
        is_complete = _without_space(b"".join(records)) == _without_space(line.raw)
        if line.problem or not (is_complete or line.is_tail):
            raise AmbiguousError(f"line {line.number} of {JOURNAL}: {line.problem or 'it is torn'}")
        rest = line.raw.lstrip()
        for text in records:
            # After lost bytes, no one knows which row a record describes.
            if not rest.startswith(text):
                return
            rest = rest[len(text) :].lstrip()
            yield text


def _without_space(text: bytes) -> bytes:
    return b"".join(text.split())


def array_rows(source: Source) -> Iterator[bytes]:
    """The elements of a JSON array held as a uint8 .npy, without holding all of them."""
    header = npy.read_header(source)
    if header.dtype.hasobject:
        raise FormatError("its metadata is a pickle")
    pieces = codecs.iterdecode(source.blocks(header.offset, header.size), "utf-8")
    parser = _ArrayParser()
    with suppress(UnicodeDecodeError, RecursionError):
        for piece in itertools.chain(pieces, [""]):
            yield from parser.feed(piece)
            if parser.is_closed:
                return
    raise FormatError("its metadata is not a whole JSON array")


class _ArrayParser:
    """Splits a JSON array, which comes in pieces, into its elements."""

    def __init__(self) -> None:
        self.is_closed = False
        self._unread = ""
        self._expected = _OPENING

    def feed(self, piece: str) -> Iterator[bytes]:
        """The elements that this piece completes. An empty piece says that no more will come."""
        text = self._unread + piece
        if len(text) > 2 * jsonl.MAX_LINE_BYTES:
            raise UnsupportedError("a row of its metadata is malformed or over the limit")
        expected = self._expected
        token = _NOT_SPACE.search(text)
        while token:
            start = token.start()
            char = text[start]
            end = start + 1
            if char == "]" and expected in (_ROW_OR_END, _COMMA_OR_END):
                self.is_closed = True
                return
            if char == "," and expected == _COMMA_OR_END:
                expected = _ROW
            elif char == "[" and expected == _OPENING:
                expected = _ROW_OR_END
            elif expected in (_OPENING, _COMMA_OR_END):
                raise FormatError("its metadata is not a JSON array")
            else:
                try:
                    _, end = jsonl.DECODER.raw_decode(text, start)
                except ValueError:
                    break
                if piece and len(text) - end < _LOOKAHEAD_CHARS:
                    break
                yield text[start:end].encode()
                expected = _COMMA_OR_END
            token = _NOT_SPACE.search(text, end)
        self._expected = expected
        self._unread = text[token.start() :] if token else ""


def is_same(ours: Iterable[bytes], theirs: Iterable[bytes], rows: int) -> bool:
    """Whether the first `rows` rows mean the same, as far as both go."""
    pairs = zip(itertools.islice(ours, rows), theirs, strict=False)
    return all(one == other or _canonical(one) == _canonical(other) for one, other in pairs)


def _canonical(row: bytes) -> str:
    return json.dumps(jsonl.DECODER.decode(row.decode()), sort_keys=True)
