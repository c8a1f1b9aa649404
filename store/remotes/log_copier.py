"""Bringing one side's logs up to the other's: content first, then the records that name it."""

import enum
import functools
from collections.abc import Iterator
from typing import NamedTuple

from runstow.store.core import file_names
from runstow.store.core.batch import Batch
from runstow.store.core.checksums import Record
from runstow.store.core.trees import Node
from runstow.store.errors import ConflictError, DamageError, InputError, describe
from runstow.store.history import refs
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref, Spans
from runstow.store.remotes import logs
from runstow.store.remotes.content import Copier
from runstow.store.remotes.endpoint import WORKERS, Endpoint
from runstow.store.remotes.keys import Versions, is_covered, key_of, readable_part
from runstow.store.remotes.results import Transferred
from runstow.store.remotes.store_endpoint import StoreEndpoint
from runstow.store.system import disk, threads

_REFS_AT_ONCE = 256


class Content(enum.Enum):
    """Which entries' content a transfer makes sure of."""

    NONE = enum.auto()
    OF_NEW_ENTRIES = enum.auto()
    OF_ALL_ENTRIES = enum.auto()


class _DifferingLog(NamedTuple):
    """One store's log of one ref, which ends at different records on the two sides."""

    key: str
    store_id: str
    is_source_ahead: bool


class _Tail(NamedTuple):
    """What one store's log of one ref has at the source, and not yet at the target."""

    name: str
    store_id: str
    target_log: str | None
    lines: list[bytes]
    moves: list[Move]
    expiries: list[Record]


class _ReadyTail(NamedTuple):
    """A tail that may be appended, with the hashes of its content that the target now has."""

    tail: _Tail
    arrived: set[str]


