"""CSV logs with fixed columns, which a checkpoint commits by their size and hash."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

from runstow.store.errors import InputError
from runstow.store.producers import pointers
from runstow.store.producers.commits import Commit
from runstow.store.system import disk

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def append(path: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Append all of the rows durably, or none. The first row of an empty log sets its columns."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        header = next(csv.reader(file), None)
    columns = header or list(rows[0])
    headings = [_cell(column) for column in columns]
    text = io.StringIO(newline="")
    table = csv.writer(text)
    if not header:
        table.writerow(headings)
    limit = csv.field_size_limit()
    for row in rows:
        cells = {_cell(column): _cell(value) for column, value in row.items()}
        differing = cells.keys() ^ headings
        if differing:
            raise InputError(
                f"{path} has the columns {', '.join(columns)}, and every row must have just"
                f" those; a row differs in {', '.join(sorted(differing))}"
            )
        if any(len(str(cell)) > limit for cell in cells.values()):
            raise InputError(f"a cell is over the csv module's limit of {limit:,} characters")
        table.writerow(cells[heading] for heading in headings)
    disk.append(path, text.getvalue().encode())


def _cell(value: Any) -> Any:
    """A value as it is written. Text that a spreadsheet would run as a formula gets a quote."""
    if hasattr(value, "tolist"):  # It is from numpy or torch.
        value = value.tolist()
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS) and not _is_number(value):
        return f"'{value}"
    return value


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def commit(path: str) -> Commit:
    """Make a log durable as it is now, and describe it for a checkpoint."""
    disk.sync_path(path)  # Other code may have appended to it without a sync.
    with open(path, encoding="utf-8", errors="replace", newline="") as file:
        rows = sum(1 for _ in csv.DictReader(file))
    return Commit(rows=rows, sha256=pointers.sha256_file(path), size_bytes=os.path.getsize(path))


def cut(path: str, size_bytes: int) -> None:
    """Cut a log back to its committed size. An absent one is made, so that it can be committed."""
    disk.append(path, b"")
    if os.path.getsize(path) > size_bytes:
        os.truncate(path, size_bytes)
        disk.sync_path(path)
