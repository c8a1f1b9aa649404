"""The commands `show` and `diff`."""

import math
import sys
from collections import Counter
from typing import Any

import click

from runstow.cli import options, output
from runstow.cli.options import command, json_option, ref_argument
from runstow.store.system.text import count, show_size

_BAR_CELLS = 16


def _shape(shape: list[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _names_column(index: int) -> int | None:
    """The column to cut to fit, which is none in a pipe: a script may look for a whole name."""
    return index if sys.stdout.isatty() else None


@command("show runs/gpt/checkpoints", "show gpt/best --check")
@ref_argument("spec")
@click.option(
    "--check", is_flag=True, help="Read all values, and find NaN, infinite and all-zero tensors."
)
@json_option
def show(spec: str, check: bool, as_json: bool) -> None:
    """Show a file's tensors and fields, or a tree's listing."""
    shown = options.store().show(spec, check=check)
    if as_json:
        output.json_lines([shown])
    else:
        _print_summary(shown)
        _print_contents(shown)
    output.finish(shown["problems"])
    if check and not as_json:
        _report_check(shown)


def _print_summary(shown: dict[str, Any]) -> None:
    facts = [shown.get("format") or shown["kind"], show_size(shown["size"])]
    if shown.get("format"):
        facts.append(count(len(shown["tensors"]), "tensor"))
    if "rows" in shown:
        facts.append(count(shown["rows"], "row"))
    output.line(f"{shown['name'] or '(no name)'}: {', '.join(facts)}")
    output.line(f"hash  {shown['hash']}")
    if shown["meta"]:
        output.line(output.fit(f"meta  {output.pairs(shown['meta'])}", 4 * output.columns()))
    for source in shown["from"]:
        output.line(f"from  {source['hash'][:12]}  {source['spec']}")


def _print_contents(shown: dict[str, Any]) -> None:
    """Print a file's fields and tensors or a tree's listing, and then what was not read."""
    fields = []
    for name, value in shown.get("fields", {}).items():
        if value is not None:
            fields.append((output.fit(name, 36), _value_text(value)[:199]))
    if fields:
        output.line()
        output.table(fields, shrink=1)
    if shown.get("tensors"):
        output.line()
        output.table(map(_tensor_row, shown["tensors"]), right=[3], shrink=_names_column(0))
    if shown.get("entries"):
        output.line()
        output.table(map(_entry_row, shown["entries"]), right=[1])
    if shown.get("unread"):
        output.line()
        output.line(f"not read: {output.fit('; '.join(shown['unread']), 300)}")


def _value_text(value: Any) -> str:
    """A field's value, written as a value in `meta` is."""
    return output.pairs({"": value}).removeprefix("=")


def _tensor_row(tensor: dict[str, Any]) -> tuple[str, ...]:
    return tensor["name"], tensor["dtype"], _shape(tensor["shape"]), show_size(tensor["size"])


def _entry_row(entry: dict[str, Any]) -> tuple[str, ...]:
    path = entry["path"]
    if entry["type"] == "link":
        path += f" -> {entry.get('target')}"
    elif entry["type"] == "tree":
        path += "/"
    return entry.get("hash", "link")[:12], show_size(entry.get("size", 0)), path


def _report_check(shown: dict[str, Any]) -> None:
    """Say that the check found nothing, and name what it could not look into."""
    checked = count(shown.get("checked", 0), "tensor")
    output.say(f"checked {checked}: none has NaN or infinite values, or only zeros")
    unchecked = [tensor["name"] for tensor in shown.get("tensors", ()) if "nan" not in tensor]
    for name, value in shown.get("fields", {}).items():
        # An object that is not plain data is listed as "<its class and a digest>".
        if isinstance(value, str) and value.startswith("<"):
            unchecked.append(name)
    if unchecked:
        output.say(f"not checked: {output.fit(', '.join(unchecked), 300)}")


@command("diff 'runs/gpt/checkpoints@{1}' runs/gpt/checkpoints")
@ref_argument("old", metavar="A")
@ref_argument("new", metavar="B")
@json_option
def diff(old: str, new: str, as_json: bool) -> None:
    """Compare two trees by path, or two files by tensor.

    For each tensor: the share of its elements that changed, and |B - A| / |A| with a bar.
    """
    changes = options.store().diff(old, new)
    if as_json:
        output.json_lines(changes)
        return
    if not changes:
        output.line("identical")
        return
    _print_changed_tensors([change for change in changes if _is_changed_tensor(change)])
    for change in changes:
        if change["change"] != "same" and not _is_changed_tensor(change):
            output.line(_describe(change))
    totals = Counter(change["change"] for change in changes if change["what"] == "tensor")
    if totals:
        counts = [f"{number:,} {kind}" for kind, number in totals.items()]
        output.line("tensors: " + ", ".join(counts))


def _is_changed_tensor(change: dict[str, Any]) -> bool:
    return bool(change["what"] == "tensor" and change["change"] == "changed")


def _print_changed_tensors(changes: list[dict[str, Any]]) -> None:
    """Print a table of the tensors whose values changed, with bars scaled to the largest."""
    if not changes:
        return
    sizes = [float(change["relative"] or 0) for change in changes]
    largest = max(filter(math.isfinite, sizes), default=0) or 1
    rows = [("TENSOR", "CHANGED", "RELATIVE", "")]
    for change, size in zip(changes, sizes, strict=True):
        cells = 0 if math.isnan(size) else math.ceil(_BAR_CELLS * min(1, size / largest))
        share = f"{change['share']:.1%}" if change["share"] >= 0.001 else "<0.1%"
        rows.append((change["name"], share, f"{size:.2e}", "#" * cells))
    output.table(rows, right=[1, 2], shrink=_names_column(0))


def _describe(change: dict[str, Any]) -> str:
    """One line for a change that the table of tensors does not show."""
    if change["change"] == "container":
        return "all tensors and values are equal; only the container differs"
    if change["what"] == "file" and change["change"] == "not compared":
        return "the files may differ in parts that were not compared"
    sides = [_describe_side(change, "old"), _describe_side(change, "new")]
    details = " -> ".join(side for side in sides if side is not None)
    if change.get("relative") is not None:
        details += f", relative change {float(change['relative']):.2e}"
    return f"{change['change']:<8}  {change['name']}  ({details})"


def _describe_side(change: dict[str, Any], side: str) -> str | None:
    """What the "old" or the "new" side of a change is; None if it does not exist."""
    if change["what"] == "tensor":
        if f"{side}_shape" not in change:
            return None
        return f"{change[f'{side}_dtype']} {_shape(change[f'{side}_shape'])}"
    if change["what"] == "field":
        if change[side] is None:
            return None
        return output.fit(_value_text(change[side]), 24)
    if change["change"] == "changed" and change.get("old_type") != change.get("new_type"):
        return str(change[f"{side}_type"])
    size = change[f"{side}_size"]
    return None if size is None else show_size(size)