class LogCopier:
    """One push or pull. `local` is either the source or the target."""

    def __init__(
        self,
        local: StoreEndpoint,
        *,
        source: Endpoint,
        target: Endpoint,
        prefix: str,
        content: Content,
    ) -> None:
        if source.name == target.name or id_of(source) == id_of(target):
            raise InputError(f"{source.name} and {target.name} are one store, or copies of one")
        self._local = local
        self._source = source
        self._target = target
        self._prefix = prefix
        self._content = content
        self._is_thorough = content is Content.OF_ALL_ENTRIES
        self._result = Transferred()
        # The names of the refs that got records, and the keys of those that had a problem.
        self.extended: set[str] = set()
        self.held_back: set[str] = set()

    def run(self, at_source: Versions, at_target: Versions) -> Transferred:
        """Copy the refs that `at_source` lists, a group at a time."""
        keys = sorted(at_source)
        if not self._is_thorough:
            keys = [key for key in keys if _differing_logs(key, at_source, at_target)]
        for start in range(0, len(keys), _REFS_AT_ONCE):
            group = keys[start : start + _REFS_AT_ONCE]
            differing = []
            for key in group:
                differing += _differing_logs(key, at_source, at_target)
            # The batch holds the logs that are downloaded from a bucket.
            with Batch(self._local.root) as batch:
                read = functools.partial(self._tail_unless_held_back, batch)
                tails = threads.in_parallel(read, differing, min(WORKERS, len(differing)))
                self._deliver(group, [tail for tail in tails if tail])
        return self._result

    def _tail_unless_held_back(self, batch: Batch, log: _DifferingLog) -> _Tail | None:
        # The target may well know more of a third store's log. More of our own needs a check.
        if not log.is_source_ahead and log.store_id != self._local.root.id:
            return None
        try:
            return self._read_tail(batch, log)
        except (ConflictError, DamageError, InputError) as error:
            self._hold_back(log.key, f"{readable_part(log.key)}: {describe(error)}")
            return None

    def _read_tail(self, batch: Batch, log: _DifferingLog) -> _Tail | None:
        """The records that the target lacks, if any. It raises if the two copies disagree."""
        source_log = self._source.log_file(log.key, log.store_id, batch)
        target_log = self._target.log_file(log.key, log.store_id, batch)
        source_last = logs.last_record(source_log)
        target_last = logs.last_record(target_log)
        if not source_log:
            return None
        if target_log and _is_up_to_date(target_last, source_last):
            # There is nothing to send. This only checks that the two are one history.
            logs.records_after(target_log, source_last)
            return None
        records = logs.records_after(source_log, target_last)
        if not records or not is_covered(records[0]["ref"], self._prefix):
            return None
        name = Ref.recorded(self._local.root, records[0]["ref"]).name
        writers = [(record["ref"], record.get("store")) for record in records]
        if key_of(name) != log.key or any(writer != (name, log.store_id) for writer in writers):
            raise DamageError("its log has records of another ref or store")
        if self._source is self._local:
            # Their writer may not have synced them yet, and the remote must never be ahead.
            disk.sync_path(source_log)
        return _Tail(
            name=name,
            store_id=log.store_id,
            target_log=target_log,
            lines=[logs.line_of(record) for record in records],
            moves=[Move(record) for record in records if _names_content(record)],
            expiries=[record for record in records if record["op"] == "expire"],
        )

    def _hold_back(self, key: str, problem: str) -> None:
        self._result.problems.append(problem)
        self.held_back.add(key)

    def _deliver(self, keys: list[str], tails: list[_Tail]) -> None:
        """Copy a group of refs' content, and then append each tail whose content has arrived."""
        tails_by_ref = self._by_ref(keys, tails)
        wanted = {name: self._wanted(name, its_tails) for name, its_tails in tails_by_ref.items()}
        nodes = []
        for moves in wanted.values():
            nodes += [move.node for move in moves]
            nodes += [move.attributes for move in moves]
        copier = Copier(self._source, self._target, self._result, thorough=self._is_thorough)
        copier.copy((node for node in nodes if node), self._earlier_trees(wanted))
        ready = []
        for name, moves in wanted.items():
            ready += self._ready_tails(name, tails_by_ref[name], moves, copier)
        # Snapshots go first, so that a checkpoint which the target lists can also be resumed from.
        with_snapshots = [each for each in ready if _has_snapshot(each.tail)]
        others = [each for each in ready if not _has_snapshot(each.tail)]
        for some in (with_snapshots, others):
            list(threads.in_parallel(self._append, some, min(WORKERS, len(some))))
        self._result.records += sum(len(each.tail.lines) for each in ready)

    def _earlier_trees(self, wanted: dict[str, list[Move]]) -> Iterator[Node]:
        """For each ref that gets a new tree, the trees of its newest entry that is not wanted."""
        for name, moves in wanted.items():
            if not any(move.kind == "tree" for move in moves):
                continue
            history = Ref.recorded(self._local.root, name).moves()
            new = set(moves)
            earlier = next((move for move in history if move not in new), None)
            if earlier:
                yield from filter(None, (earlier.node, earlier.attributes))

    def _by_ref(self, keys: list[str], tails: list[_Tail]) -> dict[str, list[_Tail]]:
        """Each ref's tails. A thorough transfer also takes up the refs that have none."""
        by_name: dict[str, list[_Tail]] = {}
        if self._is_thorough:
            for key in keys:
                ref = self._local.refs.get(key)
                if ref:
                    by_name[ref.name] = []
        for tail in tails:
            by_name.setdefault(tail.name, []).append(tail)
        return by_name

    def _wanted(self, name: str, tails: list[_Tail]) -> list[Move]:
        """The entries whose content should be at the target. What expired here is not."""
        if self._content is Content.NONE:
            return []
        new: set[Move] = set()
        for tail in tails:
            new.update(tail.moves)
        wanted = []
        for move in Ref.recorded(self._local.root, name).moves():
            if move.hash and not move.expired and (self._is_thorough or move in new):
                wanted.append(move)
        if self._target is self._local:
            # In a pull, the new entries are not in the local logs yet.
            wanted.extend(new)
        return wanted

    def _ready_tails(
        self, name: str, tails: list[_Tail], wanted: list[Move], copier: Copier
    ) -> list[_ReadyTail]:
        """A ref's tails that name no missing content. If any is missing, the ref is held back."""
        failed = copier.failed
        missing = [
            move for move in wanted if move.hash in failed and not self._is_expired(move, tails)
        ]
        if missing:
            why = copier.explain(missing[0].hash or "")
            self._hold_back(key_of(name), f"{name} is held back: {why}")
        ready = []
        for tail in tails:
            if set(missing).isdisjoint(tail.moves):
                hashes = {move.hash for move in wanted if move.hash and move.store == tail.store_id}
                ready.append(_ReadyTail(tail, arrived=hashes - failed.keys()))
        return ready

    def _is_expired(self, move: Move, tails: list[_Tail]) -> bool:
        """Whether some store has expired it, so that its content may never have been sent."""
        if move.released_by_peer or move in _expired_spans(tails):
            return True
        current_moves = Ref.recorded(self._local.root, move.ref).moves()
        return any(other == move and other.expired for other in current_moves)

    def _append(self, ready: _ReadyTail) -> None:
        tail = ready.tail
        self._target.extend_log(
            tail.name, tail.store_id, tail.target_log, tail.lines, ready.arrived
        )
        self.extended.add(tail.name)
        if isinstance(self._target, StoreEndpoint):
            for move in tail.moves:
                node = move.node
                if node:
                    file_names.note_name(self._target.root, node)


def _differing_logs(key: str, at_source: Versions, at_target: Versions) -> list[_DifferingLog]:
    target_times = at_target.get(key, {})
    differing = []
    for store_id, source_time in at_source[key].items():
        target_time = target_times.get(store_id, "")
        if source_time != target_time:
            is_source_ahead = source_time > target_time
            differing.append(_DifferingLog(key, store_id, is_source_ahead))
    return differing


def _is_up_to_date(target_last: Record | None, source_last: Record | None) -> bool:
    """Whether both copies of a log have records, and the target's last is no older."""
    if not target_last or not source_last:
        return False
    return bool(source_last["time"] <= target_last["time"])


def _has_snapshot(tail: _Tail) -> bool:
    return any(move.attributes for move in tail.moves)


def _names_content(record: Record) -> bool:
    return record["op"] in refs.MOVES and bool(record["hash"])


def id_of(side: Endpoint) -> str:
    """What tells one side from every other: a store's id, or a bucket's URL."""
    return side.root.id if isinstance(side, StoreEndpoint) else side.name


def _expired_spans(tails: list[_Tail]) -> Spans:
    """The entries that these tails' `expire` records cover."""
    spans = Spans()
    for tail in tails:
        for record in tail.expiries:
            for store_id, ranges in record["of"].items():
                for low, high in ranges:
                    spans.add(store_id, low, high)
    return spans
