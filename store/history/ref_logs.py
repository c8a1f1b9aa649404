"""Reading a ref's logs. It has one for each store that has moved it, and they merge by time."""

import heapq
import re
from collections.abc import Iterator
from datetime import datetime

from runstow.store.core import names
from runstow.store.core.checksums import Record
from runstow.store.history import records
from runstow.store.history.entry import Move
from runstow.store.history.records import BadLine
from runstow.store.history.spans import Spans

# The records that move a ref. The others, `expire`, `keep` and `void`, are about earlier lines.
MOVES = ("put", "tag", "agent", "rm")
_TIME = re.compile(r"[12]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z", re.ASCII)
_AFTER_ANY_TIME = "9"


def _is_valid(record: Record) -> bool:
    """Whether a record has the fields that its `op` needs.

    A right checksum shows that a line is as it was written, not that its writer was runstow.
    """
    try:
        datetime.fromisoformat(record["time"])
        if not (_TIME.fullmatch(record["time"]) and isinstance(record["ref"], str)):
            return False
        op = record["op"]
        if op in MOVES:
            return _is_valid_move(record)
        if op in ("expire", "keep"):
            spans = (span for ranges in record["of"].values() for span in ranges)
            return all(type(low) is int and type(high) is int for low, high in spans)
        if op == "void":
            return isinstance(record["line"], str)
        return True  # It may be a record of a later version, which readers pass over.
    except (KeyError, TypeError, ValueError, AttributeError):
        return False


def _is_valid_move(record: Record) -> bool:
    for number in (record["n"], *record["seen"].values()):
        if type(number) is not int:
            return False
    if not isinstance(record["meta"], dict):
        return False
    if not (isinstance(record["store"], str) and isinstance(record["id"], str)):
        return False
    if record["op"] == "rm":
        return record["hash"] is None
    if record["name"] != "" and names.part_problem(record["name"]):
        return False
    return (
        record["kind"] in ("file", "tree")
        and type(record["size"]) is int
        and names.is_hash(record["hash"])
    )


def read_log(path: str) -> Iterator[Record | BadLine]:
    """One log's records, newest first. A record that lacks a field counts as a damaged line."""
    for offset, item in records.backward(path):
        if isinstance(item, BadLine) or _is_valid(item):
            yield item
        else:
            yield BadLine(path, str(item["sum"]), offset)


def last_move(path: str) -> tuple[Move | None, list[BadLine]]:
    """A log's last valid move, and the damaged lines after it.

    The move is `expired` if this very log says so.
    """
    bad_lines = []
    expired = Spans()
    for item in read_log(path):
        if isinstance(item, BadLine):
            bad_lines.append(item)
        elif item["op"] == "expire":
            _add_spans(expired, item)
        elif item["op"] in MOVES:
            move = Move(item)
            move.expired = move in expired
            return move, bad_lines
    return None, bad_lines


def tips_among(last_moves: list[Move]) -> list[Move]:
    """Of the last moves of all logs, those that no other has seen, newest first."""
    tips = [move for move in last_moves if not any(other.has_seen(move) for other in last_moves)]
    return sorted(tips or last_moves, key=lambda move: move.record["time"], reverse=True)


def history(logs: list[str], own_log: str, voided: set[str] | None) -> Iterator[Move | BadLine]:
    """The moves and damaged lines in `logs`, newest first.

    `voided` is filled with the sums of the damaged lines that this store has dealt with.
    """
    streams = [_with_sort_keys(path, is_own=path == own_log) for path in logs]
    merged = streams[0] if len(streams) == 1 else heapq.merge(*streams, reverse=True)
    expired = Spans()
    kept = Spans()
    released_by_peer = Spans()
    for _time, path, _order, item in merged:
        if isinstance(item, BadLine):
            yield item
        elif item["op"] in MOVES:
            move = Move(item)
            move.expired = move in expired
            move.kept = move in kept
            move.released_by_peer = move in released_by_peer
            yield move
        elif item["op"] == "keep":
            _add_spans(kept, item)
        elif item["op"] == "expire":
            _add_spans(expired if path == own_log else released_by_peer, item)
        elif item["op"] == "void" and path == own_log and voided is not None:
            voided.add(item["line"])


def _add_spans(spans: Spans, record: Record) -> None:
    for store, ranges in record["of"].items():
        for low, high in ranges:
            spans.add(store, low, high)


def _with_sort_keys(path: str, *, is_own: bool) -> Iterator[tuple[str, str, int, Record | BadLine]]:
    """A log's items, each after the time, path and order by which logs are merged.

    A damaged line has no time, so it takes that of the line after it, and stays behind that one.
    """
    items = _with_gaps(path) if is_own else read_log(path)
    time = _AFTER_ANY_TIME
    for index, item in enumerate(items):
        if not isinstance(item, BadLine):
            time = item["time"]
        yield time, path, -index, item


def _with_gaps(path: str) -> Iterator[Record | BadLine]:
    """Like `read_log`, but an entry that is gone without a trace counts as a damaged line."""
    expected = 0  # the number of the next older entry; numbers start at 1, so 0 expects nothing
    for item in read_log(path):
        if isinstance(item, BadLine):
            expected = 0
        elif item["op"] in MOVES:
            if item["n"] < expected:
                yield BadLine.gap(path, expected)
            expected = item["n"] - 1
        yield item
    if expected > 0:
        yield BadLine.gap(path, expected)
