"""Which entries of a ref may go. Expiry is a record in the log; gc frees the content."""

import time
from collections.abc import Callable, Iterable, Iterator

from runstow.store.core import reserve
from runstow.store.history.entry import Move
from runstow.store.history.records import BadLine
from runstow.store.history.refs import Ref, Spans

Rule = Callable[[Ref], Iterable[Move]]


def _live(ref: Ref) -> Iterator[tuple[Move, bool]]:
    """Unexpired entries with content, newest first, and whether each may ever expire."""
    tips = None
    for item in ref.standing():
        if isinstance(item, BadLine):
            raise ref.damage(item)
        if item.hash and not item.expired:
            tips = ref.tips(despite_damage=True) if tips is None else tips
            yield item, item not in tips


def by_hand(keep_last: int | None, keep_within: float | None, grace_seconds: float) -> Rule:
    """An entry stays if either limit keeps it. A removed ref goes after the grace period."""

    def rule(ref: Ref) -> Iterator[Move]:
        now, tips = time.time(), ref.tips(despite_damage=True)
        is_removed = all(not tip.hash for tip in tips)
        is_gone = is_removed and all(now - tip.time.timestamp() >= grace_seconds for tip in tips)
        is_limited = not is_removed and not ref.is_pin and (keep_last, keep_within) != (None, None)
        for index, (move, may_expire) in enumerate(_live(ref) if is_gone or is_limited else ()):
            is_recent = keep_within is not None and now - move.time.timestamp() <= keep_within
            # What was put after the look at the tips is not part of the removed history.
            is_before = move.record["time"] <= tips[0].record["time"]
            if (
                may_expire
                and is_before
                and (is_gone or not (index < (keep_last or 0) or is_recent))
            ):
                yield move

    return rule


def by_agent(keep_last: int) -> Rule:
    """Only the agent's own entries, and none that a person has put or tagged since."""

    def rule(ref: Ref) -> Iterator[Move]:
        own = (pair for pair in _live(ref) if pair[0].op == "agent")
        for index, (move, may_expire) in enumerate(own):
            if may_expire and index >= keep_last and not move.kept:
                yield move

    return rule


def spans_of(moves: Iterable[Move]) -> tuple[Spans, int]:
    spans, number = Spans(), 0
    for move in moves:
        spans.add(move.store, move.n, move.n)
        number += 1
    return spans, number


def expire(ref: Ref, moves: Iterable[Move]) -> int:
    spans, number = spans_of(moves)
    if number:
        reserve.even_if_full(ref.root, lambda: ref.expire(spans))
    return number
