"""What goes into a ref's next record: its parent, its number, and what it has seen of peers."""

import os
import pwd
from collections.abc import Iterable

from runstow.store.core.checksums import Record
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.history import records, ref_logs
from runstow.store.history.entry import Move
from runstow.store.history.records import BadLine
from runstow.store.system import disk


class NextMove:
    """Where a new move would stand in a ref's history. Its maker holds the lock on `own_log`."""

    def __init__(self, logs: list[str], own_log: str, *, settles: bool) -> None:
        self._own_last: Move | None = None
        self._own_lost = 0
        self._has_damage = False
        last_moves = []
        for path in logs:
            last, bad_lines = ref_logs.last_move(path)
            if last:
                last_moves.append(last)
            if bad_lines:
                self._has_damage = True
            if path == own_log:
                self._own_last = last
                self._own_lost = len(bad_lines)
        tips = ref_logs.tips_among(last_moves)
        self._parents = tips if settles else self._own_side(tips)

    def _own_side(self, tips: list[Move]) -> list[Move]:
        if self._own_last and self._own_last in tips:
            return [self._own_last]
        return tips[:1]

    def head_if_same(
        self, node: Node | None, fields: Record, compared: Iterable[str]
    ) -> Move | None:
        """The head, if it is beyond doubt and has this content and the `compared` fields."""
        if node is None or self._has_damage or len(self._parents) != 1:
            return None
        (head,) = self._parents
        if head.hash == node.hash and all(fields[key] == head.record.get(key) for key in compared):
            return head
        return None

    def position(self, own_store: str) -> Record:
        """The fields `parent`, `n` and `seen` of the new record."""
        last_number = self._own_last.n if self._own_last else 0
        return {
            "parent": self._parents[0].record["id"] if self._parents else None,
            # Each damaged line may have been an entry, whose number must not be used again.
            "n": last_number + self._own_lost + 1,
            "seen": self._seen(own_store),
        }

    def _seen(self, own_store: str) -> dict[str, int]:
        """For each other store, the number of its last entry that the new move follows."""
        ancestors = list(self._parents)
        if self._own_last:
            ancestors.append(self._own_last)
        seen: dict[str, int] = {}
        for move in ancestors:
            for store, number in [*move.record["seen"].items(), (move.store, move.n)]:
                seen[store] = max(number, seen.get(store, 0))
        seen.pop(own_store, None)
        return seen


def content_fields(node: Node | None) -> Record:
    """The fields that say what a move points to. An `rm` has no node."""
    if node is None:
        return {"hash": None, "kind": None, "size": None, "name": None}
    return {"hash": node.hash, "kind": node.kind, "size": node.size, "name": node.name}


def new_record(root: Root, op: str, ref_name: str, logs: list[str]) -> Record:
    """The fields that every record of a ref has. It is dated after all that is in `logs`."""
    return {
        "id": disk.random_id(),
        "op": op,
        "ref": ref_name,
        "time": records.now(root.clock, after=max(map(_newest_time, logs))),
        "store": root.id,
        "user": _user_name(),
        "host": os.uname().nodename,
    }


def _newest_time(path: str) -> str:
    for item in ref_logs.read_log(path):
        if not isinstance(item, BadLine):
            return str(item["time"])
    return ""


def _user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())
