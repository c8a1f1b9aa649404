"""Sets of a ref's entries, as `expire` and `keep` records name them."""

from bisect import bisect_right

from runstow.store.history.entry import Move


class Spans:
    """A set of entries: for each store, the ranges `[low, high]` of their numbers.

    Ranges never touch. They are kept newest first, the order in which logs are read, so that
    adding one is usually an append.
    """

    def __init__(self) -> None:
        self.ranges: dict[str, list[list[int]]] = {}

    def add(self, store: str, low: int, high: int) -> None:
        """Add the entries `low` to `high`, merging them with every range that they touch."""
        ranges = self.ranges.setdefault(store, [])
        first = _first_starting_by(ranges, high + 1)
        end = first
        while end < len(ranges):
            other_low, other_high = ranges[end]
            if other_high < low - 1:
                break
            low = min(low, other_low)
            high = max(high, other_high)
            end += 1
        ranges[first:end] = [[low, high]]

    def __contains__(self, move: Move) -> bool:
        ranges = self.ranges.get(move.store)
        if not ranges:
            return False
        index = _first_starting_by(ranges, move.n)
        if index == len(ranges):
            return False
        _, high = ranges[index]
        return move.n <= high


def _first_starting_by(ranges: list[list[int]], number: int) -> int:
    """The index of the first range that starts at or below `number`."""
    # The starts are negated, because bisect needs a rising order.
    return bisect_right(ranges, -number - 1, key=_negated_start)


def _negated_start(span: list[int]) -> int:
    low, _ = span
    return -low
