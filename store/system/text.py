"""Durations, sizes and names, as people type and read them."""

import os
import re

from runstow.store.errors import InputError

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]+)?"


class CalendarError(InputError):
    """A duration in months or years, which have no fixed length."""


def parse_duration(text: str) -> float:
    _refuse_months_and_years(text)
    compact = text.replace(" ", "").lower()
    term = f"({_NUMBER})(ms|[smhdw])"
    if compact != "0" and not re.fullmatch(f"(?:{term})+", compact):
        raise InputError(f"{text!r} is no duration: write it like 90s, 5m, 6h or 14d")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(term, compact))


def _refuse_months_and_years(text: str) -> None:
    terms = re.findall(rf"({_NUMBER})[.-]?([A-Za-z]+)", text.replace(" ", ""))
    units = [unit.lower() for _, unit in terms]
    for index, (number, unit) in enumerate(terms):
        # Months would come first, and not next to seconds: 1H30M and 5M30S are minutes.
        is_clock_time = {"w", "d", "h"} & {*units[:index]} or units[index + 1 :] == ["s"]
        if unit == "M" and not is_clock_time:
            raise CalendarError(
                f"{text!r} could mean months or minutes; instead of {number}M,"
                f" write {float(number) * 30:.10g}d for months or {number}m for minutes"
            )
        for pattern, name, days in (("mo|mon|mth|month", "month", 30), ("y|yr|year", "year", 365)):
            if re.fullmatch(f"(?:{pattern})s?", unit.lower()):
                raise CalendarError(
                    f"{text!r} counts in {name}s, which vary in length;"
                    f" write days instead, such as {float(number) * days:.10g}d"
                )


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]+)?) *(?:([kmgtp])(i?))?b?", text.strip().lower())
    if not match:
        raise InputError(f"{text!r} is no size: write it like 500MB, 20GB or 1TiB")
    power = "kmgtp".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def show_duration(seconds: float) -> str:
    for unit in "dhm":
        if seconds >= 2 * _SECONDS[unit]:
            return f"{seconds / _SECONDS[unit]:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def show_size(size_bytes: float) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if size_bytes >= 1000**power:
            return f"{size_bytes / 1000**power:.1f} {unit}"
    return f"{size_bytes:.0f} B"


def count(number: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("ry") else noun + "s"
    return f"{number:,} {noun if number == 1 else plural}"


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on, and bytes that are no UTF-8."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else _escaped(c) for c in text)


def _escaped(char: str) -> str:
    return f"\\x{ord(char) & 0xFF:02x}" if "\udc80" <= char <= "\udcff" else ascii(char)[1:-1]


def shell_word(text: str) -> str:
    """Quote `text` for a command that the user is told to type."""
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    if text.isprintable():
        return "'" + text.replace("'", "'\\''") + "'"
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"
