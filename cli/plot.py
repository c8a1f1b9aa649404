"""`log --plot`: a value over steps, drawn with characters."""

import itertools
import sys
from collections.abc import Iterable
from typing import NamedTuple

from runstow.cli import output
from runstow.store import Entry, NotFoundError
from runstow.store.repository import metrics
from runstow.store.system.text import count

_HEIGHT = 12


class Point(NamedTuple):
    """A finite value, and the step that it is of."""

    step: int
    value: float


def show(name: str, history: Iterable[Entry], key: str) -> None:
    """Print the chart of a ref's entries since its last `rm`, and what its extremes are."""
    entries = list(itertools.takewhile(lambda entry: entry.hash, history))
    entries.reverse()
    # A tag repeats the meta of an earlier entry.
    entries = [entry for entry in entries if entry.op != "tag"] or entries
    with_key = [entry for entry in entries if key in entry.meta]
    has_steps = all(metrics.step_of(entry) is not None for entry in with_key)
    points = []
    for number, entry in enumerate(with_key, start=1):
        value = metrics.value_of(entry, key)
        if value is not None and abs(value) <= sys.float_info.max:
            step = metrics.step_of(entry) if has_steps else number
            points.append(Point(step or 0, float(value)))
    if not points:
        raise NotFoundError(f"{name} has no finite number for {key!r}{metrics.keys_hint(entries)}")

    for line in _chart(points, output.columns()):
        output.line(line)
    unit = "step" if has_steps else "entry"
    lowest = min(points, key=lambda point: point.value)
    highest = max(points, key=lambda point: point.value)
    output.line(
        f"{key}: min {lowest.value:.6g} at {unit} {lowest.step},"
        f" max {highest.value:.6g} at {unit} {highest.step}"
    )
    if len(points) < len(with_key):
        output.line(
            f"not drawn: {count(len(with_key) - len(points), 'entry')} with no finite number"
        )


def _chart(points: list[Point], columns: int) -> list[str]:
    """The rows of a chart, with values at its left and steps below it."""
    points = sorted(points, key=lambda point: point.step)
    low = min(point.value for point in points)
    high = max(point.value for point in points)
    height = _HEIGHT if low < high else 1
    labels = {height - 1: f"{low:.6g}", 0: f"{high:.6g}"}
    margin = max(map(len, labels.values()))
    width = columns - margin - 3
    first, last = points[0].step, points[-1].step

    cells = []
    for point in points:
        row = round((1 - _share(point.value, low, high)) * (height - 1))
        cells.append((row, round(_share(point.step, first, last) * (width - 1))))
    grid = [[" "] * width for _ in range(height)]
    for (row, column), (next_row, next_column) in itertools.pairwise(cells):
        for between in range(column + 1, next_column):
            share = _share(between, column, next_column)
            grid[round(row + share * (next_row - row))][between] = "."
    for row, column in cells:
        grid[row][column] = "*"

    chart = [f"{labels.get(row, ''):>{margin}} |{''.join(grid[row])}" for row in range(height)]
    steps = str(first)
    if first != last:
        steps += " " + str(last).rjust(width - len(steps) - 1)
    chart += [f"{'':{margin}} +{'-' * width}", f"{'':{margin}}  {steps}"]
    return [line.rstrip() for line in chart]


def _share(value: float, low: float, high: float) -> float:
    """Where a value lies between two others, from 0 to 1. Halving keeps their distance finite."""
    span = high / 2 - low / 2
    return (value / 2 - low / 2) / span if span else 0
