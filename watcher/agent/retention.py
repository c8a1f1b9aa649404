"""Retention as an agent or `run` applies it, and what it says in the journal.

The store has the rules, and `maintenance` decides when each method is called.
"""

import logging
from collections import Counter
from collections.abc import Callable

from runstow.store.pushing import Pushed
from runstow.store.repository import Cache, Move, Repository
from runstow.store.system.text import count, show_size
from runstow.store.upkeep import Expiry, Policy, Trimmed, Upkeep
from runstow.watcher.recovery import margin
from runstow.watcher.settings import Config

log = logging.getLogger("runstow")

_HOUR_SECONDS = 3600
_LEAST_LOGGED_BYTES = 1 << 20
_MAX_NAMED_REFS = 5


class PushGate:
    """With a remote, an entry waits for its push, because it may be the only copy."""

    def __init__(self, has_remote: Callable[[], bool]) -> None:
        self._has_remote = has_remote
        # A push that has just ended serves one turn only, since a remote can be lost.
        self.pushed: Pushed | None = None
        self.is_waiting = False
        # The refs of the entries that it has held back. A push must be asked to confirm them.
        self.held_refs: set[str] = set()

    def __call__(self, moves: list[Move]) -> list[Move]:
        if not moves or not self._has_remote():
            return moves
        allowed = []
        for move in moves:
            if self.pushed and self.pushed.covers(move):
                allowed.append(move)
            else:
                self.held_refs.add(move.ref)
        return allowed


