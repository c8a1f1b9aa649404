"""When each directory is to be listed next, kept so that a step need not go through them all."""

import heapq
import math

_SPARE_ITEMS = 100


class Agenda:
    """Paths, each with one time."""

    def __init__(self) -> None:
        self._times: dict[str, float] = {}
        # It also has the times that were replaced, until they come to the top.
        self._heap: list[tuple[float, str]] = []

    def put(self, path: str, time: float) -> None:
        """Set or replace a path's time. Infinity takes it off the agenda."""
        if time == math.inf:
            self._times.pop(path, None)
        elif time != self._times.get(path):
            self._times[path] = time
            heapq.heappush(self._heap, (time, path))
        if len(self._heap) > 2 * len(self._times) + _SPARE_ITEMS:
            self._heap = sorted((time, path) for path, time in self._times.items())

    def earliest(self) -> float:
        """The first time, or infinity."""
        while self._heap:
            time, path = self._heap[0]
            if self._times.get(path) == time:
                return time
            heapq.heappop(self._heap)
        return math.inf

    def take_due(self, now: float) -> list[str]:
        """Remove and return the paths whose time has come, the earliest first."""
        paths = []
        while self.earliest() <= now:
            _, path = heapq.heappop(self._heap)
            del self._times[path]
            paths.append(path)
        return paths
