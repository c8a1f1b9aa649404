"""Results go to stdout and messages to stderr. Names from disk are printed as plain text."""

import json
import os
import shutil
import signal
import sys
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, NoReturn

from runstow.store.system import progress
from runstow.store.system.text import printable, show_duration

ATTENTION = 3
_COLOURS = {"ok": 32, "repaired": 32, "running": 36, "waiting": 33, "attention": 31}


def _write(stream: Any, text: str) -> None:
    stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding) + "\n")


def say(text: str) -> None:
    _write(sys.stderr, printable(text))


def line(text: str = "") -> None:
    _write(sys.stdout, printable(text))


def json_lines(values: Iterable[Any]) -> None:
    for value in values:
        sys.stdout.write(json.dumps(value, allow_nan=False) + "\n")


def path(text: str) -> None:
    """A script gets the path's very bytes; a terminal gets nothing that it would act on."""
    if sys.stdout.isatty():
        line(text)
    else:
        sys.stdout.buffer.write(os.fsencode(text) + b"\n")


def columns() -> int:
    return max(40, shutil.get_terminal_size().columns)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF")
        for c in text
    )


def fit(text: str, width: int, keep_end: bool = False) -> str:
    if _width(text) <= width:
        return text
    text = text[-width:] if keep_end else text[:width]
    while text and _width(text) > width - 3:
        text = text[1:] if keep_end else text[:-1]
    return f"...{text}" if keep_end else f"{text}..."


def table(
    rows: Iterable[Sequence[str]], right: Sequence[int] = (), shrink: int | None = None
) -> None:
    """Aligned columns. The column `shrink` is cut to fit the screen; --json has it whole."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    if shrink is not None and cells:
        others = sum(widths) - widths[shrink] + 2 * (len(widths) - 1)
        widths[shrink] = min(widths[shrink], max(12, columns() - others))
    is_coloured = (
        sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )
    for row in cells:
        parts = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            cell = fit(cell, width, keep_end=index < len(row) - 1)
            gap = " " * (width - _width(cell))
            cell = (
                f"\x1b[{_COLOURS[cell]}m{cell}\x1b[0m" if is_coloured and cell in _COLOURS else cell
            )
            parts.append(gap + cell if index in right else cell + gap)
        _write(sys.stdout, "  ".join(parts).rstrip())


def local_time(moment: datetime | str) -> str:
    moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def ago(moment: float) -> str:
    return f"{show_duration(time.time() - moment)} ago"


def pairs(values: dict[str, Any]) -> str:
    shown = (
        (k, v if isinstance(v, str) else json.dumps(v, ensure_ascii=False))
        for k, v in values.items()
        if v is not None
    )
    return " ".join(f"{key}={value}" for key, value in shown)


@contextmanager
def progress_bar(doing: str) -> Iterator[None]:
    """A bar of the bytes written, on a terminal only."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn

    parts = (doing, BarColumn(), DownloadColumn(), TimeElapsedColumn())
    console, total = Console(stderr=True), 0
    with Progress(
        *parts, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task("", total=None)

        def expect(size_bytes: int) -> None:
            nonlocal total
            total += size_bytes
            bar.update(task, total=total)

        def advance(size_bytes: int) -> None:
            if size_bytes:
                bar.advance(task, size_bytes)

        with progress.listening(advance, expect):
            yield


def is_stuck() -> bool:
    """Whether stdout can't be flushed, about which Python would complain again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        return True
    return False


def die_of(number: int) -> NoReturn:
    """End as the signal would have, so that a shell or a scheduler sees it."""
    import resource

    is_stuck()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    os._exit(128 + number)


def finish(problems: list[str]) -> None:
    sys.stdout.flush()
    for problem in problems:
        say(f"attention: {problem}")
    if problems:
        sys.exit(ATTENTION)
