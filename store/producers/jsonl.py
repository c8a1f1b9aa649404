"""Append logs of JSON lines, and what a crash does to them.

Lines are judged with the standard `json`, as their writers do: NaN and huge integers are legal.
"""

import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from runstow.store.system import progress
from runstow.store.system.source import open_stream

MAX_LINE_BYTES = 16 << 20
_MAX_TEARS = 100
DECODER = json.JSONDecoder(parse_int=lambda text: int(text) if len(text) < 4000 else text)
_SPACE = re.compile(r"[ \t\r\n]*")
_STRING_BODY = r'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'
_STRING = re.compile(_STRING_BODY + '"')
_SCALAR = re.compile(
    r"(?:-?(?:\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|Infinity)|true|false|null|NaN)(?![\w.])"
)
_TORN_TOKEN = re.compile(_STRING_BODY + r"(?:\\(?:u[0-9a-fA-F]{0,3})?)?|[-+.0-9a-zA-Z]*")
_UNDECODED = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    """`mended` is None for a good line; else the bytes that should stand for it."""

    number: int
    offset: int
    raw: bytes
    values: list[Any]
    mended: bytes | None = None
    problem: str | None = None

    @property
    def is_tail(self) -> bool:
        return not self.raw.endswith(b"\n")

    @property
    def kept(self) -> bytes:
        return self.raw if self.mended is None else self.mended

    def records(self) -> Iterator[tuple[Any, bytes]]:
        """Each value, with its own line."""
        lines = [self.raw] if self.mended is None else [t + b"\n" for t in self.mended.split(b"\n")]
        return zip(self.values, lines, strict=False)

    def parts(self) -> Iterator[tuple[Any, bytes]]:
        """Like `records`, but a blank line is there too, with no value."""
        return self.records() if self.values else iter([(None, self.kept)] if self.kept else [])

    def tail_edit(self) -> tuple[int, bytes]:
        """The least change that mends this last line: where to cut the file, and what to add."""
        same = len(os.path.commonprefix([self.raw, self.kept]))
        return self.offset + same, self.kept[same:]


def read(path: str) -> Iterator[Line]:
    with open_stream(path) as file:
        number = 0
        while True:
            offset, raw = file.tell(), b""
            while not raw.endswith(b"\n") and len(raw) <= MAX_LINE_BYTES:
                piece = file.readline(1 << 20)
                if not piece:
                    break
                raw += piece if len(piece) < 1 << 20 or piece.strip(b"\0") else b"\0"
            if not raw:
                return
            number += 1
            if not number & 0xFFF:
                progress.advance()
            if len(raw) > MAX_LINE_BYTES:
                problem = f"it is over the limit of {MAX_LINE_BYTES >> 20} MiB"
                yield Line(number, offset, b"\n", [], problem=problem)
                return
            yield judge(raw, number, offset)


def judge(raw: bytes, number: int = 1, offset: int = 0) -> Line:
    line = Line(number, offset, raw, [])
    if not raw.strip():
        return line
    try:
        value = DECODER.decode(raw.decode())
        return Line(number, offset, raw, [value], raw + b"\n" if line.is_tail else None)
    except UnicodeDecodeError as error:
        cause = f"it is not UTF-8 at byte {error.start + 1}"
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
    except RecursionError:
        return line._replace(problem="it is nested too deeply to read")
    if raw.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        return line._replace(
            problem="it starts with a byte order mark (BOM); save it as plain UTF-8"
        )
    body = raw if line.is_tail else raw[:-1].removesuffix(b"\r")
    stretches = re.split(r"\0+", body.decode(errors="surrogateescape"))
    found: list[tuple[Any, str]] = []
    for index, stretch in enumerate(stretches):
        may_be_torn = line.is_tail or index < len(stretches) - 1
        whole, rest, is_torn = _whole_records(stretch, ends_line=not may_be_torn)
        found += whole
        # What follows NULs on the last line may be the far end of a lost record.
        is_debris = line.is_tail and (index > 0 or not rest.rstrip().endswith("}"))
        if rest and not (may_be_torn and is_torn) and not is_debris:
            return line._replace(problem=cause)
    if not found and not line.is_tail and body.strip(b"\0 \t"):
        return line._replace(problem=cause)
    ending = raw[len(body) :] or b"\n"
    mended = b"".join(text.encode() + ending for _, text in found)
    return Line(number, offset, raw, [value for value, _ in found], mended)


def _skip_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def _record_at(text: str, at: int) -> tuple[Any, int] | None:
    try:
        value, end = DECODER.raw_decode(text, at)
    except (ValueError, RecursionError):
        return None
    is_bounded = text[(after := _skip_space(text, end)) : after + 1] in ("", "{")
    is_record = isinstance(value, dict) and is_bounded and not _UNDECODED.search(text, at, end)
    return (value, end) if is_record else None


def _whole_records(text: str, ends_line: bool) -> tuple[list[tuple[Any, str]], str, bool]:
    """The records in `text`; what is left after the last; whether that is just a torn record."""
    found: list[tuple[Any, str]] = []
    at = settled = _skip_space(text, 0)
    tears, is_torn = 0, False
    while text.startswith("{", at) and tears < _MAX_TEARS:
        if record := _record_at(text, at):
            found.append((record[0], text[at : record[1]]))
            at = settled = _skip_space(text, record[1])
            continue
        tears += 1
        end, keys, nested = _valid_prefix(text, at)
        # A record appended where a value was due reads as that value. It counts as a record
        # only if it begins as the fragment does, and something shows that it ended there.
        inner = _record_at(text, nested) if nested is not None else None
        is_ended = ends_line or end < len(text)
        if nested and inner and is_ended and keys and list(inner[0])[: len(keys)] == keys:
            at = nested
        elif end == len(text):
            is_torn = True
            break
        elif text[end] == "{":
            at = end
        elif end - 2 > at and text.startswith('{"', end - 2):  # that quote closed a torn string
            at = end - 2
        else:
            break
    return found, text[settled:], is_torn


def _valid_prefix(text: str, start: int) -> tuple[int, list[str], int | None]:
    """How far the object at `start` is valid JSON; its own keys so far; and where the inner
    object that closes right there began."""
    at, expecting = start, "value"
    opened: list[int] = []
    keys: list[str] = []
    nested = None
    while (at := _skip_space(text, at)) < len(text):
        char, inside = text[at], text[opened[-1]] if opened else ""
        closed, step = None, 1
        if char in "{[" and expecting in ("value", "value or end"):
            opened.append(at)
            expecting = "key or end" if char == "{" else "value or end"
        elif inside + char in ("{}", "[]") and expecting.endswith("end"):
            closed, expecting = opened.pop(), "comma or end"
            if not opened:
                return at, keys, None
        elif char == "," and expecting == "comma or end":
            expecting = "key" if inside == "{" else "value"
        elif char == ":" and expecting == "colon":
            expecting = "value"
        elif expecting.startswith("value") or (expecting.startswith("key") and char == '"'):
            token = _STRING.match(text, at) or _SCALAR.match(text, at)
            if token is None:
                torn = _TORN_TOKEN.match(text, at)
                return torn.end() if torn else at, keys, None
            if expecting.startswith("key") and len(opened) == 1:
                keys.append(json.loads(token[0]))
            step, expecting = len(token[0]), "colon" if expecting[0] == "k" else "comma or end"
        else:
            break
        at, nested = at + step, closed
    return at, keys, nested
