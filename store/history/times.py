"""Times as people type them, in a selector or after `--at`.

Each form has one meaning. General date parsers guess instead: which of 01/02 is the month, and
that an unknown zone is the local one.
"""

import re
import time as system_time
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo

from runstow.store.errors import InputError
from runstow.store.history import records
from runstow.store.system.clock import Clock
from runstow.store.system.text import CalendarError, parse_duration

_ALIASES = {"now": "0s ago", "today": "0s ago", "yesterday": "1d ago"}
_DAYS_BACK = {"": 0, "today": 0, "yesterday": 1}
_DAY_FORMATS = ("%Y %m %d", "%b %d %Y", "%B %d %Y", "%d %b %Y", "%d %B %Y")
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_OFFSET = r"(?:UTC|GMT)?(?P<sign>[+-])(?P<hours>[0-9]{1,2})(?::?(?P<minutes>[0-5][0-9]))?"
_CLOCK = r"""
    (?:(?<=[0-9])T|(?<![\w:.+-]))
    (?P<hour>[0-9]{1,2}) (?=:|\ ?[ap]\.?m)
    (?: :(?P<minute>[0-9]{2}) (?: :(?P<second>[0-9]{2}) (?:\.(?P<fraction>[0-9]{1,9}))? )? )?
    (?: \ ?(?P<half>[ap])\.?m\b\.? )?
    (?![0-9:])
"""
# UTC or an offset, a name such as Europe/Berlin, or an abbreviation, which is in capitals.
_ZONE = r"""
    (?<![A-Za-z])
    (?: (?i:UTC|GMT)(?:[+-][0-9:]+)? | (?:\+|(?<=\ )-)[0-9]{2}:?[0-9]{2}
      | [A-Z][A-Za-z]+/[A-Za-z][\w/+-]* | [A-Z]{1,4}T )
    (?![\w/])
"""
# A word, a weekday and two months that, in capitals, look like a zone's abbreviation.
_NOT_ZONES = ("AT", "SAT", "SEPT", "OCT")
# The dots in git's "1.hour.30.minutes.", but not the one in "1.5h".
_DOT_BETWEEN_WORDS = r"(?<=[A-Za-z])\.(?=[0-9]+\.?[A-Za-z]{2}|$)|\.(?=[A-Za-z])"
_LEAP_YEAR = "2000"  # It has every day that any year has.
# `fromisoformat` reads the offset in 2026-01-05+01:00 as a time of day, and 14.30 as 14:00:00.30.
_MISREAD_AS_ISO = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:\+|.[0-9]{2}(?::[0-9]{2})?[.,])"


class NotATimeError(InputError):
    """A text that looks like no time at all. A time with a fault gets a plain `InputError`."""


class _FaultError(Exception):
    """What is wrong with a time."""


def parse_time(text: str, clock: Clock) -> str:
    """The latest time that an entry may have, written as records write it."""
    now = datetime.fromtimestamp(clock.now(), UTC)
    try:
        return records.stamp(_moment_of(text, now))
    except CalendarError:
        raise
    except _FaultError as fault:
        raise InputError(f"{text!r} is not a time: {fault}") from None
    except (ValueError, OverflowError, OSError):
        raise NotATimeError(
            f"{text!r} is not a time; write it like '3h ago', 'yesterday' or '2026-01-05 14:00'"
        ) from None


def _moment_of(text: str, now: datetime) -> datetime:
    if not re.match(_MISREAD_AS_ISO, text):
        with suppress(ValueError):
            return _from_iso(text)
    text = " ".join(text.split())
    # A span back from now is the same in every zone.
    words = re.sub(r"(?i) (UTC|GMT)$", "", text)
    words = _ALIASES.get(words.lower(), words)
    words = re.sub(r"(?i)^last ([a-z]+)$", r"1 \1 ago", words)
    if words.lower().endswith("ago"):
        return now - _span_of(words[: -len("ago")])
    return _on_the_calendar(text, now)


