"""Append logs of JSON lines, and what a crash does to them.

Lines are judged with the standard `json`, as their writers do: NaN and huge integers are legal.
orjson only speeds this up. It passes the lines on which the two are known to agree.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import orjson

from runstow.store.producers import json_prefix
from runstow.store.producers.json_prefix import Prefix, skip_space
from runstow.store.system import progress
from runstow.store.system.source import open_stream

MAX_LINE_BYTES = 16 << 20
_PIECE_BYTES = 1 << 20
# The values of a block of this size stay in the processor's cache.
_BLOCK_BYTES = 64 << 10
# orjson reads 1,024 levels, and `json` somewhat fewer. Each level takes two brackets.
_SAFE_DEPTH = 800
_MAX_TEARS = 100
_MAX_INT_DIGITS = 4000
_BYTE_ORDER_MARKS = (b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")
# What "surrogateescape" makes of bytes that are not UTF-8.
_UNDECODED = re.compile("[\udc80-\udcff]")
# orjson turns an integer of over 64 bits into a float. In a text that this table has translated,
# a number starts after a space, and such an integer has at least 19 zeros.
_NUMBER_SHAPES = bytes.maketrans(b"123456789:,[-\t\r\n", b"000000000       ")
_LONG_INTEGER = b" " + b"0" * 19


def _parse_int(text: str) -> int | str:
    """Python refuses to convert an integer of some 4,300 digits, so such a one stays text."""
    return int(text) if len(text) < _MAX_INT_DIGITS else text


DECODER = json.JSONDecoder(parse_int=_parse_int)


class Line(NamedTuple):
    """One line of a log. It is good, or it can be `mended`, or it has a `problem`."""

    number: int
    offset: int
    raw: bytes
    values: list[Any]  # its whole records; a crash can glue several together
    mended: bytes | None = None  # the bytes that should stand for it
    problem: str | None = None  # why it can't be read, where a crash doesn't explain that

    @property
    def is_tail(self) -> bool:
        """Whether it is the last line, and lacks its newline."""
        return not self.raw.endswith(b"\n")

    @property
    def line_count(self) -> int:
        return 1

    def lines(self) -> Iterator["Line"]:
        """Itself, as `GoodLines` gives its lines."""
        yield self

    @property
    def kept(self) -> bytes:
        """Its bytes after any mending."""
        return self.raw if self.mended is None else self.mended

    def records(self) -> Iterator[tuple[Any, bytes]]:
        """Each value, with its own line."""
        if self.mended is None:
            lines = [self.raw]
        else:
            lines = [text + b"\n" for text in self.mended.split(b"\n")]
        return zip(self.values, lines, strict=False)

    def parts(self) -> Iterator[tuple[Any, bytes]]:
        """Like `records`, but a blank line is there too, with None for its value."""
        if self.values:
            return self.records()
        if self.kept:
            return iter([(None, self.kept)])
        return iter([])

    def tail_edit(self) -> tuple[int, bytes]:
        """The least change that mends this last line: where to cut the file, and what to add."""
        same_bytes = len(os.path.commonprefix([self.raw, self.kept]))
        return self.offset + same_bytes, self.kept[same_bytes:]


class GoodLines(NamedTuple):
    """Consecutive lines that each have one value and a newline. `number` is that of the first."""

    number: int
    offset: int
    raw: bytes
    texts: list[bytes]  # without their newlines
    values: list[Any]

    @property
    def line_count(self) -> int:
        return len(self.texts)

    def lines(self) -> Iterator[Line]:
        offset = self.offset
        for index, text in enumerate(self.texts):
            yield Line(self.number + index, offset, text + b"\n", [self.values[index]])
            offset += len(text) + 1


Stretch = GoodLines | Line


class _Record(NamedTuple):
    """A whole object within a damaged line."""

    value: dict[str, Any]
    text: str
    end: int


class _Salvage(NamedTuple):
    """What a stretch of a damaged line holds."""

    records: list[_Record]
    rest: str  # what is left after the last record
    is_rest_torn: bool  # whether that is just a torn record


def read(path: str, end: int = sys.maxsize) -> Iterator[Line]:
    """Each line of a log that starts before `end`, judged."""
    for stretch in scan(path, end=end):
        yield from stretch.lines()


def scan(
    path: str, *, offset: int = 0, number: int = 1, end: int = sys.maxsize, exact: bool = True
) -> Iterator[Stretch]:
    """Like `read`, but good lines come many at once. A line over the limit ends the reading.

    It begins with line `number`, which starts at `offset`. A caller that ignores the values can
    waive `exact`, and then gets floats for huge integers.
    """
    with open_stream(path) as file:
        while offset < end:
            progress.advance()
            block = os.pread(file.fileno(), min(_BLOCK_BYTES, end - offset), offset)
            raw = block[: block.rfind(b"\n") + 1]
            next_offset = offset + len(raw)
            if not raw:
                file.seek(offset)
                raw = _read_line(file)
                next_offset = file.tell()
            if len(raw) > MAX_LINE_BYTES:
                problem = f"it is over the limit of {MAX_LINE_BYTES >> 20} MiB"
                yield Line(number, offset, raw=b"\n", values=[], problem=problem)
                return
            if not raw.endswith(b"\n"):
                if raw:
                    yield judge(raw, number, offset)
                return
            for stretch in _judge_block(raw, number, offset, exact=exact):
                yield stretch
                number += stretch.line_count
            offset = next_offset


def _read_line(file: BinaryIO) -> bytes:
    """The next line, however long, or enough of it to show that it is over the limit."""
    raw = b""
    while not raw.endswith(b"\n") and len(raw) <= MAX_LINE_BYTES:
        piece = file.readline(_PIECE_BYTES)
        if not piece:
            break
        if len(piece) == _PIECE_BYTES and not piece.strip(b"\0"):
            # A power cut can leave any number of NULs, and one says as much as all.
            piece = b"\0"
        raw += piece
    return raw


def _judge_block(raw: bytes, number: int, offset: int, *, exact: bool) -> Iterator[Stretch]:
    """Judge whole lines: with orjson as far as it goes, and each one that stops it by itself."""
    texts = raw.split(b"\n")
    texts.pop()
    may_be_deep = max(map(len, texts)) > 2 * _SAFE_DEPTH
    needs_care = may_be_deep or (exact and _has_long_integer(raw))
    parse = _parse_with_care if needs_care else orjson.loads
    remaining = iter(texts)
    start = 0
    while start < len(texts):
        values: list[Any] = []
        with suppress(ValueError):
            values.extend(map(parse, remaining))
        stop = start + len(values)
        if len(values) == len(texts):
            yield GoodLines(number, offset, raw, texts, values)
            return
        if values:
            good_texts = texts[start:stop]
            good_raw = b"\n".join(good_texts) + b"\n"
            yield GoodLines(number + start, offset, good_raw, good_texts, values)
            offset += len(good_raw)
        if stop < len(texts):
            yield judge(texts[stop] + b"\n", number + stop, offset)
            offset += len(texts[stop]) + 1
        start = stop + 1


def _parse_with_care(text: bytes) -> Any:
    """orjson's value of a line, or ValueError if `json` might see it differently."""
    if _has_long_integer(text) or text.count(b"[") + text.count(b"{") > _SAFE_DEPTH:
        raise ValueError("it is for the standard parser")
    return orjson.loads(text)


