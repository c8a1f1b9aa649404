"""Refs: names for content, each with its history.

`ref_logs` reads a ref's logs, `moving` works out its next record, and `listing` finds the logs.
"""

import itertools
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from runstow.store.core import file_names, names
from runstow.store.core.checksums import Record
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import ConflictError, DamageError, InputError
from runstow.store.history import listing, meta, records, ref_logs
from runstow.store.history.entry import Move
from runstow.store.history.records import BadLine, now, stamp
from runstow.store.history.ref_logs import MOVES, read_log
from runstow.store.history.spans import Spans
from runstow.store.system import disk, progress
from runstow.store.system.text import shell_word

__all__ = ["MOVES", "Ref", "Spans", "at", "each", "note", "now", "pins", "read_log", "stamp"]

MAX_NOTE_BYTES = 1_000_000
_RANGES_PER_RECORD = 100_000


def note(message: str, values: Mapping[str, Any] | None) -> Record:
    """The user's part of a record, its message and meta, checked before any work is done."""
    fields = {"message": str(message or ""), "meta": meta.to_json(dict(values or {}))}
    if len(json.dumps(fields)) > MAX_NOTE_BYTES:
        raise InputError(f"message and meta are over the limit of {MAX_NOTE_BYTES:,} bytes")
    return fields


class Ref:
    """A name and its logs: this store's own, and a copy of each peer's. It need not exist yet.

    A pin is the ref that keeps what was put without one. Its name is "/" and the hash.
    """

    def __init__(self, root: Root, name: str, escaped: str | None = None) -> None:
        self.root = root
        self.name = name
        self.escaped = escaped or names.escape(name)
        self.path = root.at(f"refs/{self.escaped}.jsonl")
        self._peers = root.at(f"peers/{self.escaped}.jsonl")

    @classmethod
    def typed(cls, root: Root, name: str) -> "Ref":
        """The ref that a person means by `name`."""
        return cls(root, os.fspath(name).removeprefix("ref:"))

    @classmethod
    def pin(cls, root: Root, digest: str) -> "Ref":
        return cls(root, f"/{digest}", f"{listing.PINS}/{digest[:2]}/{digest}")

    @classmethod
    def recorded(cls, root: Root, name: str) -> "Ref":
        """The ref or the pin that a record's `ref` names."""
        digest = name.removeprefix("/")
        if name.startswith("/") and names.is_hash(digest):
            return cls.pin(root, digest)
        return cls(root, name)

    @property
    def is_pin(self) -> bool:
        return self.name.startswith("/")

    def log_path(self, store: str) -> str:
        """Where this store keeps the log that the store with the id `store` wrote."""
        return self.path if store == self.root.id else f"{self._peers}/{store}.jsonl"

    def logs(self) -> list[str]:
        """The path of this store's own log, which may be missing, and then those of the peers."""
        peers = sorted(name for name in disk.list_names(self._peers) if name.endswith(".jsonl"))
        return [self.path, *(f"{self._peers}/{name}" for name in peers)]

    def exists(self) -> bool:
        """Whether it has any history, even if that ends in an `rm` or is damaged."""
        return next(self.history(), None) is not None

    def history(self, voided: set[str] | None = None) -> Iterator[Move | BadLine]:
        """Moves and damaged lines, newest first. Fills `voided` with the lines dealt with."""
        return ref_logs.history(self.logs(), self.path, voided)

    def standing(self) -> Iterator[Move | BadLine]:
        """The history, less the damaged lines that `verify --repair` has dealt with."""
        voided: set[str] = set()
        for item in self.history(voided):
            if isinstance(item, Move) or item.sum not in voided:
                yield item

    def moves(self) -> Iterator[Move]:
        """The history without its damaged lines, for readers that leave those to `verify`."""
        return (item for item in self.history() if isinstance(item, Move))

    def tips(self, despite_damage: bool = False) -> list[Move]:
        """The last moves that no other has seen, newest first. More than one is a fork."""
        logs = self.logs()
        last_moves = []
        for path in logs:
            last, bad_lines = ref_logs.last_move(path)
            if bad_lines and not despite_damage:
                name = shell_word(self.name)
                raise DamageError(
                    f"{bad_lines[0]}, so the head is lost; `runstow log {name}` shows the rest,"
                    f" and `runstow tag {name} HASH` picks one"
                )
            if last:
                last_moves.append(last)
        tips = ref_logs.tips_among(last_moves)
        if len(logs) == 1:
            return tips
        # It is this store's own log that says whether a peer's entry has expired.
        return [self._with_marks(tip) for tip in tips]

    def live_tip(self) -> Move | None:
        """A tip that keeps some content, even in a fork or a damaged log."""
        return next((tip for tip in self.tips(despite_damage=True) if tip.is_live), None)

    def _with_marks(self, tip: Move) -> Move:
        """A tip as the history has it, with all that `keep` and `expire` records say of it."""
        return next((move for move in self.moves() if move == tip), tip)

    def head(self) -> Move | None:
        """The move that holds now. Raises ConflictError if the sides of a fork differ."""
        tips = self.tips()
        if len({tip.hash for tip in tips}) > 1:
            sides = ", ".join(f"{(tip.hash or 'rm')[:12]} on {tip.host}" for tip in tips)
            choice = next(tip.hash for tip in tips if tip.hash)
            raise ConflictError(
                f"{self.name} was moved on several nodes at once ({sides}); choose one, as in"
                f" `runstow tag {shell_word(self.name)} {choice[:12]}`"
            )
        return tips[0] if tips else None

    def damage(self, line: BadLine) -> DamageError:
        """The error for a damaged line that stands in a reader's way."""
        return DamageError(f"{line}; run `runstow verify --repair`")

    def move(
        self,
        op: str,
        node: Node | None,
        fields: Record,
        expect: str | None = None,
        differs_in: Iterable[str] = (),
        *,
        settles: bool = False,
        sync: bool = True,
    ) -> bool:
        """Add an entry, unless an unexpired head has that content and the fields `differs_in`.

        Returns whether it added one. With `expect`, the ref must hold a hash that starts so, or
        for "", nothing. In a fork it carries its own side on, unless it `settles` the fork, as a
        `tag` and an `rm` always do. The caller keeps gc away. `sync` is `records.appending`'s.
        """
        from runstow.store.history import moving

        with records.appending(self.root, self.path, sync=sync) as log:
            if expect is not None:
                self._require_holding(expect)
            settles = settles or op in ("tag", "rm")
            next_move = moving.NextMove(self.logs(), self.path, settles=settles)
            head = next_move.head_if_same(node, fields, differs_in)
            if head:
                head = self._with_marks(head)
            if head and not (head.expired or head.released_by_peer):
                self._confirm_head(log, op, head)
                return False
            record = self._new_record(op)
            record |= next_move.position(self.root.id)
            record |= moving.content_fields(node)
            record |= note("", None)
            record |= fields
            if node:
                file_names.note_name(self.root, node)
            log.append(record)
            return True

    def _require_holding(self, expected: str) -> None:
        held = {tip.hash or "" for tip in self.tips()} or {""}
        if expected in held:
            return
        if expected and any(digest.startswith(expected) for digest in held):
            return
        found = ", ".join(digest[:12] or "nothing" for digest in sorted(held))
        raise ConflictError(f"{self.name} holds {found}, not {expected[:12] or 'nothing'}")

    def _confirm_head(self, log: records.Appender, op: str, head: Move) -> None:
        """Make durable a head that already has the content of a move."""
        # Once a person has named what the agent stored, the agent must not expire it.
        if op != "agent" and head.op == "agent" and not head.kept:
            log.append(self._new_record("keep") | {"of": {head.store: [[head.n, head.n]]}})
        else:
            log.sync()

    def expire(self, spans: Spans) -> None:
        """Record that these entries no longer keep their content."""
        with records.appending(self.root, self.path) as log:
            self._append_expiry(log, spans)

    def expire_unless_kept(self, moves: Collection[Move]) -> list[Move]:
        """Expire those that no person has named, even a moment ago, and return them."""
        wanted = set(moves)
        with records.appending(self.root, self.path) as log:
            found = itertools.islice((move for move in self.moves() if move in wanted), len(wanted))
            expiring = [move for move in found if not (move.kept or move.expired)]
            spans = Spans()
            for move in expiring:
                spans.add(move.store, move.n, move.n)
            self._append_expiry(log, spans)
        return expiring

    def _append_expiry(self, log: records.Appender, spans: Spans) -> None:
        for store, ranges in spans.ranges.items():
            for start in range(0, len(ranges), _RANGES_PER_RECORD):
                some = ranges[start : start + _RANGES_PER_RECORD]
                log.append(self._new_record("expire") | {"of": {store: some}})

    def void(self, lines: Iterable[BadLine]) -> None:
        """Record that these damaged lines have been dealt with."""
        with records.appending(self.root, self.path) as log:
            voids = [self._new_record("void") | {"line": line.sum} for line in lines]
            log.append(*voids)

    def _new_record(self, op: str) -> Record:
        from runstow.store.history import moving

        return moving.new_record(self.root, op, self.name, self.logs())


