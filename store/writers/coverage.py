"""The sampler's report, in Markdown: how much of each task the epochs cover."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from runstow.store.system.text import printable

# The title of each column, and its field of Coverage.
_COLUMNS = {
    "Rows": "rows",
    "Tokens": "tokens",
    "Cov Rows": "drawn_rows",
    "Cov Toks": "drawn_tokens",
    "Cov IToks": "drawn_instruction_tokens",
    "Cov RToks": "drawn_response_tokens",
}


class Coverage(NamedTuple):
    """What tasks have, what was drawn from them with repeats, and what was drawn at least once."""

    rows: int
    tokens: int
    drawn_rows: int
    drawn_tokens: int
    drawn_instruction_tokens: int
    drawn_response_tokens: int
    unique_rows: int
    unique_tokens: int


def measure(inst_len: np.ndarray, resp_len: np.ndarray, uses: np.ndarray) -> Coverage:
    """A task's coverage, from the lengths of its rows and how often each was drawn."""
    lengths = inst_len + resp_len
    return Coverage(
        rows=uses.size,
        tokens=int(lengths.sum()),
        drawn_rows=int(uses.sum()),
        drawn_tokens=int(lengths @ uses),
        drawn_instruction_tokens=int(inst_len @ uses),
        drawn_response_tokens=int(resp_len @ uses),
        unique_rows=int(np.count_nonzero(uses)),
        unique_tokens=int(lengths[uses > 0].sum()),
    )


def report(by_task: dict[str, Coverage]) -> str:
    """A table of the categories, one of the tasks, and the totals. `by_task` is not empty."""
    members = defaultdict(list)
    for name, coverage in by_task.items():
        category, _, _ = name.partition("__")
        members[category].append(coverage)
    total = _sum(by_task.values())
    by_category = {category: _sum(parts) for category, parts in members.items()}
    by_category["GLOBAL"] = total
    lines = [
        *_table("Category", by_category, total),
        *_table("Task", by_task, total),
        _unique_line("tokens", total.unique_tokens, total.tokens),
        _unique_line("rows", total.unique_rows, total.rows),
    ]
    return "\n".join(lines)


def _sum(parts: Iterable[Coverage]) -> Coverage:
    return Coverage._make(sum(figures) for figures in zip(*parts, strict=True))


def _table(title: str, by_name: dict[str, Coverage], total: Coverage) -> list[str]:
    header = ["Name", *_COLUMNS]
    lines = [f"### {title} coverage", "", _table_row(header), "|---" * len(header) + "|"]
    for name, coverage in sorted(by_name.items()):
        cells = [printable(name).replace("|", "\\|")]
        for field in _COLUMNS.values():
            figure = getattr(coverage, field)
            share = figure / max(1, getattr(total, field))
            cells.append(f"{figure:,} ({share:.1%})")
        lines.append(_table_row(cells))
    lines.append("")
    return lines


def _table_row(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _unique_line(noun: str, unique: int, available: int) -> str:
    share = unique / max(1, available)
    return f"Unique {noun} sampled: {unique:,} out of {available:,} ({share:.2%})"
