"""Twin manifests: when the second may be completed from the first, and how."""

import itertools
from collections.abc import Iterator
from typing import Any

from runstow.store.producers import rows

Lines = Iterator[tuple[Any, bytes]]
_SLACK_NS = 60 * 10**9


def obstacle(main: list[bytes], twin: list[bytes], newer_by_ns: int) -> str | None:
    """Why the twin must be left as it is, given the identities of both files' rows."""
    remaining = iter(main)
    if not all(identity in remaining for identity in twin):
        return f"has rows that {rows.MANIFEST} lacks, or has them in another order"
    if newer_by_ns > _SLACK_NS:
        return f"lacks rows of {rows.MANIFEST}, but is newer: it may be filtered by hand"
    return None


def completed(main: Lines, twin: Lines) -> Iterator[bytes]:
    """The twin's own lines, with the missing ones put in their places."""
    upcoming = next(twin, None)
    for row, text in main:
        while upcoming and not upcoming[1].strip():
            yield upcoming[1]
            upcoming = next(twin, None)
        if upcoming and rows.identity(upcoming[0]) == rows.identity(row):
            text, upcoming = upcoming[1], next(twin, None)
        if text.strip():
            yield text
    yield from (text for _, text in itertools.chain(filter(None, [upcoming]), twin))
