"""How long a unit has been quiet, on a clock that can't be set.

File times follow the wall clock, so they give the answer only when a unit is first seen. From
then on the agent counts for itself.
"""

from typing import NamedTuple

from runstow.store.system.clock import Clock
from runstow.watcher.recovery.liveness import Life

_MAX_UNITS = 10_000


class _Sighting(NamedTuple):
    """A unit as it was last seen."""

    fingerprint: int
    quiet_since: float  # on the monotonic clock


class QuietTimer:
    """Remembers since when each unit has looked the same."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._sightings: dict[str, _Sighting] = {}

    def seconds(self, unit: str, life: Life) -> float:
        now = self._clock.monotonic()
        by_file_times = max(0.0, self._clock.now() - life.changed_ns / 1e9)
        sighting = _Sighting(life.fingerprint, now - by_file_times)
        earlier = self._sightings.pop(unit, None)
        if earlier and earlier.fingerprint == life.fingerprint:
            sighting = earlier
        elif earlier:
            # A change never makes a unit quieter, even if the clock was set forward meanwhile.
            quiet_since = max(earlier.quiet_since, sighting.quiet_since)
            sighting = _Sighting(life.fingerprint, quiet_since)
        self._sightings[unit] = sighting
        if len(self._sightings) > _MAX_UNITS:
            del self._sightings[next(iter(self._sightings))]
        return now - sighting.quiet_since
