"""What a ref may be called, and the file name of its log."""

import os
import re

from blake3 import blake3

from runstow.store.errors import InputError

MAX_NAME_BYTES = 3000
_UNSAFE = re.compile(r"[%\x00-\x1f\x7f\udc80-\udcff]|\.(?=jsonl$)")
_HASH = re.compile("[0-9a-f]{64}")


def is_hash(text: object) -> bool:
    return isinstance(text, str) and _HASH.fullmatch(text) is not None


def part_problem(part: str) -> str | None:
    """Why `part` can't be one file name, if it can't."""
    if part in ("", ".", ".."):
        return "it has an empty, '.' or '..' part"
    if "\0" in part or "/" in part:
        return "it has a NUL or a slash"
    try:
        return "it has a part of over 255 bytes" if len(os.fsencode(part)) > 255 else None
    except UnicodeEncodeError:
        return "it has a character that this locale can't put in a file name"


def escape(name: str) -> str:
    """The log's path below refs/, without its suffix. Refuses what is no ref name."""
    parts = []
    for part in name.split("/"):
        if problem := part_problem(part):
            raise InputError(f"{name[:300]!r} is no ref name: {problem}")
        safe = _UNSAFE.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", part)
        if len(safe.encode()) > 249:
            safe = f"{safe[:50]}%%{blake3(os.fsencode(part)).hexdigest(16)}"
        parts.append(safe)
    escaped = "/".join(parts)
    if len(escaped.encode()) > MAX_NAME_BYTES:
        raise InputError(f"a ref name is over the limit of {MAX_NAME_BYTES:,} bytes")
    return escaped


def unescape(escaped: str) -> str | None:
    """The inverse of `escape`, or None where a part was too long to keep."""
    if "%%" in escaped:
        return None
    data = re.sub(rb"%([0-9A-F]{2})", lambda m: bytes([int(m[1], 16)]), os.fsencode(escaped))
    return os.fsdecode(data)
