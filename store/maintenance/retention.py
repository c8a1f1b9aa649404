"""Which entries of a ref `runstow gc` expires. The agent's rules are in `expiry`.

Expiry is a record in the log; gc frees the content.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from runstow.store.core import reserve
from runstow.store.history.entry import Move
from runstow.store.history.records import BadLine
from runstow.store.history.refs import Ref, Spans

# A rule picks the entries of a ref that are to expire.
Rule = Callable[[Ref], Iterable[Move]]


class _LiveEntry(NamedTuple):
    """An entry that has content and has not expired. This rule takes no tip."""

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