class Retention:
    """The retention of one configuration's watches. One thread uses it."""

    def __init__(
        self, repository: Repository, config: Config, has_remote: Callable[[], bool]
    ) -> None:
        self._repository = repository
        self._config = config
        self._upkeep = Upkeep(repository)
        self._policies = [
            Policy(watch.name, watch.keep_last, watch.keep_daily, watch.keep_rotated)
            for watch in config.watches
        ]
        self._expirers = [self._upkeep.expirer(policy) for policy in self._policies]
        self.expiry_gate = PushGate(has_remote)
        self.room_gate = PushGate(has_remote)
        self.size_problem = ""
        self.has_added_entries = False

        self._changed_refs: set[str] = set()
        self._full_turn_due = repository.clock.monotonic() + _HOUR_SECONDS
        self._has_noted_policies = False
        # How many entries have expired since the last gc, which `run` may have had to stop.
        self._uncollected: Cache[int] = repository.cache("uncollected")
        self._is_gc_due = False
        self._shortages: set[int] = set()
        # What could not be made room for. It is not tried again until something has changed.
        self._in_vain: set[int] = set()

    def note_stored(self, refs: set[str]) -> None:
        self._changed_refs |= refs
        self._in_vain.clear()

    def forget_pushes(self) -> None:
        """The remote has changed, so what it had and what waited for it no longer count."""
        self.expiry_gate.pushed = None
        self.room_gate.pushed = None
        self._in_vain.clear()

    def expire(self) -> None:
        """Apply each watch's settings. Once an hour, also to the runs that have not changed."""
        if not self._has_noted_policies:
            for policy in self._policies:
                self._upkeep.note_policy(policy)
            self._has_noted_policies = True
        now = self._repository.clock.monotonic()
        is_full_turn = now >= self._full_turn_due
        total = Expiry()
        self.expiry_gate.held_refs.clear()
        try:
            for expirer in self._expirers:
                total.add(expirer.turn(self._changed_refs, self.expiry_gate, all_runs=is_full_turn))
        finally:
            self.expiry_gate.pushed = None
            if total.expired:
                self._is_gc_due = True
                self._uncollected.write(len(total.expired) + (self._uncollected.read() or 0))
        self.expiry_gate.is_waiting = total.is_waiting
        self._changed_refs = set()
        self._note_added(total)
        if is_full_turn:
            self._full_turn_due = now + _HOUR_SECONDS
            self._in_vain.clear()
            self._is_gc_due = True  # It takes what has left its grace period.

    def _note_added(self, expiry: Expiry) -> None:
        """Such an entry may push an older one of its ref out, so that ref has changed too."""
        if expiry.added_to:
            self.has_added_entries = True
            self._changed_refs |= expiry.added_to

    def collect(self) -> None:
        """Free what has expired, and apply `max_store_size`."""
        expired = self._uncollected.read() or 0
        if expired or self._is_gc_due:
            freed_bytes = self._upkeep.collect()
            self._is_gc_due = False
            self._uncollected.remove()
            if freed_bytes >= _LEAST_LOGGED_BYTES:
                log.info(
                    "expired %s, and freed %s", count(expired, "entry"), show_size(freed_bytes)
                )
        if self._config.max_store_size is not None:
            self._keep_within(self._config.max_store_size)

    def _keep_within(self, limit_bytes: int) -> None:
        trimmed = self._upkeep.keep_within(limit_bytes)
        limit = f"max_store_size ({show_size(limit_bytes)})"
        self._say_what_went(trimmed, f"to stay within {limit}")
        if trimmed.fits:
            self.size_problem = ""
        elif not self.size_problem:
            self.size_problem = (
                f"the store is over {limit}, and retention protects all that is left; see"
                " `runstow du`, and remove some with `runstow rm`"
            )
            log.warning("%s", self.size_problem)

    def needs_room(self) -> bool:
        """Whether the disk is under its margin, or storing was refused for that. It is quick."""
        self._shortages.update(margin.take_shortages(self._repository))
        if self._upkeep.free_bytes() < self._margin_bytes():
            self._shortages.add(0)
        if self.room_gate.pushed:
            self._shortages |= self._in_vain
            self._in_vain.clear()
        self._shortages -= self._in_vain
        return bool(self._shortages)

    def make_room(self) -> bool:
        """Give back the oldest entries until the margin is free. Returns whether it freed any."""
        margin_bytes = self._margin_bytes()
        wanted = sorted(self._shortages)
        self.room_gate.held_refs.clear()
        try:
            trimmed = self._upkeep.make_room(
                self._policies, self.room_gate, margin_bytes=margin_bytes, wanted_bytes=wanted
            )
        finally:
            self.room_gate.pushed = None
        room_bytes = self._upkeep.free_bytes() - margin_bytes
        lacking = {size for size in wanted if size > room_bytes}
        self._in_vain |= lacking
        self._shortages = set()
        self.room_gate.is_waiting = bool(lacking) and trimmed.expiry.is_waiting
        self._say_what_went(trimmed, f"to leave the disk its margin of {show_size(margin_bytes)}")
        return trimmed.bytes_freed > 0

    def _margin_bytes(self) -> int:
        return margin.margin_bytes(self._repository, self._config.min_free)

    def _say_what_went(self, trimmed: Trimmed, purpose: str) -> None:
        self._note_added(trimmed.expiry)
        expired = trimmed.expiry.expired
        freed = show_size(trimmed.bytes_freed)
        if expired:
            entries = count(len(expired), "entry")
            log.info("gave back %s and freed %s, %s: %s", entries, freed, purpose, _name(expired))
        elif trimmed.bytes_freed >= _LEAST_LOGGED_BYTES:
            log.info("freed %s that no entry needed, %s", freed, purpose)


def _name(moves: list[Move]) -> str:
    """For example, "runs/gpt (2), runs/gpt/epoch_3.pt, and 4 more refs"."""
    numbers = Counter(move.ref for move in moves)
    largest_first = sorted(moves, key=lambda move: (-(move.size or 0), move.ref))
    refs = list(dict.fromkeys(move.ref for move in largest_first))
    named = [f"{ref} ({numbers[ref]})" if numbers[ref] > 1 else ref for ref in refs]
    if len(named) > _MAX_NAMED_REFS:
        named[_MAX_NAMED_REFS:] = [f"and {count(len(named) - _MAX_NAMED_REFS, 'more ref')}"]
    return ", ".join(named)
