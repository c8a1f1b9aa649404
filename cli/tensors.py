"""show and diff."""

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
    """A name is cut only on a screen: a pipe may be looking for it."""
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
    output.json_lines([shown]) if as_json else _print(shown)
    output.finish(shown["problems"])
    if check and not as_json:
        output.say(
            f"checked {count(shown.get('checked', 0), 'tensor')}:"
            " none has NaN or infinite values, or only zeros"
        )
        others = [tensor["name"] for tensor in shown.get("tensors", ()) if "nan" not in tensor]
        others += [
            n
            for n, v in shown.get("fields", {}).items()
            if isinstance(v, str) and v.startswith("<")
        ]
        if others:
            output.say(f"not checked: {output.fit(', '.join(others), 300)}")


def _print(shown: dict[str, Any]) -> None:
    tensors, entries = shown.get("tensors", []), shown.get("entries", [])
    facts = [shown.get("format") or shown["kind"], show_size(shown["size"])]
    facts += [count(len(tensors), "tensor")] if shown.get("format") else []
    facts += [count(shown["rows"], "row")] if "rows" in shown else []
    output.line(f"{shown['name'] or '(no name)'}: {', '.join(facts)}")
    output.line(f"hash  {shown['hash']}")
    if shown["meta"]:
        output.line(output.fit(f"meta  {output.pairs(shown['meta'])}", 4 * output.columns()))
    for source in shown["from"]:
        output.line(f"from  {source['hash'][:12]}  {source['spec']}")
    if fields := {
        name: value for name, value in shown.get("fields", {}).items() if value is not None
    }:
        output.line()
        output.table(
            ((output.fit(n, 36), output.pairs({"": v})[1:200]) for n, v in fields.items()), shrink=1
        )
    if tensors or entries:
        output.line()
    rows = ((t["name"], t["dtype"], _shape(t["shape"]), show_size(t["size"])) for t in tensors)
    output.table(rows, right=[3], shrink=_names_column(0))
    listing = (
        (e.get("hash", "link")[:12], show_size(e.get("size", 0)), _entry(e)) for e in entries
    )
    output.table(listing, right=[1])
    if shown.get("unread"):
        output.line()
        output.line(f"not read: {output.fit('; '.join(shown['unread']), 300)}")


def _entry(entry: dict[str, Any]) -> str:
    return str(
        entry["path"] + {"link": f" -> {entry.get('target')}", "tree": "/"}.get(entry["type"], "")
    )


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
    moved = [c for c in changes if c["change"] == "changed" and c["what"] == "tensor"]
    sizes = [float(change["relative"] or 0) for change in moved]
    largest = max(filter(math.isfinite, sizes), default=0) or 1
    rows = [("TENSOR", "CHANGED", "RELATIVE", "")] if moved else []
    for change, size in zip(moved, sizes, strict=True):
        cells = math.ceil(_BAR_CELLS * min(1, size / largest)) if size == size else 0
        share = f"{change['share']:.1%}" if change["share"] >= 0.001 else "<0.1%"
        rows.append((change["name"], share, f"{size:.2e}", "#" * cells))
    output.table(rows, right=[1, 2], shrink=_names_column(0))
    for change in changes:
        if change["change"] != "same" and (change["what"], change["change"]) != (
            "tensor",
            "changed",
        ):
            output.line(_describe(change))
    if tensors := Counter(change["change"] for change in changes if change["what"] == "tensor"):
        output.line(
            "tensors: " + ", ".join(f"{number:,} {kind}" for kind, number in tensors.items())
        )
    if not changes:
        output.line("identical")


def _describe(change: dict[str, Any]) -> str:
    if change["change"] == "container":
        return "all tensors and values are equal; only the container differs"
    if (change["what"], change["change"]) == ("file", "not compared"):
        return "the files may differ in parts that were not compared"
    if change["what"] == "tensor":
        sides = [
            f"{change[f'{s}_dtype']} {_shape(change[f'{s}_shape'])}"
            for s in ("old", "new")
            if f"{s}_shape" in change
        ]
        sides[-1] += (
            f", relative change {float(change['relative']):.2e}"
            if change.get("relative") is not None
            else ""
        )
    elif change["what"] == "field":
        sides = [
            output.fit(output.pairs({"": change[s]})[1:], 24)
            for s in ("old", "new")
            if change[s] is not None
        ]
    elif change["change"] == "changed" and change.get("old_type") != change.get("new_type"):
        sides = [change["old_type"], change["new_type"]]
    else:
        sides = [
            show_size(size) for s in ("old", "new") if (size := change[f"{s}_size"]) is not None
        ]
    return f"{change['change']:<8}  {change['name']}  ({' -> '.join(sides)})"
