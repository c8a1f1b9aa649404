"""Durations, sizes and names, as people type and read them."""

import os
import re
from collections.abc import Sequence
from datetime import datetime

from runstow.store.errors import InputError

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_UNIT_SPELLINGS = {
    "ms": "ms msec msecs millisecond milliseconds",
    "s": "s sec secs second seconds",
    "m": "m min mins minute minutes",
    "h": "h hr hrs hour hours",
    "d": "d day days",
    "w": "w wk wks week weeks",
}
_UNITS = {word: unit for unit, words in _UNIT_SPELLINGS.items() for word in words.split()}
# The units of no fixed length: their spellings, their name, and about how many days they have.
_CALENDAR_UNITS = (("mo|mon|mth|month", "month", 30), ("y|yr|year", "year", 365))
_SIZE_PREFIXES = "kmgtp"
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]+)?"


class CalendarError(InputError):
    """A duration in months or years, which have no fixed length."""


def parse_duration(text: str) -> float:
    """The seconds in a text such as "90s", "1h30m" or "2 days and 6 hours"."""
    _refuse_months_and_years(text)
    compact = re.sub("(?<=[a-z])(?:,|,?and)(?=[0-9])", "", _without_spaces(text).lower())
    term = f"({_NUMBER})({'|'.join(_UNITS)})(?![a-z])"
    if compact != "0" and not re.fullmatch(f"(?:{term})+", compact):
        raise InputError(f"{text!r} is not a duration; write it like 90s, 5m, 1h30m or 14 days")
    terms = re.findall(term, compact)
    return sum(float(count) * _SECONDS[_UNITS[unit]] for count, unit in terms)


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _refuse_months_and_years(text: str) -> None:
    terms = re.findall(rf"({_NUMBER})[.-]?([A-Za-z]+)", _without_spaces(text))
    units = [_UNITS.get(unit.lower()) for _, unit in terms]
    for index, (number, unit) in enumerate(terms):
        # Months would come first, and not next to seconds: 1H30M and 5M30S are minutes.
        follows_larger_unit = not {"w", "d", "h"}.isdisjoint(units[:index])
        precedes_seconds = units[index + 1 :] == ["s"]
        if unit == "M" and not (follows_larger_unit or precedes_seconds):
            raise CalendarError(
                f"{text!r} could mean months or minutes; instead of {number}M,"
                f" write {float(number) * 30:.10g}d for months or {number}m for minutes"
            )
        for pattern, name, days in _CALENDAR_UNITS:
            if re.fullmatch(f"(?:{pattern})s?", unit.lower()):
                raise CalendarError(
                    f"{text!r} counts in {name}s, which vary in length;"
                    f" write days instead, such as {float(number) * days:.10g}d"
                )


def parse_size(text: str) -> int:
    """The bytes in a text such as "500MB", or "1TiB" for powers of 1024."""
    number = r"(?P<number>[0-9]{1,19}(?:\.[0-9]+)?)"
    unit = f"(?:(?P<prefix>[{_SIZE_PREFIXES}])(?P<binary>i?))?b?"
    match = re.fullmatch(f"{number} *{unit}", text.strip().lower())
    if not match:
        raise InputError(f"{text!r} is not a size; write it like 500MB, 20GB or 1TiB")
    multiplier = 1
    if match["prefix"]:
        base = 1024 if match["binary"] else 1000
        multiplier = base ** (_SIZE_PREFIXES.index(match["prefix"]) + 1)
    return int(float(match["number"]) * multiplier)


def show_duration(seconds: float) -> str:
    """A duration, rounded to the largest unit that it holds twice."""
    for unit in "dhm":
        if seconds >= 2 * _SECONDS[unit]:
            return f"{seconds / _SECONDS[unit]:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def show_size(size_bytes: float) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if size_bytes >= 1000**power:
            return f"{size_bytes / 1000**power:.1f} {unit}"
    return f"{size_bytes:.0f} B"


def show_time(moment: datetime | str) -> str:
    """A time, perhaps as records write it, in the local zone."""
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def count(number: int, noun: str) -> str:
    """A number with its noun, such as "1 file" or "1,200 entries"."""
    plural = noun[:-1] + "ies" if noun.endswith("ry") else noun + "s"
    return f"{number:,} {noun if number == 1 else plural}"


def some_of(names: Sequence[str], limit: int = 3) -> str:
    """The first few of many names, such as "a, b, c and 12 more"."""
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit:,} more"
    return text


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on, and bytes that are not UTF-8."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _escaped(c) for c in text)


def _escaped(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # It stands for a byte of a file name that is not UTF-8.
        return f"\\x{ord(char) & 0xFF:02x}"
    return char.encode("unicode_escape").decode()


def shell_word(text: str) -> str:
    """Quote `text` for a command that the user is told to type."""
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    if text.isprintable():
        return "'" + text.replace("'", "'\\''") + "'"
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"