def _from_iso(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    # `log` shows whole seconds, so a time without a fraction covers all of its second.
    if re.search(r"\d:\d\d:\d\d(?![.,\d])", text):
        moment += timedelta(microseconds=999_999)
    return moment


def _span_of(text: str) -> timedelta:
    """A duration, also as "an hour" and as git's "2.days."."""
    spaced = re.sub(_DOT_BETWEEN_WORDS, " ", text)
    with_number = re.sub(r"(?i)^an? ", "1", spaced)
    return timedelta(seconds=parse_duration(with_number.strip()))


def _on_the_calendar(text: str, now: datetime) -> datetime:
    """A day, a time of day and a zone, of which the zone and one of the others may be missing."""
    text = re.sub(r"(?i)\bnoon\b", "12:00", text)
    on_clock = time()
    zone_names = []
    found = re.search(_CLOCK, text, re.VERBOSE | re.IGNORECASE)
    if found:
        on_clock = _time_of_day(found)
        after = text[found.end() :]
        # Only here is "-05" an offset, and not a part of the day.
        attached = re.match(r" ?([+-][0-9:]+|[Zz]\b)", after)
        if attached:
            zone_names.append(attached[1])
            after = after[attached.end() :]
        text = f"{text[: found.start()]} {after}"
    for name in re.findall(_ZONE, text, re.VERBOSE):
        if name not in _NOT_ZONES:
            zone_names.append(name)
            text = text.replace(name, " ", 1)
    if len(zone_names) > 1:
        raise _FaultError("it has two zones")
    zone_name = "".join(zone_names)
    zone = _zone_of(zone_name)

    words = [word for word in re.split("[ ,]", text.lower()) if word not in ("", "at")]
    day_text = " ".join(words)
    if found and day_text in _DAYS_BACK:
        day = now.astimezone(zone).date() - timedelta(days=_DAYS_BACK[day_text])
    else:
        day = _day_of(words)
    moment = datetime.combine(day, on_clock, zone)
    if zone is None and zone_name:
        moment = _in_local_zone(moment, zone_name)
    if not day_text and moment.astimezone(UTC).replace(microsecond=0) > now:
        raise _FaultError("today, that is still to come; put yesterday or a date before it")
    return moment


def _time_of_day(found: re.Match[str]) -> time:
    hour = int(found["hour"])
    if found["half"]:
        if not 1 <= hour <= 12:
            raise _FaultError("an hour with am or pm is from 1 to 12")
        hour = hour % 12 + (12 if found["half"].lower() == "p" else 0)
    microsecond = 999_999 if found["second"] else 0
    if found["fraction"]:
        microsecond = int(found["fraction"].ljust(6, "0")[:6])
    try:
        return time(hour, int(found["minute"] or 0), int(found["second"] or 0), microsecond)
    except ValueError:
        raise _FaultError("no day has that time") from None


def _day_of(words: list[str]) -> date:
    """A date that starts with its year or names its month, perhaps after its weekday."""
    if 1 < len(words) <= 4 and len(words[0]) >= 3:
        for number, weekday in enumerate(_WEEKDAYS):
            if weekday.startswith(words[0]):
                day = _day_of(words[1:])
                if day.weekday() != number:
                    raise _FaultError(f"{day} is a {_WEEKDAYS[day.weekday()].title()}")
                return day
    text = re.sub(r"(?<=[0-9])(?:st|nd|rd|th)\b|(?<=\bsep)t\b", "", " ".join(words))
    fields = " ".join(re.split("[ ./-]+", text))
    for layout in _DAY_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(fields, layout).date()
    if re.fullmatch("[0-9]{1,2} [0-9]{1,2}( [0-9]{1,4})?", fields):
        raise _FaultError("day and month could be in either order; write it like 2026-01-05")
    if re.fullmatch("[0-9]{4} [0-9]{1,2} [0-9]{1,2}", fields):
        raise _FaultError("there is no such day; the order is year, month, day")
    if re.fullmatch("[a-z]{3,9} [0-9]{1,2}|[0-9]{1,2} [a-z]{3,9}", fields):
        with suppress(ValueError):
            _day_of([fields, _LEAP_YEAR])
            raise _FaultError("it needs its year")
    raise ValueError(text)


def _zone_of(name: str) -> tzinfo | None:
    """None stands for the local zone."""
    if name.upper() in ("UTC", "GMT", "Z"):
        return UTC
    offset = re.fullmatch(_OFFSET, name.upper())
    if offset:
        distance = timedelta(hours=int(offset["hours"]), minutes=int(offset["minutes"] or 0))
        return timezone(-distance if offset["sign"] == "-" else distance)
    if not name or name in system_time.tzname:
        return None
    if "/" in name:
        import zoneinfo

        with suppress(zoneinfo.ZoneInfoNotFoundError):
            return zoneinfo.ZoneInfo(name)
    raise _FaultError(f"the zone {name} is not known here; write UTC, +01:00 or Europe/Berlin")


def _in_local_zone(moment: datetime, abbreviation: str) -> datetime:
    """In the hour that the clocks repeat, the abbreviation tells which one is meant."""
    for fold in (0, 1):
        local = moment.replace(fold=fold).astimezone()
        if local.tzname() == abbreviation:
            return local
    raise _FaultError(f"the local zone was {local.tzname()} then, not {abbreviation}")
