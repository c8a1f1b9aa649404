"""Results go to stdout and messages to stderr. Names from disk are printed as plain text."""

import json
import operator
import os
import signal
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, NoReturn

from runstow.store.system import progress
from runstow.store.system.text import printable

ATTENTION = 3
_GAP = "  "
_COLOURS = {
    "ok": 32,
    "repaired": 32,
    "running": 36,
    "waiting": 33,
    "not stored": 33,
    "attention": 31,
    "died": 31,
}


def _write(stream: Any, text: str) -> None:
    stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding) + "\n")


def say(text: str) -> None:
    """Print a message, to stderr."""
    _write(sys.stderr, printable(text))


def line(text: str = "") -> None:
    """Print a line of the result, to stdout."""
    _write(sys.stdout, printable(text))


def paragraph(text: str, indent: int) -> None:
    """Print an indented line. It is wrapped only on a screen: a pipe may look for its text."""
    margin = " " * indent
    if not sys.stdout.isatty():
        line(margin + text)
        return
    import textwrap

    wrapper = textwrap.TextWrapper(
        columns(), margin, margin + _GAP, break_long_words=False, break_on_hyphens=False
    )
    for part in wrapper.wrap(printable(text)):
        line(part)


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
    import shutil  # It loads three compressors, which would slow every command's start.

    return max(40, shutil.get_terminal_size().columns)


def _width(text: str) -> int:
    """How many cells of a terminal `text` takes."""
    if text.isascii():
        return len(text)
    return sum(map(_cells, text))


def _widths(column: Sequence[str]) -> Iterator[int]:
    return map(len if "".join(column).isascii() else _width, column)


def _cells(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1


def fit(text: str, width: int, *, keep_end: bool = False) -> str:
    """Cut `text` to `width` cells, with three dots where it was cut."""
    if _width(text) <= width:
        return text
    if keep_end:
        text = text[-width:]
        while text and _width(text) > width - 3:
            text = text[1:]
        return f"...{text}"
    text = text[:width]
    while text and _width(text) > width - 3:
        text = text[:-1]
    return f"{text}..."


def on_screen(column: int) -> int | None:
    """For `shrink`: a column is cut only on a screen, because a pipe may look for its text."""
    return column if sys.stdout.isatty() else None


def table(
    rows: Iterable[Sequence[str]], right: Sequence[int] = (), shrink: int | None = None
) -> None:
    """Print aligned columns. Those in `right` are flush right, and `shrink` is cut to fit."""
    by_column = [_printable(column) for column in zip(*rows, strict=True)]
    widths = [max(_widths(column)) for column in by_column]
    if shrink is not None and by_column:
        others = sum(widths) - widths[shrink] + len(_GAP) * (len(widths) - 1)
        widths[shrink] = min(widths[shrink], max(12, columns() - others))
        is_last = shrink == len(widths) - 1
        cut = (fit(cell, widths[shrink], keep_end=not is_last) for cell in by_column[shrink])
        by_column[shrink] = list(cut)
    padded = [
        _padded(column, widths[index], flush_right=index in right)
        for index, column in enumerate(by_column)
    ]
    lines = [_GAP.join(row).rstrip() for row in zip(*padded, strict=True)]
    if lines:
        _write(sys.stdout, "\n".join(lines))


def _printable(column: Sequence[str]) -> Sequence[str]:
    return column if "".join(column).isprintable() else list(map(printable, column))


def _padded(column: Sequence[str], width: int, *, flush_right: bool) -> list[str]:
    """A column's cells at one width, and in colour where they have one."""
    paddings = [" " * (width - taken) for taken in _widths(column)]
    if _has_colours():
        column = [_coloured(text) for text in column]
    if flush_right:
        return list(map(operator.add, paddings, column))
    return list(map(operator.add, column, paddings))


def _coloured(text: str) -> str:
    return f"\x1b[{_COLOURS[text]}m{text}\x1b[0m" if text in _COLOURS else text


def _has_colours() -> bool:
    is_refused = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return sys.stdout.isatty() and not is_refused


def local_time(moment: datetime | str) -> str:
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def value_text(value: Any) -> str:
    """Text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def shape(sizes: list[int]) -> str:
    return "x".join(map(str, sizes)) or "scalar"


def pairs(values: dict[str, Any]) -> str:
    """Meta as `key=value` words. Nulls are left out."""
    words = [f"{key}={value_text(value)}" for key, value in values.items() if value is not None]
    return " ".join(words)


@contextmanager
def progress_bar(doing: str) -> Iterator[None]:
    """A bar of the bytes written, on a terminal only."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn

    parts = (doing, BarColumn(), DownloadColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    total = 0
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
    """End with exit status 3 if there are problems, and name them."""
    sys.stdout.flush()
    for problem in problems:
        say(f"attention: {problem}")
    if problems:
        sys.exit(ATTENTION)
