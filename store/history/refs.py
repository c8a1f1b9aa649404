"""A ref's history: reading it across the logs of several stores, and adding to it."""

import heapq
import json
import os
import pwd
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from runstow.store.core import file_names, names
from runstow.store.core.checksums import Record
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import ConflictError, DamageError, InputError
from runstow.store.history import meta, records
from runstow.store.history.entry import Move
from runstow.store.history.records import BadLine
from runstow.store.system import disk, progress
from runstow.store.system.clock import Clock
from runstow.store.system.text import shell_word

MOVES = ("put", "tag", "agent", "rm")
MAX_NOTE_BYTES = 1_000_000
_TIME = re.compile(r"[12]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z", re.ASCII)


def now(clock: Clock, after: str = "") -> str:
    moment = datetime.fromtimestamp(clock.now(), UTC)
    if after:
        moment = max(moment, datetime.fromisoformat(after) + timedelta(microseconds=1))
    return stamp(moment)


def stamp(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def note(message: str, values: Any) -> Record:
    """The user's part of a record, checked before any work is done."""
    fields = {"message": str(message or ""), "meta": meta.to_json(dict(values or {}))}
    if len(json.dumps(fields)) > MAX_NOTE_BYTES:
        raise InputError(f"message and meta are over the limit of {MAX_NOTE_BYTES:,} bytes")
    return fields


def is_sound(record: Record) -> bool:
    """A right sum shows that a line is as it was written, not that its writer was runstow."""
    try:
        datetime.fromisoformat(record["time"])
        if not (_TIME.fullmatch(record["time"]) and isinstance(record["ref"], str)):
            return False
        if record["op"] in ("expire", "keep"):
            spans = (span for ranges in record["of"].values() for span in ranges)
            return all(type(low) is type(high) is int for low, high in spans)
        if record["op"] not in MOVES:
            return record["op"] != "void" or isinstance(record["line"], str)
        numbers = (record["n"], *record["seen"].values())
        if not (all(type(n) is int for n in numbers) and isinstance(record["meta"], dict)):
            return False
        if not (isinstance(record["store"], str) and isinstance(record["id"], str)):
            return False
        if record["op"] == "rm":
            return record["hash"] is None
        is_named = record["name"] == "" or not names.part_problem(record["name"])
        is_kind = record["kind"] in ("file", "tree") and type(record["size"]) is int
        return names.is_hash(record["hash"]) and is_named and is_kind
    except (KeyError, TypeError, ValueError, AttributeError):
        return False


def read_log(path: str) -> Iterator[Record | BadLine]:
    for offset, item in records.backward(path):
        if isinstance(item, BadLine) or is_sound(item):
            yield item
        else:
            yield BadLine(path, offset, str(item["sum"]))


class Spans:
    """Sets of entry numbers, for each store."""

    def __init__(self) -> None:
        self.ranges: dict[str, list[list[int]]] = {}

    def add(self, store: str, low: int, high: int) -> None:
        # Kept newest first, the order in which logs are read, so that adding is an append.
        spans = self.ranges.setdefault(store, [])
        at = bisect_right(spans, -high - 2, key=lambda span: -span[0])
        end = at
        while end < len(spans) and spans[end][1] >= low - 1:
            low, high = min(low, spans[end][0]), max(high, spans[end][1])
            end += 1
        spans[at:end] = [[low, high]]

    def __contains__(self, move: Move) -> bool:
        spans = self.ranges.get(move.store, ())
        at = bisect_right(spans, -move.n - 1, key=lambda span: -span[0])
        return at < len(spans) and spans[at][1] >= move.n


class Ref:
    def __init__(self, root: Root, name: str, escaped: str | None = None) -> None:
        self.root, self.name = root, name
        self.escaped = escaped or names.escape(name)
        self.path = root.at(f"refs/{self.escaped}.jsonl")
        self._peers = root.at(f"peers/{self.escaped}.jsonl")

    @classmethod
    def typed(cls, root: Root, name: str) -> "Ref":
        """The ref that a person means by `name`."""
        return cls(root, os.fspath(name).removeprefix("ref:"))

    @classmethod
    def pin(cls, root: Root, digest: str) -> "Ref":
        return cls(root, f"/{digest}", f"%pins/{digest[:2]}/{digest}")

    @classmethod
    def recorded(cls, root: Root, name: str) -> "Ref":
        """The ref or the pin that a record's `ref` names."""
        is_pin = name.startswith("/") and names.is_hash(name[1:])
        return cls.pin(root, name[1:]) if is_pin else cls(root, name)

    @property
    def is_pin(self) -> bool:
        return self.name.startswith("/")

    def log_path(self, store: str) -> str:
        return self.path if store == self.root.id else f"{self._peers}/{store}.jsonl"

    def logs(self) -> list[str]:
        peers = sorted(name for name in disk.list_names(self._peers) if name.endswith(".jsonl"))
        return [self.path, *(f"{self._peers}/{name}" for name in peers)]

    def exists(self) -> bool:
        return next(self.history(), None) is not None

    def history(self, voided: set[str] | None = None) -> Iterator[Move | BadLine]:
        """Moves and damaged lines, newest first. Fills `voided` with the lines dealt with."""
        logs = self.logs()
        streams = [_timed(path, is_own=path == self.path) for path in logs]
        merged = streams[0] if len(logs) == 1 else heapq.merge(*streams, reverse=True)
        marks = {"expire": Spans(), "keep": Spans(), "released": Spans()}
        for _, path, _, item in merged:
            if isinstance(item, BadLine):
                yield item
            elif item["op"] in MOVES:
                move = Move(item)
                move.expired, move.kept = move in marks["expire"], move in marks["keep"]
                move.released_by_peer = move in marks["released"]
                yield move
            elif item["op"] == "void":
                if voided is not None and path == self.path:
                    voided.add(item["line"])
            elif item["op"] == "keep" or item["op"] == "expire":
                is_foreign = item["op"] == "expire" and path != self.path
                for store, spans in item["of"].items():
                    for low, high in spans:
                        marks["released" if is_foreign else item["op"]].add(store, low, high)

    def standing(self) -> Iterator[Move | BadLine]:
        """The history, less the damaged lines that `verify --repair` has dealt with."""
        voided: set[str] = set()
        for item in self.history(voided):
            if isinstance(item, Move) or item.sum not in voided:
                yield item

    def moves(self) -> Iterator[Move]:
        """For readers to whom a damaged line is someone else's business."""
        return (item for item in self.history() if isinstance(item, Move))

    def tips(self, despite_damage: bool = False) -> list[Move]:
        """The last moves that no other has seen, newest first. More than one is a fork."""
        lasts = []
        for path in self.logs():
            last, bad = _last_move(path)
            if bad and not despite_damage:
                name = shell_word(self.name)
                advice = (
                    f"`runstow log {name}` shows the rest, and `runstow tag {name} HASH` picks one"
                )
                raise DamageError(f"{bad[0]}, so the head is lost; {advice}")
            lasts += [last] if last else []
        return _unseen(lasts)

    def head(self) -> Move | None:
        tips = self.tips()
        if len({tip.hash for tip in tips}) > 1:
            sides = ", ".join(f"{(tip.hash or 'rm')[:12]} on {tip.host}" for tip in tips)
            choice = next(tip.hash for tip in tips if tip.hash)[:12]
            raise ConflictError(
                f"{self.name} was moved on several nodes at once ({sides}); choose one, as in"
                f" `runstow tag {shell_word(self.name)} {choice}`"
            )
        return tips[0] if tips else None

    def damage(self, line: BadLine) -> DamageError:
        return DamageError(f"{line}; run `runstow verify --repair`")

    def move(
        self,
        op: str,
        node: Node | None,
        fields: Record,
        expect: str | None = None,
        differs_in: Iterable[str] = (),
    ) -> bool:
        """Add an entry, unless the head has that content, and the same fields `differs_in`.

        The caller keeps gc away.
        """
        with records.appending(self.root, self.path) as log:
            if expect is not None:
                self._expect(expect)
            found = {path: _last_move(path) for path in self.logs()}
            lasts = [last for last, _ in found.values() if last]
            tips, (own, lost) = _unseen(lasts), found[self.path]
            # Only a person's tag or rm settles a fork; a put carries its own side on.
            parents = tips if op in ("tag", "rm") else [own] if own and own in tips else tips[:1]
            is_sure = len(parents) == 1 and not any(bad for _, bad in found.values())
            is_same = is_sure and node and parents[0].hash == node.hash
            if is_same and all(fields[key] == parents[0].record.get(key) for key in differs_in):
                self._affirm(log, op, parents[0])
                return False
            seen: dict[str, int] = {}
            for parent in [*parents, *([own] if own else [])]:
                for store, n in [*parent.record["seen"].items(), (parent.store, parent.n)]:
                    seen[store] = max(n, seen.get(store, 0))
            seen.pop(self.root.id, None)
            record = self._record(op) | {
                "parent": parents[0].record["id"] if parents else None,
                "n": (own.n if own else 0) + len(lost) + 1,
                "seen": seen,
                "hash": node and node.hash,
                "kind": node and node.kind,
                "size": node and node.size,
                "name": node and node.name,
            }
            if node:
                file_names.note_name(self.root, node)
            log.append(record | note("", None) | fields)
            return True

    def _affirm(self, log: records.Appender, op: str, head: Move) -> None:
        """A person named what the agent stored: from now on the agent must not expire it."""
        is_news = op != "agent" and head.op == "agent"
        if is_news and not next(move for move in self.moves() if move == head).kept:
            log.append(self._record("keep") | {"of": {head.store: [[head.n, head.n]]}})
        else:
            log.sync()

    def _expect(self, digest: str) -> None:
        held = {tip.hash or "" for tip in self.tips()} or {""}
        if not any(h.startswith(digest) if digest else not h for h in held):
            found = ", ".join(h[:12] or "nothing" for h in sorted(held))
            raise ConflictError(f"{self.name} holds {found}, not {digest[:12] or 'nothing'}")

    def expire(self, spans: Spans) -> None:
        with records.appending(self.root, self.path) as log:
            for store, ranges in spans.ranges.items():
                for start in range(0, len(ranges), 100_000):
                    of = {store: ranges[start : start + 100_000]}
                    log.append(self._record("expire") | {"of": of})

    def void(self, lines: Iterable[BadLine]) -> None:
        with records.appending(self.root, self.path) as log:
            log.append(*(self._record("void") | {"line": line.sum} for line in lines))

    def _record(self, op: str) -> Record:
        lasts = (next((r for r in read_log(p) if isinstance(r, dict)), {}) for p in self.logs())
        try:
            user = pwd.getpwuid(os.geteuid()).pw_name
        except KeyError:
            user = str(os.geteuid())
        return {
            "id": disk.random_id(),
            "op": op,
            "ref": self.name,
            "time": now(self.root.clock, after=max(last.get("time", "") for last in lasts)),
            "store": self.root.id,
            "user": user,
            "host": os.uname().nodename,
        }


def _timed(path: str, is_own: bool) -> Iterator[tuple[str, str, int, Record | BadLine]]:
    """Sort keys for a merge. A damaged line has no time, so it stays behind its successor."""
    time = "9"
    for index, item in enumerate(_with_gaps(path) if is_own else read_log(path)):
        time = time if isinstance(item, BadLine) else item["time"]
        yield time, path, -index, item


def _with_gaps(path: str) -> Iterator[Record | BadLine]:
    """An entry that is gone without a trace counts as a damaged line."""
    wanted = 0
    for item in read_log(path):
        if isinstance(item, BadLine):
            wanted = 0
        elif item["op"] in MOVES:
            if item["n"] < wanted:
                yield BadLine(path, -wanted, f"gap at {wanted}")
            wanted = item["n"] - 1
        yield item
    if wanted > 0:
        yield BadLine(path, -wanted, f"gap at {wanted}")


def _last_move(path: str) -> tuple[Move | None, list[BadLine]]:
    """A log's last sound move, and the damaged lines after it."""
    bad = []
    for item in read_log(path):
        if isinstance(item, BadLine):
            bad.append(item)
        elif item["op"] in MOVES:
            return Move(item), bad
    return None, bad


def _unseen(lasts: list[Move]) -> list[Move]:
    tips = [move for move in lasts if not any(other.has_seen(move) for other in lasts)]
    return sorted(tips or lasts, key=lambda move: move.record["time"], reverse=True)


def each(root: Root, prefix: str = "", pins: bool = False) -> Iterator[Ref]:
    """The refs whose names start with `prefix`, in no promised order."""
    folder = prefix.rpartition("/")[0]
    start = names.escape(folder) + "/" if folder else ""
    found = {escaped for area in ("refs", "peers") for escaped in _logs(root, area, start, pins)}
    for escaped in sorted(found):
        progress.advance()
        ref = Ref(root, "", escaped)
        if escaped.startswith("%pins/"):
            ref.name = "/" + os.path.basename(escaped)
        else:
            ref.name = names.unescape(escaped) or next((m.ref for m in ref.moves()), escaped)
        if ref.name.startswith(prefix):
            yield ref


def _logs(root: Root, area: str, start: str, pins: bool) -> Iterator[str]:
    stack = [start]
    while stack:
        folder = stack.pop()
        try:
            entries = list(os.scandir(root.at(f"{area}/{folder}")))
        except FileNotFoundError:
            continue
        for entry in entries:
            if entry.name.endswith(".jsonl") and entry.is_dir() == (area == "peers"):
                yield folder + entry.name.removesuffix(".jsonl")
            elif entry.is_dir() and (pins or entry.name != "%pins"):
                stack.append(f"{folder}{entry.name}/")


def pins(root: Root, prefix: str) -> list[Ref]:
    found = {
        log for area in ("refs", "peers") for log in _logs(root, area, f"%pins/{prefix[:2]}/", True)
    }
    digests = sorted(os.path.basename(log) for log in found)
    return [Ref.pin(root, digest) for digest in digests if digest.startswith(prefix)]
