"""The time. Code is handed a clock, so that a test can set it."""

import time


class Clock:
    """The system's two clocks, in seconds."""

    def now(self) -> float:
        """Since 1970. It can be set, so it dates things and compares with file times."""
        return time.time()

    def monotonic(self) -> float:
        """Since some fixed moment. It can't be set, so it times waits."""
        return time.monotonic()


SYSTEM_CLOCK = Clock()
