"""Records: JSON objects that are written as one line, which ends in its own checksum."""

import json
from typing import Any

from blake3 import blake3

from runstow.store.errors import InputError

Record = dict[str, Any]
MAX_LINE_BYTES = 64 << 20
_SUM_BYTES = len(',"sum":""}') + 32


def ending_for(body: bytes) -> bytes:
    """The checksum field and the closing brace that follow `body`."""
    return b',"sum":"%s"}' % blake3(body).hexdigest(16).encode()


def encode(record: Record) -> bytes:
    text = json.dumps({"v": 1, **record}, separators=(",", ":"), allow_nan=False)
    body = text.encode().removesuffix(b"}")
    if len(body) + _SUM_BYTES >= MAX_LINE_BYTES:
        raise InputError(f"a record would be over the limit of {MAX_LINE_BYTES >> 20} MiB")
    return body + ending_for(body) + b"\n"


def decode(line: bytes, versions: tuple[int | str, ...] = (1,)) -> Record | None:
    """The record in a line that has no newline, or None if it is damaged."""
    line = line.rstrip(b"\r")
    if line[-_SUM_BYTES:] != ending_for(line[:-_SUM_BYTES]):
        return None
    try:
        record: Record = json.loads(line.decode())
    except (ValueError, RecursionError):
        return None
    if record.get("v") not in versions:
        raise InputError(f"a log has a record of version {record.get('v')!r}; upgrade runstow")
    return record
