"""The agenda gives what a search through all times would."""

import math
import random

from runstow.watcher.agent.agenda import Agenda


def test_it_agrees_with_a_plain_dictionary_and_stays_small():
    generator = random.Random(0)
    agenda = Agenda()
    times = {}
    for now in range(5000):
        path = f"run_{generator.randrange(20)}"
        times[path] = now + generator.choice([0, 1, 7, 99_999, math.inf])
        agenda.put(path, times[path])
        assert agenda.earliest() == min(times.values())
        if generator.random() < 0.3:
            due = sorted((time, path) for path, time in times.items() if time <= now)
            assert agenda.take_due(now) == [path for _, path in due]
            times |= {path: math.inf for _, path in due}
        assert len(agenda._heap) <= 200
