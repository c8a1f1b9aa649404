"""One line of a ref's history."""

from datetime import datetime
from typing import Any

from runstow.store.core.checksums import Record
from runstow.store.core.names import is_hash
from runstow.store.core.trees import Node
from runstow.store.history import meta


class Entry:
    """One move of a ref. An `rm` has no hash, kind, size or name."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.expired = False

    def __repr__(self) -> str:
        return f"<Entry {self.op} {self.ref!r} {self.hash} at {self._record['time']}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entry) and self._record == other._record

    def __hash__(self) -> int:
        return hash(self._record["id"])

    @property
    def ref(self) -> str:
        return str(self._record["ref"])

    @property
    def spec(self) -> str:
        """A spec that goes on meaning this entry when its ref moves."""
        if self.ref.startswith("/"):  # It was put without a ref.
            return self.ref.removeprefix("/")
        return f"{self.ref}@{{{self._record['time']}}}"

    @property
    def op(self) -> str:
        return str(self._record["op"])

    @property
    def time(self) -> datetime:
        return datetime.fromisoformat(self._record["time"])

    @property
    def hash(self) -> str | None:
        return self._record.get("hash")

    @property
    def kind(self) -> str | None:
        return self._record.get("kind")

    @property
    def size(self) -> int | None:
        return self._record.get("size")

    @property
    def name(self) -> str | None:
        return self._record.get("name")

    @property
    def user(self) -> str:
        return str(self._record.get("user", ""))

    @property
    def host(self) -> str:
        return str(self._record.get("host", ""))

    @property
    def message(self) -> str:
        return str(self._record.get("message", ""))

    @property
    def meta(self) -> dict[str, Any]:
        return dict(meta.from_json(self._record["meta"]))

    def to_json(self) -> dict[str, Any]:
        """The record as `log --json` prints it, with any fields of later versions."""
        fields = {key: value for key, value in self._record.items() if key != "sum"}
        fields["expired"] = self.expired
        return fields


class Move(Entry):
    """An entry, with what only the store's own code needs."""

    def __init__(self, record: Record) -> None:
        super().__init__(record)
        self.record = record
        # The id of the store that made it, and its number in that store's log, counted from 1.
        self.store: str = record["store"]
        self.n: int = record["n"]
        # A person has put or tagged what the agent stored, so the agent must not expire it.
        self.kept = False
        # The store that made it has expired it, so its content may never have been sent.
        self.released_by_peer = False

    @property
    def is_live(self) -> bool:
        """Whether it keeps some content: it is no `rm`, and has not expired."""
        return bool(self.hash) and not self.expired

    @property
    def node(self) -> Node | None:
        """Its content, or None for an `rm`."""
        if self.hash is None:
            return None
        return Node(self.name or "", str(self.kind), self.hash, self.size or 0)

    @property
    def attributes(self) -> Node | None:
        """The tree that has a snapshot's mtimes and modes. It is kept and copied with the entry."""
        field = self.record.get("snapshot")
        digest = field.get("attributes") if isinstance(field, dict) else None
        return Node("", "tree", str(digest)) if is_hash(digest) else None

    def has_seen(self, other: "Move") -> bool:
        """Whether this move was made after `other`, and knowing of it."""
        if other.store == self.store:
            return self.n > other.n
        return bool(self.record["seen"].get(other.store, 0) >= other.n)