def each(root: Root, prefix: str = "", pins: bool = False) -> Iterator[Ref]:
    """The refs whose names start with `prefix`, in no promised order."""
    folder, _, _ = prefix.rpartition("/")
    top = names.escape(folder) + "/" if folder else ""
    for escaped in listing.escaped_names(root, top, pins=pins):
        progress.advance()
        ref = at(root, escaped)
        if ref.name.startswith(prefix):
            yield ref


def at(root: Root, escaped: str) -> Ref:
    """The ref or the pin whose logs have this escaped name."""
    ref = Ref(root, "", escaped)
    ref.name = _name_of(ref)
    return ref


def _name_of(ref: Ref) -> str:
    """The name of a ref that was found by its log."""
    if ref.escaped.startswith(f"{listing.PINS}/"):
        return "/" + os.path.basename(ref.escaped)
    name = names.unescape(ref.escaped)
    if name:
        return name
    # The name was too long for a file name, so only its records have it.
    newest = next(ref.moves(), None)
    return newest.ref if newest else ref.escaped


def pins(root: Root, prefix: str) -> list[Ref]:
    """The pins whose hashes start with `prefix`, which has at least two digits."""
    found = listing.escaped_names(root, f"{listing.PINS}/{prefix[:2]}/", pins=True)
    digests = sorted(map(os.path.basename, found))
    return [Ref.pin(root, digest) for digest in digests if digest.startswith(prefix)]
