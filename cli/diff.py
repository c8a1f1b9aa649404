"""The command `diff`."""

import json
import math
import os
from collections import Counter
from typing import Any

import click

from runstow.cli import options, output
from runstow.cli.options import command, json_option, ref_argument
from runstow.store.system.text import count, show_size

_Change = dict[str, Any]

_BAR_CELLS = 16
_VALUE_CELLS = 40
_INDENT = "    "
# Of each file in a tree, only so much is printed.
_MAX_TENSORS = 5
_MAX_LINES = 50


@command("diff sweep/a sweep/b", "diff 'runs/gpt/checkpoints@{1}' runs/gpt/checkpoints")
@ref_argument("old", metavar="A")
@ref_argument("new", metavar="B")
@click.option("--paths-only", is_flag=True, help="List the files that differ, and read none.")
@json_option
def diff(old: str, new: str, paths_only: bool, as_json: bool) -> None:
    """Compare two runs, trees or files, by key and by tensor.

    For a JSON, YAML or TOML file: the keys that differ. For each tensor: the share of its elements
    that changed, and |B - A| / |A| with a bar.
    """
    changes = options.store().diff(old, new, paths_only=paths_only)
    if as_json:
        output.json_lines(changes)
        return
    if not changes:
        output.line("identical")
        return
    _print_changed_tensors([change for change in changes if _is_changed_tensor(change)])
    for change in _other_changes(changes):
        output.line(_describe(change))
        if change["what"] == "path":
            _print_inside(change, _MAX_LINES)
        elif change["what"] == "file":
            _print_inside(change, max_lines=None)
    _print_totals(changes)


def _is_changed_tensor(change: _Change) -> bool:
    return bool(change["what"] == "tensor" and change["change"] == "changed")


def _other_changes(changes: list[_Change]) -> list[_Change]:
    """All that the table of tensors does not show. A field with parts gives those that differ."""
    others = []
    for change in changes:
        if change["what"] == "field" and "changes" in change:
            others += change["changes"]
        elif change["change"] != "same" and not _is_changed_tensor(change):
            others.append(change)
    return others


def _print_inside(file: _Change, max_lines: int | None) -> None:
    """Print what differs inside a file, below its own line."""
    if "unread" in file:
        output.line(f"{_INDENT}not compared: {file['unread']}")
    if "changes" not in file:
        return
    changes = file["changes"]
    if not changes:
        output.line(f"{_INDENT}no key differs; only the layout, the order or the comments do")
    others = _other_changes(changes)
    for change in others[:max_lines]:
        output.line(_INDENT + _describe(change))
    if max_lines and len(others) > max_lines:
        output.line(f"{_INDENT}and {len(others) - max_lines:,} more; `diff` the file to see all")
    changed = sorted(filter(_is_changed_tensor, changes), key=_relative_for_order, reverse=True)
    _print_changed_tensors(changed[:_MAX_TENSORS], _INDENT)
    remark = ""
    if len(changed) > _MAX_TENSORS:
        remark = f" (above, the {_MAX_TENSORS} that moved most)"
    _print_totals(changes, _INDENT, remark)


def _relative_for_order(change: _Change) -> float:
    relative = float(change["relative"] or 0)
    return math.inf if math.isnan(relative) else relative


def _print_totals(changes: list[_Change], indent: str = "", remark: str = "") -> None:
    totals = Counter(change["change"] for change in changes if change["what"] == "tensor")
    if totals:
        counts = [f"{number:,} {kind}" for kind, number in totals.items()]
        output.line(f"{indent}tensors: {', '.join(counts)}{remark}")


def _print_changed_tensors(changes: list[_Change], indent: str = "") -> None:
    """Print a table of the tensors whose values changed, with bars scaled to the largest."""
    if not changes:
        return
    sizes = [float(change["relative"] or 0) for change in changes]
    largest = max(filter(math.isfinite, sizes), default=0) or 1
    rows = [(f"{indent}TENSOR", "CHANGED", "RELATIVE", "")]
    for change, size in zip(changes, sizes, strict=True):
        cells = 0 if math.isnan(size) else math.ceil(_BAR_CELLS * min(1, size / largest))
        share = f"{change['share']:.1%}" if change["share"] >= 0.001 else "<0.1%"
        rows.append((indent + change["name"], share, f"{size:.2e}", "#" * cells))
    output.table(rows, right=[1, 2], shrink=output.on_screen(0))


def _describe(change: _Change) -> str:
    """One line for a change that the table of tensors does not show."""
    if change["change"] == "container":
        return "all tensors and values are equal; only the container differs"
    if change["what"] == "file" and change["change"] == "not compared":
        return "the files may differ in parts that were not compared"
    sides = [_describe_side(change, "old"), _describe_side(change, "new")]
    texts = [side for side in sides if side is not None]
    if change["what"] in ("key", "field"):
        texts = _fit_values(texts)
    details = " -> ".join(texts)
    if change.get("relative") is not None:
        details += f", relative change {float(change['relative']):.2e}"
    return f"{change['change']:<8}  {change['name']}  ({details})"


def _describe_side(change: _Change, side: str) -> str | None:
    """What the "old" or the "new" side of a change is; None if it does not exist."""
    if change["what"] == "tensor":
        if f"{side}_shape" not in change:
            return None
        return f"{change[f'{side}_dtype']} {output.shape(change[f'{side}_shape'])}"
    if change["what"] in ("key", "field"):
        is_absent = change["change"] == ("added" if side == "old" else "removed")
        return None if is_absent else _describe_value(change[side])
    if change["change"] == "changed" and change.get("old_type") != change.get("new_type"):
        return str(change[f"{side}_type"])
    size = change[f"{side}_size"]
    return None if size is None else show_size(size)


def _describe_value(value: Any) -> str:
    """A value as JSON, in which "1" is not 1. A long list is only counted."""
    text = json.dumps(value, ensure_ascii=False)
    if isinstance(value, list) and len(text) > _VALUE_CELLS:
        return count(len(value), "item")
    return text


def _fit_values(texts: list[str]) -> list[str]:
    """Cut long values, so that the place where they begin to differ stays in view."""
    shared_chars = len(os.path.commonprefix(texts)) if len(texts) == 2 else 0
    start = shared_chars - _VALUE_CELLS // 2
    if start > 0 and max(map(len, texts)) > _VALUE_CELLS:
        texts = [f"...{text[start:]}" for text in texts]
    return [output.fit(text, _VALUE_CELLS) for text in texts]
