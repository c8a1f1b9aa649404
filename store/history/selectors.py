"""Selectors: the `@{…}` that picks one entry of a ref by its place, its meta or its time."""

import re
from collections.abc import Callable

from runstow.store.errors import InputError, NotFoundError
from runstow.store.history import meta, times
from runstow.store.history.elsewhere import Elsewhere
from runstow.store.history.entry import Move
from runstow.store.history.records import BadLine
from runstow.store.history.refs import Ref
from runstow.store.system.clock import Clock
from runstow.store.system.text import shell_word

# It is given how many moves an entry lies behind the head, and the entry.
_Test = Callable[[int, Move], bool]
_BY_METRIC = re.compile("(?P<end>min|max):(?P<key>[^=]+)")


def select(ref: Ref, selector: str, remote: Elsewhere | None = None) -> Move:
    """The entry that `selector` picks, which is the text between the braces."""
    by_metric = _BY_METRIC.fullmatch(selector)
    if not by_metric and selector != "best":
        return _newest_that_fits(ref, selector)
    from runstow.store.history.ranking import Ranking

    ranking = Ranking(ref, remote)
    if by_metric:
        return ranking.extreme(by_metric["key"], highest=by_metric["end"] == "max")
    return ranking.best()


def _newest_that_fits(ref: Ref, selector: str) -> Move:
    if selector == "0":
        # This raises if the head is lost. The entry before it must not count as the newest.
        ref.tips()
    is_wanted = _parse(selector, ref.root.clock)
    for index, item in enumerate(ref.standing()):
        if isinstance(item, BadLine):
            raise ref.damage(item)
        if is_wanted(index, item):
            return item
    raise NotFoundError(
        f"{ref.name} has no entry @{{{selector}}}; see `runstow log {shell_word(ref.name)}`"
    )


def _parse(selector: str, clock: Clock) -> _Test:
    if re.fullmatch("[0-9]{1,18}", selector):
        wanted_index = int(selector)
        return lambda index, _move: index == wanted_index
    if "=" in selector:
        key, _, text = selector.partition("=")
        return _meta_test(key, text)
    try:
        latest = times.parse_time(selector, clock)
    except times.NotATimeError:
        raise InputError(
            f"@{{{selector}}} is not a selector; write it like @{{2}}, @{{step=1200}}, @{{3h ago}}"
            ", @{2026-01-05 14:00}, @{best} or @{min:eval_loss}"
        ) from None
    return lambda _index, move: bool(move.record["time"] <= latest)


def _meta_test(key: str, text: str) -> _Test:
    """A test for `key=text`. The text matches as itself, and as the JSON that it may be."""
    parsed = meta.parse_value(text)

    def has_value(_index: int, move: Move) -> bool:
        values = move.record["meta"]
        return key in values and (_is_equal(values[key], parsed) or values[key] == text)

    return has_value


def _is_equal(one: object, other: object) -> bool:
    """Equality as in JSON, where true is not 1."""
    return one == other and isinstance(one, bool) == isinstance(other, bool)