def _has_long_integer(text: bytes) -> bool:
    return _LONG_INTEGER in b" " + text.translate(_NUMBER_SHAPES)


def judge(raw: bytes, number: int = 1, offset: int = 0) -> Line:
    """What the bytes of one line hold, and how to mend them if a crash has damaged them."""
    if not raw.strip():
        return Line(number, offset, raw, [])
    try:
        value = DECODER.decode(raw.decode())
    except UnicodeDecodeError as error:
        cause = f"it is not UTF-8 at byte {error.start + 1}"
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
    except RecursionError:
        return Line(number, offset, raw, [], problem="it is nested too deeply to read")
    else:
        mended = None if raw.endswith(b"\n") else raw + b"\n"
        return Line(number, offset, raw, [value], mended)
    if raw.startswith(_BYTE_ORDER_MARKS):
        problem = "it starts with a byte order mark (BOM); save it as plain UTF-8"
        return Line(number, offset, raw, [], problem=problem)
    line = Line(number, offset, raw, [])
    return _mended(line) or line._replace(problem=cause)


def _mended(line: Line) -> Line | None:
    """A bad line with only its whole records, or None if a crash doesn't explain the rest."""
    body = line.raw
    if not line.is_tail:
        body = body.removesuffix(b"\n").removesuffix(b"\r")
    stretches = re.split(r"\0+", body.decode(errors="surrogateescape"))
    records: list[_Record] = []
    for index, stretch in enumerate(stretches):
        may_be_torn = line.is_tail or index < len(stretches) - 1
        salvage = _salvage(stretch, ends_line=not may_be_torn)
        records += salvage.records
        is_torn = may_be_torn and salvage.is_rest_torn
        # What follows NULs on the last line may be the far end of a lost record.
        is_debris = line.is_tail and (index > 0 or not salvage.rest.rstrip().endswith("}"))
        if salvage.rest and not is_torn and not is_debris:
            return None
    if not records and not line.is_tail and body.strip(b"\0 \t"):
        return None
    ending = line.raw[len(body) :] or b"\n"
    mended = b"".join(record.text.encode() + ending for record in records)
    return line._replace(values=[record.value for record in records], mended=mended)


