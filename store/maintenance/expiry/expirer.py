"""One turn of retention: look at the runs that have changed, and record what expires."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from runstow.store.core import reserve
from runstow.store.core.root import Root
from runstow.store.errors import DamageError, InputError
from runstow.store.history import refs, snapshots
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.history.snapshots import Snapshot
from runstow.store.maintenance.expiry import deleted
from runstow.store.maintenance.expiry.contents import Contents
from runstow.store.maintenance.expiry.policy import (
    Gate,
    NanTest,
    Policy,
    prefixes_that_keep_rotated,
)
from runstow.store.maintenance.expiry.rotation import Families
from runstow.store.maintenance.expiry.runs import RunHistory
from runstow.store.maintenance.expiry.saves import UNREADABLE
from runstow.store.maintenance.expiry.series import Series
from runstow.store.system import progress
from runstow.store.system.paths import is_within


@dataclass
class Expiry:
    """What a turn did."""

    expired: list[Move] = field(default_factory=list)
    added_to: set[str] = field(default_factory=set)  # the refs of deleted files
    is_waiting: bool = False  # the gate has held entries back

    def add(self, other: "Expiry") -> None:
        self.expired += other.expired
        self.added_to |= other.added_to
        self.is_waiting = self.is_waiting or other.is_waiting


@dataclass
class _Pending:
    """What may expire in a run without its own ref changing, once something no longer needs it."""

    long_refs: set[str] = field(default_factory=set)  # with more than `keep_last` entries
    families: Families = field(default_factory=Families)
    has_old_snapshots: bool = False

    def __bool__(self) -> bool:
        return bool(self.long_refs or self.families or self.has_old_snapshots)


class Expirer:
    """Applies one policy, turn after turn. Only the first turn reads every ref."""

    def __init__(self, root: Root, policy: Policy, has_nan: NanTest) -> None:
        self._root = root
        self._policy = policy
        self._has_nan = has_nan
        self._keep_rotated_in: list[str] = []
        self._contents = Contents(root)
        self._has_read_all = False
        # By the run's name. The refs of version 0.1, which name no run, are each their own.
        self._pending: dict[str, _Pending] = defaultdict(_Pending)
        self._due_runs: set[str] = set()

    def turn(self, changed_refs: Iterable[str], gate: Gate, *, all_runs: bool = False) -> Expiry:
        """Expire what these refs' new entries allow, and what had to wait last time.

        With `all_runs`, also what time or a deletion allows in the others.
        """
        self._take_in(changed_refs)
        if all_runs:
            self._due_runs |= self._pending.keys()
        total = Expiry()
        for name in sorted(self._due_runs):
            expiry = Expiry()
            # gc says which log is damaged.
            with suppress(DamageError, InputError):
                run = self._history(name)
                surplus = self._surplus(run)
                allowed = gate(surplus)
                expiry = self._expire(run, allowed)
                expiry.is_waiting = len(allowed) < len(surplus)
            total.add(expiry)
            if not expiry.is_waiting:
                self._due_runs.remove(name)
                if not self._pending[name]:
                    del self._pending[name]
        return total

    def candidates(self) -> Iterator[tuple[str, Move]]:
        """All that a turn would expire, each with the name of its run."""
        self._take_in(())
        for name in sorted(self._pending):
            with suppress(DamageError, InputError):
                for move in self._surplus(self._history(name)):
                    yield name, move

    def expire(self, run_name: str, moves: list[Move]) -> Expiry:
        """Expire some of one run's candidates."""
        return self._expire(self._history(run_name), moves)

    def _history(self, run_name: str) -> RunHistory:
        return RunHistory(self._root, run_name, self._has_nan, self._contents)

    def _take_in(self, changed_refs: Iterable[str]) -> None:
        self._keep_rotated_in = prefixes_that_keep_rotated(self._root)
        prefix = self._policy.prefix
        found: Iterable[Ref] = (Ref(self._root, name) for name in changed_refs)
        if not self._has_read_all:
            found = refs.each(self._root, prefix)
        for ref in found:
            if is_within(ref.name, prefix):
                with suppress(DamageError):
                    self._take_in_ref(Series(ref))
        self._has_read_all = True

    def _take_in_ref(self, series: Series) -> None:
        name = series.ref.name
        if series.snapshots_since_rm:
            run = snapshots.run_name_of(name)
            self._pending[run].long_refs.add(name)
            self._due_runs.add(run)
        if not series.live:
            return
        run = self._run_of(series)
        pending = self._pending[run]
        if len(series.live) > self._policy.keep_last:
            pending.long_refs.add(name)
        if not self._policy.keep_rotated:
            pending.families.add(series)
        if pending:
            self._due_runs.add(run)
        else:
            del self._pending[run]

    def _run_of(self, series: Series) -> str:
        """A record may come from anywhere, so its run counts only if the ref is in it."""
        name = series.ref.name
        if series.run and is_within(name, series.run):
            with suppress(InputError):
                return Ref(self._root, series.run).name
        return name

    def _policy_of(self, run_name: str) -> Policy:
        if any(is_within(run_name, prefix) for prefix in self._keep_rotated_in):
            return self._policy._replace(keep_rotated=True)
        return self._policy

    def _surplus(self, run: RunHistory) -> list[Move]:
        policy = self._policy_of(run.name)
        pending = self._pending[run.name]
        surplus = []
        for name in list(pending.long_refs):
            progress.advance()
            with suppress(DamageError):
                series = Series(Ref(self._root, name))
                if len(series.live) <= policy.keep_last and not series.retired:
                    pending.long_refs.remove(name)
                    continue
                surplus += series.surplus(policy, run)
                surplus += series.surplus_snapshots(policy)
        if not policy.keep_rotated:
            surplus += pending.families.surplus(policy.keep_last, run)
        # The name of a job's folder may lie within a run that another watch looks after.
        if is_within(run.name, policy.prefix):
            surplus += [snapshot.move for snapshot in run.surplus(policy)]
            pending.has_old_snapshots = len(run.live) > policy.keep_last
        return list(dict.fromkeys(surplus))

    def _expire(self, run: RunHistory, moves: list[Move]) -> Expiry:
        expiry = Expiry()
        chosen = set(moves)
        # The oldest first, so that the latest version of a deleted file becomes its head.
        for snapshot in reversed(run.live):
            if snapshot.move in chosen and not self._preserve_deleted(run, snapshot, expiry):
                chosen.remove(snapshot.move)
        by_ref = defaultdict(list)
        for move in chosen:
            by_ref[move.ref].append(move)
        for name, some in by_ref.items():
            record = functools.partial(Ref(self._root, name).expire_unless_kept, some)
            expiry.expired += reserve.even_if_full(self._root, record)
        return expiry

    def _preserve_deleted(self, run: RunHistory, snapshot: Snapshot, expiry: Expiry) -> bool:
        """Returns whether the snapshot may go."""
        keep_rotated = self._policy_of(run.name).keep_rotated
        try:
            expiry.added_to |= deleted.preserve(run, snapshot, keep_rotated=keep_rotated)
        except UNREADABLE:
            # What another store's snapshot holds, and was never fetched, can't be lost here.
            return snapshot.move.store != self._root.id
        return True
