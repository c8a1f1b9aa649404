"""What a ref may be called, and the file name of its log."""

import os
import re

from blake3 import blake3

from runstow.store.errors import InputError

MAX_NAME_BYTES = 3000
_MAX_FILE_NAME_BYTES = 255
_MAX_ESCAPED_PART_BYTES = _MAX_FILE_NAME_BYTES - len(".jsonl")
# It stands between the start of a part that is too long and a hash of the whole part.
_SHORTENED = "%%"
# A percent sign, a control character, a byte that is not UTF-8, or the dot of a final ".jsonl".
_UNSAFE = re.compile(r"[%\x00-\x1f\x7f\udc80-\udcff]|\.(?=jsonl$)")
_HASH = re.compile("[0-9a-f]{64}")


def is_hash(text: object) -> bool:
    """Whether `text` is a full hash in lower case."""
    return isinstance(text, str) and _HASH.fullmatch(text) is not None


def part_problem(part: str) -> str | None:
    """Why `part` can't be one file name, if it can't."""
    if part in ("", ".", ".."):
        return "it has an empty, '.' or '..' part"
    if "\0" in part or "/" in part:
        return "it has a NUL or a slash"
    try:
        size_bytes = len(os.fsencode(part))
    except UnicodeEncodeError:
        return "it has a character that this locale can't put in a file name"
    if size_bytes > _MAX_FILE_NAME_BYTES:
        return f"it has a part of over {_MAX_FILE_NAME_BYTES} bytes"
    return None


def escape(name: str) -> str:
    """The log's path below refs/, without its suffix. Refuses what is not a ref name."""
    parts = []
    for part in name.split("/"):
        problem = part_problem(part)
        if problem:
            raise InputError(f"{name[:300]!r} is not a ref name: {problem}")
        safe = _UNSAFE.sub(lambda match: f"%{ord(match.group()) & 0xFF:02X}", part)
        if len(safe.encode()) > _MAX_ESCAPED_PART_BYTES:
            safe = safe[:50] + _SHORTENED + blake3(os.fsencode(part)).hexdigest(16)
        parts.append(safe)
    escaped = "/".join(parts)
    if len(escaped.encode()) > MAX_NAME_BYTES:
        raise InputError(f"a ref name is over the limit of {MAX_NAME_BYTES:,} bytes")
    return escaped


def unescape(escaped: str) -> str | None:
    """The inverse of `escape`, or None where a part was too long to keep."""
    if "%" not in escaped:
        return escaped
    if _SHORTENED in escaped:
        return None
    return os.fsdecode(re.sub(rb"%(?P<hex>[0-9A-F]{2})", _byte_of, os.fsencode(escaped)))


def _byte_of(match: re.Match[bytes]) -> bytes:
    return bytes([int(match["hex"], 16)])
