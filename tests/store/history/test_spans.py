import random

from runstow.store.history.entry import Move
from runstow.store.history.spans import Spans


def test_spans_hold_what_was_added_in_the_fewest_ranges():
    for seed in range(100):
        chance = random.Random(seed)
        spans = Spans()
        added = set()
        for _ in range(8):
            low = chance.randrange(1, 40)
            high = low + chance.randrange(4)
            spans.add("here", low, high)
            added.update(range(low, high + 1))
        assert {n for n in range(50) if Move({"store": "here", "n": n}) in spans} == added
        assert Move({"store": "peer", "n": min(added)}) not in spans
        starts = sorted((n for n in added if n - 1 not in added), reverse=True)
        assert [low for low, _ in spans.ranges["here"]] == starts