def _salvage(text: str, *, ends_line: bool) -> _Salvage:
    """The whole records in `text`, which may be glued to each other and to torn fragments."""
    records: list[_Record] = []
    at = skip_space(text, 0)
    rest_start = at
    tears = 0
    while text.startswith("{", at) and tears < _MAX_TEARS:
        record = _record_at(text, at)
        if record:
            records.append(record)
            at = skip_space(text, record.end)
            rest_start = at
            continue
        tears += 1
        fragment = json_prefix.scan(text, at)
        appended_start = _start_of_appended_record(text, fragment, ends_line=ends_line)
        if appended_start is not None:
            at = appended_start
        elif fragment.end == len(text):
            return _Salvage(records, text[rest_start:], is_rest_torn=True)
        elif text[fragment.end] == "{":
            at = fragment.end
        elif fragment.end - 2 > at and text.startswith('{"', fragment.end - 2):
            # The first quote of the next record has closed a torn string.
            at = fragment.end - 2
        else:
            break
    return _Salvage(records, text[rest_start:], is_rest_torn=False)


def _start_of_appended_record(text: str, fragment: Prefix, *, ends_line: bool) -> int | None:
    """Where a record begins that was appended to `fragment` just where a value was due.

    It reads as that value. So it counts as a record only if it begins with the fragment's keys,
    and something shows that it ended there.
    """
    is_ended = ends_line or fragment.end < len(text)
    if fragment.nested_start is None or not fragment.keys or not is_ended:
        return None
    inner = _record_at(text, fragment.nested_start)
    if inner and list(inner.value)[: len(fragment.keys)] == fragment.keys:
        return fragment.nested_start
    return None


def _record_at(text: str, start: int) -> _Record | None:
    """The object at `start`, if it is whole, and another object or nothing follows it."""
    try:
        value, end = DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    following = skip_space(text, end)
    is_bounded = following == len(text) or text[following] == "{"
    if not isinstance(value, dict) or not is_bounded or _UNDECODED.search(text, start, end):
        return None
    return _Record(value, text[start:end], end)
