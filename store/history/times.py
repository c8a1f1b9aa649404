"""Times as people type them, in a selector or after `--at`."""

import re
from datetime import UTC, datetime, timedelta

from runstow.store.errors import InputError
from runstow.store.history import records
from runstow.store.system.clock import Clock
from runstow.store.system.text import CalendarError, parse_duration


class NotATimeError(InputError):
    """A text that looks like no time at all. A time with a fault gets a plain `InputError`."""


def parse_time(text: str, clock: Clock) -> str:
    """The latest time that an entry may have, written as records write it."""
    try:
        if text.endswith("ago"):
            seconds = parse_duration(text.removesuffix("ago").strip())
            moment = datetime.fromtimestamp(clock.now(), UTC) - timedelta(seconds=seconds)
        else:
            moment = datetime.fromisoformat(text)
            # `log` shows whole seconds, so a time without a fraction covers all of its second.
            if re.search(r"\d:\d\d:\d\d(?![.,\d])", text):
                moment += timedelta(microseconds=999_999)
        return records.stamp(moment)
    except CalendarError:
        raise
    except (ValueError, OverflowError, OSError):
        raise NotATimeError(
            f"{text!r} is not a time; write it like '3h ago' or '2026-01-05 14:00'"
        ) from None
