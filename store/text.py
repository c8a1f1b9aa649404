"""Durations, sizes and names, as people type and read them."""

import os
import re

from runstow.store.errors import InputError

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def parse_duration(text: str) -> float:
    compact = text.replace(" ", "").lower()
    term = r"([0-9]{1,12}(?:\.[0-9]+)?)(ms|[smhdw])"
    if compact != "0" and not re.fullmatch(f"(?:{term})+", compact):
        raise InputError(f"{text!r} is no duration: write it like 90s, 5m, 6h or 14d")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(term, compact))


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
