"""CSV logs with a fixed schema, which a checkpoint commits by prefix."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

from runstow.store.errors import InputError
from runstow.store.producers import pointers
from runstow.store.system import disk


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, so that gets a leading quote."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        try:
            float(value)
        except ValueError:
            return f"'{value}"
    return value


def append(path: str, rows: Sequence[Mapping[str, Any]]) -> None:
    with open(path, encoding="utf-8-sig", newline="") as file:
        header = next(csv.reader(file), None)
    columns, text = header or list(rows[0]), io.StringIO(newline="")
    table = csv.writer(text)
    table.writerows([] if header else [map(_cell, columns)])
    for row in rows:
        cells = {_cell(name): _cell(value) for name, value in row.items()}
        if odd := cells.keys() ^ set(map(_cell, columns)):
            raise InputError(
                f"{path} has the columns {', '.join(columns)};"
                f" a row differs in {', '.join(sorted(odd))}"
            )
        if any(len(str(cell)) > csv.field_size_limit() for cell in cells.values()):
            raise InputError(f"a cell is over the csv module's limit of {csv.field_size_limit():,}")
        table.writerow(cells[_cell(name)] for name in columns)
    disk.append(path, text.getvalue().encode())


def commit(path: str) -> dict[str, Any]:
    disk.sync_path(path)  # other code may have appended to it
    with open(path, encoding="utf-8", errors="replace", newline="") as file:
        rows = sum(1 for _ in csv.DictReader(file))
    return {"rows": rows, "sha256": pointers.sha256_file(path), "size_bytes": os.path.getsize(path)}


def cut(path: str, size_bytes: int) -> None:
    """Leave the committed prefix. An absent file is made, so that it can be committed."""
    disk.append(path, b"")
    if os.path.getsize(path) > size_bytes:
        os.truncate(path, size_bytes)
        disk.sync_path(path)
