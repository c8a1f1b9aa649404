"""Twin manifests: when the second may be completed from the first, and how."""

from collections.abc import Iterator
from typing import Any

from runstow.store.producers import rows
from runstow.store.producers.datasets import MANIFEST

# Each record with its line, as `jsonl.Line.parts` gives them.
Lines = Iterator[tuple[Any, bytes]]
# A writer appends to both at once, so a twin that is newer than this was changed by a person.
_MAX_NEWER_NS = 60 * 10**9


def obstacle(main: Lines, twin: Lines, newer_by_ns: int) -> str | None:
    """Why a twin that differs must be left as it is, given both files' records."""
    if not is_subsequence(twin, main):
        return f"has rows that {MANIFEST} lacks, or has them in another order"
    if newer_by_ns > _MAX_NEWER_NS:
        return f"lacks rows of {MANIFEST}, but is newer: it may be filtered by hand"
    return None


def is_subsequence(part: Lines, whole: Lines) -> bool:
    """Whether `whole` has the records of `part`, in that order."""
    for row, text in part:
        # Each search uses up `whole` as far as its match, so the next one starts from there.
        for other_row, other_text in whole:
            if _is_same(row, text, other_row, other_text):
                break
        else:
            return False
    return True


def _is_same(row: Any, text: bytes, other_row: Any, other_text: bytes) -> bool:
    return text == other_text or rows.identity(row) == rows.identity(other_row)


def completed(main: Lines, twin: Lines) -> Iterator[bytes]:
    """The twin's own lines, with the missing ones put in their places."""
    at_end = (None, b"")  # No real line is empty: even a blank one has its newline.
    twin_row, twin_text = next(twin, at_end)
    for row, text in main:
        while twin_text.isspace():
            yield twin_text
            twin_row, twin_text = next(twin, at_end)
        if twin_text and _is_same(twin_row, twin_text, row, text):
            yield twin_text
            twin_row, twin_text = next(twin, at_end)
        elif text.strip():
            yield text
    while twin_text:
        yield twin_text
        twin_row, twin_text = next(twin, at_end)
