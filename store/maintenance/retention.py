"""Which entries of a ref may go. Expiry is a record in the log; gc frees the content."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from runstow.store.core import reserve
from runstow.store.core.root import Root
from runstow.store.errors import DamageError
from runstow.store.history import refs
from runstow.store.history.entry import Move
from runstow.store.history.records import BadLine
from runstow.store.history.refs import Ref, Spans
from runstow.store.system.paths import is_within

# A rule picks the entries of a ref that are to expire.
Rule = Callable[[Ref], Iterable[Move]]
# Given the entries that a rule has picked, a gate returns those that need not wait any longer.
Gate = Callable[[list[Move]], list[Move]]


class Expiry(NamedTuple):
    """How many entries have expired, and the refs that have entries which the gate held back."""

    entries: int
    waiting_refs: set[str]


class _LiveEntry(NamedTuple):
    """An entry that has content and has not expired. A tip never expires."""

    move: Move
    is_tip: bool


def _live_entries(ref: Ref) -> Iterator[_LiveEntry]:
    """The ref's live entries, newest first."""
    tips = None
    for item in ref.standing():
        if isinstance(item, BadLine):
            raise ref.damage(item)
        if not item.hash or item.expired:
            continue
        if tips is None:
            tips = ref.tips(despite_damage=True)
        yield _LiveEntry(item, is_tip=item in tips)


def by_hand(keep_last: int | None, keep_within: float | None, grace_seconds: float) -> Rule:
    """The rule of `runstow gc`.

    An entry stays if either limit keeps it. A removed ref goes after the grace period.
    """
    has_limit = keep_last is not None or keep_within is not None

    def is_kept(position: int, age_seconds: float) -> bool:
        if keep_last is not None and position < keep_last:
            return True
        return keep_within is not None and age_seconds <= keep_within

    def rule(ref: Ref) -> Iterator[Move]:
        now = ref.root.clock.now()
        tips = ref.tips(despite_damage=True)
        is_removed = not any(tip.hash for tip in tips)
        if is_removed:
            if any(now - tip.time.timestamp() < grace_seconds for tip in tips):
                return
        elif ref.is_pin or not has_limit:
            return
        for position, (move, is_tip) in enumerate(_live_entries(ref)):
            # What was put after the look at the tips is not part of the history that is judged.
            if is_tip or move.record["time"] > tips[0].record["time"]:
                continue
            if is_removed or not is_kept(position, now - move.time.timestamp()):
                yield move

    return rule


def by_agent(keep_last: int) -> Rule:
    """The agent's rule: only its own entries, and none that a person has put or tagged since."""

    def rule(ref: Ref) -> Iterator[Move]:
        own = (entry for entry in _live_entries(ref) if entry.move.op == "agent")
        for position, (move, is_tip) in enumerate(own):
            if position >= keep_last and not is_tip and not move.kept:
                yield move

    return rule


def spans_of(moves: Iterable[Move]) -> tuple[Spans, int]:
    """The entries in the form that an expiry record has, and how many they are."""
    spans = Spans()
    number = 0
    for move in moves:
        spans.add(move.store, move.n, move.n)
        number += 1
    return spans, number


def expire_spans(ref: Ref, spans: Spans) -> None:
    """Record an expiry. It works on a full disk too, since that is when it is needed most."""
    reserve.even_if_full(ref.root, lambda: ref.expire(spans))


def expire(ref: Ref, moves: Iterable[Move]) -> int:
    """Expire these entries, and return how many they were."""
    spans, number = spans_of(moves)
    if number:
        expire_spans(ref, spans)
    return number


def expire_agent_entries(
    root: Root, prefix: str, keep_last: int, only_refs: set[str] | None, gate: Gate
) -> Expiry:
    """Apply the agent's rule at or below `prefix`: to `only_refs`, or with None to every ref."""
    if only_refs is None:
        candidates = refs.each(root, prefix)
    else:
        candidates = (Ref(root, name) for name in only_refs)
    rule = by_agent(keep_last)
    expired = 0
    waiting_refs = set()
    for ref in candidates:
        if not is_within(ref.name, prefix):
            continue
        # The next gc says which log is damaged.
        with suppress(DamageError):
            old = list(rule(ref))
            allowed = gate(old)
            expired += expire(ref, allowed)
            if allowed != old:
                waiting_refs.add(ref.name)
    return Expiry(expired, waiting_refs)


def expire_oldest(root: Root, size_bytes: int) -> int:
    """Expire the agent's oldest entries, in any ref, until their sizes add up to `size_bytes`.

    Returns how many have expired. The agent's newest entry in each ref stays.
    """
    rule = by_agent(keep_last=1)
    candidates = [(move, ref) for ref in refs.each(root) for move in rule(ref)]
    candidates.sort(key=lambda candidate: candidate[0].time)
    expired = 0
    for move, ref in candidates:
        if size_bytes <= 0:
            break
        expired += expire(ref, [move])
        size_bytes -= move.size or 0
    return expired
